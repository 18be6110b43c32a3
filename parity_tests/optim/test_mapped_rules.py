"""With a mapping, a rule on whole tensors takes torch's step for each of torch's tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

torch = pytest.importorskip("torch")

from functrain import interop, optim
from functrain._mapping.translation import Translation
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.rule_mapping import check_rule_sees_tensors
from functrain.optim.stages.stage import parts
from parity_tests.helpers.packed_model import MAPPING, order, set_gradients, template, torch_model


def ported(layers):
    model = torch_model(layers)
    mapping = interop.resolve_mapping(template(layers), MAPPING, state_dict=model.state_dict())
    return model, mapping, interop.import_weights(model.state_dict(), template(layers), mapping)


def assert_same_travel(params, mapping, model, start, bound):
    for name, ours in interop.export_weights(params, mapping).items():
        theirs = model.state_dict()[name].numpy()
        assert np.linalg.norm(ours - theirs) <= bound * np.linalg.norm(theirs - start[name]), name


def test_muon_orthogonalises_each_matrix_by_itself():
    model, mapping, params = ported(3)
    start = interop.export_weights(params, mapping)
    theirs = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02)
    opt = optim.groups({"muon": ("*.kernel", optim.muon(0.02, mapping=mapping))}, optim.sgd(0.0))
    state, step = opt.init(params), jax.jit(opt.step)
    for seed in range(2):
        grads = interop.import_weights(set_gradients(model, seed), params, mapping)
        params, state = step(grads, state, params)
        theirs.step()
    assert_same_travel(params, mapping, model, start, 3e-4)


def test_adafactor_s_factored_state_crosses_both_ways():
    model, mapping, _ = ported(11)
    theirs, opt = torch.optim.Adafactor(model.parameters()), optim.adafactor(mapping=mapping)
    set_gradients(model, 0)
    theirs.step()
    params = interop.import_weights(model.state_dict(), template(), MAPPING)
    start = interop.export_weights(params, mapping)
    state = interop.import_optimizer_state(
        theirs.state_dict(), opt, params, order(model), mapping=MAPPING
    )
    grads = interop.import_weights(set_gradients(model, 1), params, mapping)
    params, state = jax.jit(opt.step, donate_argnums=1)(grads, state, params)
    theirs.step()
    assert_same_travel(params, mapping, model, start, 3e-5)
    exported = interop.export_optimizer_state(state, opt, params, order(model), mapping)
    torch.testing.assert_close(
        interop.to_torch(exported["state"]), theirs.state_dict()["state"], rtol=1e-5, atol=0
    )


def norm_keeper(mapping, **options):
    """A rule whose result and whose scalar slot tell which elements it saw together."""

    def update(param, grad, state, options, step):
        norm = jnp.linalg.norm(grad)
        return param - grad / norm, {"norm": norm}

    slots = {"norm": optim.Slot(shape=())}
    return optim.from_rule("keeper", update, slots, whole_tensor=True, mapping=mapping, **options)


def test_a_rule_of_one_s_own_keeps_a_scalar_for_each_tensor():
    model, mapping, params = ported(2)
    opt, theirs = norm_keeper(mapping), set_gradients(model, 0)
    grads = interop.import_weights(theirs, params, mapping)
    _, state = jax.jit(opt.step)(grads, opt.init(params), params)
    exported = interop.export_optimizer_state(state, opt, params, order(model), mapping)
    norms = [entry["norm"] for entry in exported["state"].values()]
    np.testing.assert_allclose(norms, [grad.norm() for grad in theirs.values()], rtol=1e-6)
    back = interop.import_optimizer_state(exported, opt, params, order(model), mapping=mapping)
    jax.tree.map(np.testing.assert_array_equal, back.norm, state.norm)


def test_a_stack_is_not_unrolled():
    def equations(layers):
        like = {"h": {"kernel": jax.ShapeDtypeStruct((layers, 4, 4), jnp.float32)}}
        opt = optim.muon(mapping={"h.#": "h"})
        return str(jax.make_jaxpr(opt.step)(like, jax.eval_shape(opt.init, like), like)).count(
            " = "
        )

    assert equations(2) == equations(12)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("rule", [optim.muon, optim.adafactor])
def test_leaves_stay_sharded(rule, axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    values = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)
    whole = {"qk": {"kernel": values}, "o": {"kernel": values}}
    specs = {"qk": {"kernel": PartitionSpec(None, None, "x")}, "o": {"kernel": PartitionSpec("x")}}
    split = jax.tree.map(lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), whole, specs)
    sizes = {"0.q.weight": np.zeros((5, 4)), "0.k.weight": np.zeros((3, 4))}
    mapping = interop.resolve_mapping(whole, {"#.q + #.k": "qk", "#.o": "o"}, state_dict=sizes)
    opt = rule(0.1, mapping=mapping)
    state = opt.init(split)
    result = jax.jit(opt.step)(split, state, split)
    for new, old in zip(jax.tree.leaves(result), jax.tree.leaves((split, state)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    expected, _ = jax.jit(opt.step)(whole, opt.init(whole), whole)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), result[0], expected)


SPLIT = {"w": "a + b"}
HALVES = {"a": np.full(1, 3.0, np.float32), "b": np.full(1, 4.0, np.float32)}


@pytest.mark.parametrize("traced", [False, True])
def test_a_leaf_without_a_gradient_stays_while_the_rest_of_its_tensor_moves(traced):
    opt = norm_keeper(SPLIT)
    step = jax.jit(opt.step) if traced else opt.step
    params, state = step(HALVES, opt.init(HALVES), HALVES, active={"a": False, "b": True})
    assert jax.tree.map(lambda x: x.item(), params) == {"a": 3.0, "b": 3.0}
    assert state.step.tolist() == [1, 1]


def test_the_leaves_of_a_tensor_cannot_be_treated_differently():
    with pytest.raises(ValueError, match=r"needs \['b'\] as well as 'a'"):
        optim.groups({"one": ("a", norm_keeper(SPLIT))}, optim.sgd(0.1)).init(HALVES)
    opt = norm_keeper(SPLIT, weight_decay=0.1, no_decay="a")
    with pytest.raises(ValueError, match=r"no_decay selects only \['a'\]"):
        opt.step(HALVES, opt.init(HALVES), HALVES)


def test_a_rule_does_not_guess_the_sizes_of_parts():
    with pytest.raises(ValueError, match=r"resolve_mapping\(like, mapping, state_dict=saved\)"):
        optim.adafactor(mapping=MAPPING).init(template())


def test_a_stack_without_a_mapping_is_refused():
    like = {"h": {"kernel": jnp.zeros((3, 2, 4)), "bias": jnp.zeros((3, 4))}}
    with pytest.raises(ValueError, match=r"'h.kernel' is a stack of layers.*mapping="):
        optim.adafactor().init(like)
    with pytest.raises(ValueError, match="give muon the model's mapping="):
        optim.muon().init({"h": {"kernel": like["h"]["kernel"]}})


def test_heads_without_a_mapping_are_refused_and_layouts_keep_the_leaves_whole():
    like = {"h": {"kernel": jnp.zeros((5, 2, 4)), "bias": jnp.zeros((2, 4))}}
    with pytest.raises(ValueError, match=r"'h.kernel' has an axis for the heads.*mapping=\{\}"):
        optim.adafactor().init(like)
    whole = {"h.weight": ("h.kernel", "conv"), "h.bias": ("h.bias", "same")}
    slots = jax.tree.leaves(optim.adafactor(mapping=whole).init(like))[2:]
    # The shapes that such a state has in a checkpoint that was saved without a mapping.
    assert [slot.shape for slot in slots] == [(2, 1), (1, 2, 4), (1, 4), (5, 1, 4)]


def check(opt, params, mapping):
    stage = as_stage(opt)
    for part in parts(stage, opt.init(params), trained_leaves(stage, params)):
        check_rule_sees_tensors(part, Translation(params, mapping))


def test_a_hand_over_needs_the_rule_to_have_the_same_mapping():
    params, joined = {"qk": {"kernel": jnp.zeros((4, 8))}}, {"q + k": "qk"}

    def with_sizes(q, k):
        saved = {"q.weight": np.zeros((q, 4)), "k.weight": np.zeros((k, 4))}
        return interop.resolve_mapping(params, joined, state_dict=saved)

    check(optim.muon(mapping=with_sizes(6, 2)), params, with_sizes(6, 2))
    check(optim.adam(), params, joined)
    for opt in (optim.muon(), optim.muon(mapping=with_sizes(4, 4))):
        with pytest.raises(ValueError, match="Give muon the same mapping="):
            check(opt, params, with_sizes(6, 2))
    with pytest.raises(ValueError, match=r"other axes than torch's \(4, 8\)"):
        check(optim.muon(), params, {"qk": ("qk", "conv1d")})


def test_factored_state_does_not_cross_a_layout_that_the_rule_was_not_given():
    params, heads = {"q": {"kernel": np.zeros((4, 2, 2), np.float32)}}, {"q": ("q", "split_heads")}
    check(optim.adafactor(mapping=heads), params, heads)
    with pytest.raises(ValueError, match=r"'q.kernel' has another layout"):
        check(optim.adafactor(), params, heads)
