"""Weights and moments cross a mapping that stacks, joins and splits."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim
from parity_tests.helpers.packed_model import MAPPING, order, set_gradients, template, torch_model


def stepped(make, layers=11):
    model = torch_model(layers)
    optimizer = make(model.parameters(), lr=0.01)
    for seed in range(2):
        set_gradients(model, seed)
        optimizer.step()
    return model, optimizer


def test_each_tensor_lands_in_its_place_and_comes_back():
    saved = torch_model().state_dict()
    params = interop.import_weights(saved, template(), MAPPING)
    blocks = jax.tree.map(np.asarray, params["blocks"])
    np.testing.assert_array_equal(blocks["qkv"]["kernel"][10, :, 6:8], saved["h.10.k.weight"].T)
    np.testing.assert_array_equal(blocks["qkv"]["bias"][2, 8:], saved["h.2.v.bias"])
    second_head = blocks["attn"]["key"]["kernel"][10, :, 1]
    np.testing.assert_array_equal(second_head, saved["h.10.packed.weight"][6:8].T)
    mapping = interop.resolve_mapping(template(), MAPPING, state_dict=saved)
    expected = {name: tensor.numpy() for name, tensor in saved.items()}
    np.testing.assert_equal(interop.export_weights(params, mapping), expected)


def test_an_export_does_not_guess_the_sizes_of_the_parts():
    params = interop.import_weights(torch_model().state_dict(), template(), MAPPING)
    with pytest.raises(ValueError, match=r"'blocks.qkv.bias' holds .*resolve_mapping.*state_dict="):
        interop.export_weights(params, MAPPING)


def test_a_flat_vector_crosses():
    model = torch_model()
    vector = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    mapping = interop.resolve_mapping(template(), MAPPING, state_dict=model.state_dict())
    params = interop.import_flat(vector, template(), order(model), mapping)
    expected = interop.import_weights(model.state_dict(), template(), MAPPING)
    jax.tree.map(np.testing.assert_array_equal, params, expected)
    np.testing.assert_array_equal(interop.export_flat(params, order(model), mapping), vector)


def test_moments_and_scalar_slots_go_on_as_in_torch():
    model, theirs = stepped(torch.optim.NAdam)
    opt = optim.nadam(0.01)
    params = interop.import_weights(model.state_dict(), template(), MAPPING)
    # The mapping is not resolved, so the sizes of the parts come from the moments.
    state = interop.import_optimizer_state(
        theirs.state_dict(), opt, params, order(model), mapping=MAPPING
    )
    grads = interop.import_weights(set_gradients(model, 2), template(), MAPPING)
    params, state = jax.jit(opt.step)(grads, state, params)
    theirs.step()
    mapping = interop.resolve_mapping(params, MAPPING, state_dict=model.state_dict())
    exported = interop.export_optimizer_state(state, opt, params, order(model), mapping)
    close = {"atol": 1e-6, "rtol": 1e-5}
    weights = interop.to_torch(interop.export_weights(params, mapping))
    torch.testing.assert_close(weights, dict(model.state_dict()), **close)
    states = interop.to_torch(exported["state"])
    torch.testing.assert_close(states, theirs.state_dict()["state"], **close)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: state["step"].add_(1),
            "'h.0.q.weight' is at step 2 and 'h.1.k.weight' at 3",
        ),
        (lambda state: state["mu_product"].mul_(2), "'h.1.k.weight' have different values of mu_"),
        (lambda state: state.clear(), r"'h.0.q.weight' has \[.*\] and 'h.1.k.weight' has no state"),
    ],
)
def test_tensors_that_share_a_leaf_must_share_its_state(change, message):
    model, theirs = stepped(torch.optim.NAdam)
    change(theirs.state[model.h[1].k.weight])
    params = interop.import_weights(model.state_dict(), template(), MAPPING)
    with pytest.raises(ValueError, match=message):
        interop.import_optimizer_state(
            theirs.state_dict(), optim.nadam(0.01), params, order(model), mapping=MAPPING
        )


def test_diffusers_average_is_a_list_in_the_order_of_the_parameters():
    ema_model = pytest.importorskip("diffusers.training_utils").EMAModel
    model = torch_model(2)
    saved = ema_model(model.parameters()).state_dict()
    average = interop.import_ema(saved, template(2), MAPPING, order=order(model))
    expected = interop.import_weights(model.state_dict(), template(2), MAPPING)
    jax.tree.map(np.testing.assert_array_equal, average, expected)
    with pytest.raises(ValueError, match=r"Pass order=.*named_parameters"):
        interop.import_ema(saved, template(2), MAPPING)
    head = ema_model(model.head.parameters()).state_dict()
    average = interop.import_ema(head, template(2)["head"])
    jax.tree.map(np.testing.assert_array_equal, average, expected["head"])


@pytest.mark.parametrize(("theirs", "ours"), [("Muon", "muon"), ("Adafactor", "adafactor")])
def test_a_rule_on_matrices_needs_the_mapping_of_stacked_layers(theirs, ours):
    model = torch.nn.ModuleDict(
        {"h": torch.nn.ModuleList(torch.nn.Linear(4, 6, bias=False) for _ in range(3))}
    )
    optimizer = getattr(torch.optim, theirs)(model.parameters(), lr=0.01)
    set_gradients(model, 0)
    optimizer.step()
    params, mapping = {"blocks": {"kernel": np.zeros((3, 4, 6), "f4")}}, {"h.#": "blocks"}
    saved, names = optimizer.state_dict(), order(model)
    right, wrong = getattr(optim, ours)(0.01, mapping=mapping), getattr(optim, ours)(0.01)
    state = interop.import_optimizer_state(saved, right, params, names, mapping=mapping)
    exported = interop.export_optimizer_state(state, right, params, names, mapping)
    torch.testing.assert_close(interop.to_torch(exported["state"]), saved["state"])
    with pytest.raises(ValueError, match="mapping="):
        interop.import_optimizer_state(saved, wrong, params, names, mapping=mapping)
    with pytest.raises(ValueError, match="mapping="):
        interop.export_optimizer_state(wrong.init(params), wrong, params, names, mapping)
