"""What a saved optimizer holds and ours lacks is never dropped silently."""

import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim
from parity_tests.helpers.linear_run import ORDER, linear, take_steps, zeros_like

PARAMS = zeros_like(linear())


def saved_by(optimizer_class, **options):
    optimizer = optimizer_class(linear().parameters(), lr=0.001, **options)
    take_steps(optimizer, 2)
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("name", "options", "opt", "key"),
    [
        ("Lamb", {}, optim.adamw(), "trust_clip"),
        ("Lars", {"momentum": 0.9}, optim.sgd(momentum=0.9), "trust_coeff"),
        ("Lars", {}, optim.sgd(), "trust_coeff.*those of optim.lars"),
        ("RMSpropTF", {}, optim.rmsprop(), "lr_in_momentum.*those of optim.rmsprop_tf"),
        ("AdamW", {}, optim.lamb(), "lacks the options trust_clip.*those of optim.adamw"),
        ("RMSprop", {}, optim.rmsprop_tf(), "lacks the options lr_in_momentum"),
        ("Lion", {}, optim.adamw(), "adamw keeps"),
    ],
)
def test_a_rule_that_only_looks_alike_is_refused(name, options, opt, key):
    saved = saved_by(getattr(pytest.importorskip("timm.optim"), name), **options)
    with pytest.raises(ValueError, match=key):
        interop.import_optimizer_state(saved, opt, PARAMS, ORDER)


@pytest.mark.parametrize(("key", "value"), [("lr_scale", 0.5), ("caution", True), ("tag", "x")])
def test_an_unknown_key_of_a_group_is_named(key, value):
    saved = saved_by(torch.optim.AdamW)
    saved["param_groups"][0][key] = value
    with pytest.warns(UserWarning, match=f"{key} is {value!r} there, and is not used here"):
        interop.import_optimizer_state(saved, optim.adamw(), PARAMS, ORDER)


@pytest.mark.parametrize("value", [torch.ones(3), 0.5, "text", {"inner": 1}, [torch.ones(2), None]])
def test_an_unknown_key_of_a_state_is_named(value):
    saved = saved_by(torch.optim.AdamW)
    saved["state"][1]["kahan"] = value
    with pytest.raises(ValueError, match="kahan"):
        interop.import_optimizer_state(saved, optim.adamw(), PARAMS, ORDER)
