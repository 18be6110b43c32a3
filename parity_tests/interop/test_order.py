"""Which parameter a number in torch's state stands for is found, or asked for."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim
from parity_tests.helpers.linear_run import take_steps, zeros_like

OPT = optim.adam()


def attention():
    """q and k have one shape, and their order is not that of the alphabet."""
    return torch.nn.ModuleDict([(name, torch.nn.Linear(2, 3)) for name in "qk"])


def stepped(params):
    optimizer = torch.optim.Adam(params)
    take_steps(optimizer, 2)
    return optimizer


def by_rank(model):
    return [{"params": [p for p in model.parameters() if p.ndim == rank]} for rank in (1, 2)]


def assert_found(model, optimizer, **how):
    params = zeros_like(model)
    state = interop.import_optimizer_state(optimizer.state_dict(), OPT, params, **how)
    for name, param in model.named_parameters():
        np.testing.assert_array_equal(state.exp_avg[name], optimizer.state[param]["exp_avg"])
    return state


def test_names_in_the_file_need_no_order():
    model = attention()
    optimizer = stepped(list(model.named_parameters())[::-1])
    state, saved = assert_found(model, optimizer), optimizer.state_dict()
    assert_found(model, optimizer, order=model)  # the names win over the module's own order
    exported = interop.export_optimizer_state(state, OPT, zeros_like(model), like=saved)
    torch.testing.assert_close(interop.to_torch(exported["state"]), saved["state"])


@pytest.mark.parametrize("groups", [torch.nn.Module.parameters, by_rank])
def test_a_module_or_its_state_dict_gives_the_order(groups):
    model = attention()
    optimizer = stepped(groups(model))
    assert_found(model, optimizer, state_dict=model.state_dict())
    state, saved = assert_found(model, optimizer, order=model), optimizer.state_dict()
    exported = interop.export_optimizer_state(state, OPT, zeros_like(model), model, like=saved)
    torch.testing.assert_close(interop.to_torch(exported["state"]), saved["state"])


def test_an_order_that_contradicts_the_names_is_refused():
    model = attention()
    saved, params = stepped(model.named_parameters()).state_dict(), zeros_like(model)
    swapped = ["k.weight", "q.bias", "q.weight", "k.bias"]
    with pytest.raises(ValueError, match=r"has 'q.weight' where order has 'k.weight'"):
        interop.import_optimizer_state(saved, OPT, params, swapped)
    with pytest.raises(ValueError, match=r"has 'q.weight' where order has 'k.weight'"):
        interop.export_optimizer_state(OPT.init(params), OPT, params, swapped, like=saved)


def test_an_order_that_cannot_be_known_is_asked_for():
    model = attention()
    optimizer = stepped([{"params": model[name].parameters()} for name in "kq"])
    for how in ({"order": model}, {"state_dict": model.state_dict()}):
        with pytest.raises(ValueError, match=r"more than one choice .* Run this line"):
            assert_found(model, optimizer, **how)
    with pytest.raises(ValueError, match="nothing else here gives their order") as error:
        assert_found(model, optimizer)
    printed = []
    line = str(error.value).splitlines()[-1].strip()
    exec(line, {"model": model, "optimizer": optimizer, "print": printed.append})
    assert_found(model, optimizer, order=printed[0])
