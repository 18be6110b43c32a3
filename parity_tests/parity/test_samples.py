"""Both sides keep the same elements, whatever the layout, and a sample can be replayed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from functrain import interop, make_trainer, optim, parity
from functrain._mapping.translation import Translation
from functrain.parity._sampling import locate, sampled_indices
from functrain.parity._trace import Trace
from parity_tests.helpers.generated import effort

SLOW = pytest.mark.slow
SIZES = st.integers(1, 9)
# Stacked and joined; split, with an axis for the heads; and a square matrix that is not transposed.
MAPPING = {
    "h.#.q + h.#.k": "blocks.qk",
    "gates": "left + right",
    "out.weight": ("out.kernel", "same"),
}
SHAPES = {
    "blocks.qk.kernel": (2, 8, 12),
    "blocks.qk.bias": (2, 12),
    "left.kernel": (8, 3),
    "right.kernel": (8, 5),
    "out.kernel": (8, 8),
}
LIKE = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
DATA = np.random.default_rng(0).normal(size=(4, 16, 8)).astype(np.float32)


@effort(60, 3000)
@given(SIZES, SIZES, st.integers(1, 80), st.integers(1, 80))
def test_a_sample_follows_a_transpose_and_holds_every_smaller_one(rows, columns, count, smaller):
    count = min(count, rows * columns)
    indices = sampled_indices((rows, columns), count)
    labels = np.arange(rows * columns).reshape(rows, columns)
    assert sorted(labels.T.flat[sampled_indices((columns, rows), count)]) == list(indices)
    assert set(sampled_indices((rows, columns), min(smaller, count))) <= set(indices)
    assert count // 2 <= len(set(indices)) == len(indices) <= max(count, 2)


@effort(30, 1000)
@given(SIZES, SIZES, SIZES, st.sampled_from([(), (2,), (3, 2)]), st.booleans())
def test_elements_are_found_where_an_import_puts_them(layers, first, second, window, is_split):
    if is_split:
        mapping = {"h.#.ab": "a + b"}
        like = {"a.kernel": np.zeros((layers, *window, 3, first))}
        like["b.kernel"] = np.zeros((layers, *window, 3, second))
        shapes = {f"h.{i}.ab.weight": (first + second, 3, *window) for i in range(layers)}
    else:
        mapping = {"h.#.a + h.#.b": "ab"}
        like = {"ab.kernel": np.zeros((layers, *window, 3, first + second))}
        shapes = {f"h.{i}.a.weight": (first, 3, *window) for i in range(layers)}
        shapes |= {f"h.{i}.b.weight": (second, 3, *window) for i in range(layers)}
    rng, translation = np.random.default_rng(0), Translation(like, mapping)
    tensors = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    leaves = translation.from_torch(tensors)
    (link,) = translation.links_of(like)
    flat = np.concatenate([leaves[name].ravel() for name in link.leaves])
    indices = [sampled_indices(shapes[name], 3) for name in link.first_names]
    for name, wanted, offsets in zip(link.first_names, indices, locate(link, indices), strict=True):
        np.testing.assert_array_equal(flat[offsets], tensors[name].flat[wanted])


def new_model():
    torch.manual_seed(0)

    def block():
        return torch.nn.ModuleDict({"q": torch.nn.Linear(8, 8), "k": torch.nn.Linear(8, 4)})

    blocks = torch.nn.ModuleList([block(), block()])
    gates, out = torch.nn.Linear(8, 8, False), torch.nn.Linear(8, 8, False)
    return torch.nn.ModuleDict({"h": blocks, "gates": gates, "out": out})


def torch_loss(model, x):
    for block in model.h:
        x = block.q(x).tanh() + block.k(x).sin().repeat(1, 2)
    return model.out(model.gates(x).tanh()).square().mean()


def jax_loss(params, x):
    for kernel, bias in zip(params["blocks.qk.kernel"], params["blocks.qk.bias"], strict=True):
        both = x @ kernel + bias
        x = jnp.tanh(both[:, :8]) + jnp.tile(jnp.sin(both[:, 8:]), 2)
    gates = jnp.concatenate([x @ params["left.kernel"], x @ params["right.kernel"]], 1)
    return jnp.square(jnp.tanh(gates) @ params["out.kernel"].T).mean()


RESOLVED = interop.resolve_mapping(LIKE, MAPPING, state_dict=new_model().state_dict())
START = interop.import_weights(new_model().state_dict(), LIKE, MAPPING)
ADAMW = optim.adamw(0.01)
TRAINER = make_trainer(jax_loss, ADAMW)


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), 0.01)]


def record_torch(path, build=adamw, **recording):
    model = new_model()
    optimizers = build(model)
    with parity.record_torch(path, model, optimizers, **recording):
        for x in torch.tensor(DATA):
            model.zero_grad()
            torch_loss(model, x).backward()
            for optimizer in optimizers:
                optimizer.step()
    return path


def record_jax(path, trainer=TRAINER, start=START, **recording):
    state = trainer.init(start)
    with parity.record_jax(path, **{"mapping": RESOLVED, **recording}) as recorder:
        for x in DATA:
            state, _ = recorder.step(trainer, state, x)
    return path


@pytest.mark.parametrize(
    ("there", "here"),
    [(None, None), (6, 6), pytest.param(6, None, marks=SLOW), pytest.param(20, 6, marks=SLOW)],
)
def test_a_stacked_and_packed_port_agrees(tmp_path, there, here):
    theirs = record_torch(tmp_path / "torch", sample=there, steps=[1, 2, 3])
    ours = record_jax(tmp_path / "jax", sample=here, steps=[1, 2, 3])
    for report in (
        parity.compare(theirs, ours, MAPPING),
        parity.replay(theirs, ADAMW, like=LIKE, mapping=MAPPING),
    ):
        assert (report.ok, len(report.leaf_errors["optimizer state"])) == (True, 10), report
    assert parity.replay(ours, ADAMW).ok
    assert parity.compare(ours, ours, RESOLVED if here else None).ok


def test_a_fault_in_a_stack_is_placed_at_its_layer(tmp_path):
    theirs = record_torch(tmp_path / "torch", sample=6)
    start = {**START, "blocks.qk.kernel": START["blocks.qk.kernel"].at[1, :, 8:].multiply(2)}
    report = parity.compare(theirs, record_jax(tmp_path / "jax", start=start, sample=6), MAPPING)
    assert (report.quantity, report.name) == ("initial weights", "h.1.k.weight")


def test_a_fault_outside_the_sample_shows_in_the_norm(tmp_path):
    theirs = record_torch(tmp_path / "torch", sample=6)
    outside = min(set(range(64)) - set(Trace(theirs).elements["out.weight"]))
    start = {**START, "out.kernel": START["out.kernel"].at[divmod(outside, 8)].add(1)}
    report = parity.compare(theirs, record_jax(tmp_path / "jax", start=start, sample=6), MAPPING)
    assert (report.quantity, report.name) == ("initial weights", "out.weight")
    assert "the whole leaf's norm" in report.cause
    assert max(report.leaf_errors["gradients"].values()) > 1


def test_samples_of_other_elements_are_refused(tmp_path):
    theirs = record_torch(tmp_path / "torch", sample=6)
    ours = record_jax(tmp_path / "jax", sample=6, mapping={"h.#": "blocks"})
    with pytest.raises(ValueError, match=r"(?s)Record the JAX side again.*blocks.qk") as error:
        parity.compare(theirs, ours, MAPPING)
    assert "out.kernel" not in str(error.value)  # a transpose needs no mapping
    (ours / "elements.safetensors").unlink()
    with pytest.raises(ValueError, match=r"is sampled, but lacks elements.safetensors"):
        parity.replay(ours, ADAMW)


def test_selectors_and_clips_see_the_whole_leaves(tmp_path):
    def build(model):
        large = [p for p in model.parameters() if p.numel() >= 64]
        small = [p for p in model.parameters() if p.numel() < 64]
        return [torch.optim.SGD([{"params": large, "weight_decay": 0.1}, {"params": small}], 0.1)]

    trace = record_torch(tmp_path, build, sample=2, steps=1)
    sgd = optim.sgd(0.1, weight_decay=0.1, no_decay=lambda name, leaf: leaf.size < 64)
    model = new_model()
    torch_loss(model, torch.tensor(DATA[0])).backward()
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), np.inf))
    parity.replay(trace, optim.clipped(sgd, 1.01 * norm)).assert_ok()
    assert parity.replay(trace, optim.clipped(sgd, 0.99 * norm)).step == 0


def test_optax_s_masks_see_each_leaf_s_axes(tmp_path):
    def build(model):
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        groups[1]["weight_decay"] = 0.1
        return [torch.optim.SGD(groups, 0.1)]

    decay = optax.add_decayed_weights(0.1, lambda tree: jax.tree.map(lambda p: p.ndim > 1, tree))
    trace = record_torch(tmp_path, build, sample=2)
    parity.replay(trace, optax.chain(decay, optax.sgd(0.1))).assert_ok()


@SLOW
@pytest.mark.parametrize("sample", [None, 10])
@pytest.mark.parametrize("rule", ["Muon", "Adafactor"])
def test_rules_that_need_whole_leaves(tmp_path, rule, sample):
    def build(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        biases = [p for p in model.parameters() if p.ndim == 1]
        own = getattr(torch.optim, rule)(matrices, 0.02, weight_decay=0.1)
        return [own, torch.optim.AdamW(biases, 0.01)]

    def port(decay=0.1, **mapping):
        own = getattr(optim, rule.lower())(0.02, weight_decay=decay, **mapping)
        return optim.groups({"biases": ("*.bias", ADAMW)}, own)

    opt = port(mapping=RESOLVED)
    theirs = record_torch(tmp_path / "torch", build, sample=sample, steps=[0, 1, 3])
    ours = record_jax(tmp_path / "jax", make_trainer(jax_loss, opt), sample=sample)
    for report in (
        parity.compare(theirs, ours, MAPPING),
        parity.replay(theirs, opt, like=LIKE, mapping=MAPPING),
        parity.replay(theirs, port()),
    ):
        report.assert_ok()
        judged = [name for name in report.leaf_errors["weights"] if name.endswith("weight")]
        if sample:
            assert sorted(judged) == ["gates.weight", "h.0.k.weight"]
            assert "whose rule needs whole leaves" in str(report)
        assert len(judged) == (2 if sample else 6)
        assert len(report.leaf_errors["hyperparameters"]) == 10
    assert parity.replay(theirs, port(0.2)).cause == "weight decay is 0.2 here and 0.1 there"


def test_a_replay_that_can_judge_nothing_is_refused(tmp_path):
    def build(model):
        return [torch.optim.Adafactor(model.parameters())]

    trace = record_torch(tmp_path, build, sample=2, whole=[], steps=1)
    with pytest.raises(ValueError, match=r"no update of .* can be replayed"):
        parity.replay(trace, optim.adafactor())


@pytest.mark.parametrize("kind", list(jax.sharding.AxisType)[:2])
def test_a_sample_of_a_sharded_leaf(tmp_path, kind):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    values = np.arange(48, dtype=np.float32).reshape(8, 6)
    params = {"w": jax.device_put(values, jax.NamedSharding(mesh, jax.P("x")))}
    with parity.record_jax(tmp_path, sample=5) as recorder:
        recorder.add((params, params), params)
    (step,) = Trace(tmp_path)
    np.testing.assert_array_equal(step.grads["w"], sampled_indices((8, 6), 5))
    assert step.grad_norms["w"] == pytest.approx(np.linalg.norm(values))
