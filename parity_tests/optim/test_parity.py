"""Each rule, with each of its numerical options, against live PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from functrain import optim, schedules
from parity_tests.optim.runs import assert_parity, inputs, stepper
from parity_tests.reference import schedulers
from parity_tests.reference.hf_adamw import HFAdamW

TORCH = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "hf_adamw": HFAdamW,
}
CASES = [
    ("sgd", {}),
    ("sgd", {"lr": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("sgd", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    ("sgd", {"lr": 0.01, "dampening": 0.5}),
    ("adam", {}),
    ("adam", {"betas": (0.3, 0.9999), "eps": 1e-3, "weight_decay": 0.1}),
    ("adam", {"betas": (0.0, 0.0), "eps": 1e-3}),
    ("adam", {"betas": (0.9, 0.9), "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("adamw", {}),
    ("adamw", {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.5, "amsgrad": True}),
    ("adamw", {"maximize": True, "eps": 0.0}),
    ("hf_adamw", {}),
    ("hf_adamw", {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-3}),
    ("hf_adamw", {"correct_bias": False, "betas": (0.8, 0.99)}),
]


def case_id(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(("name", "options"), CASES, ids=case_id)
def test_options(device, dtype, name, options):
    opt = getattr(optim, name)(**options)
    assert_parity(device, dtype, opt, lambda p: TORCH[name](p.values(), **options), *inputs(dtype))


@pytest.mark.parametrize("name", TORCH)
def test_moving_rate_no_decay_and_occasional_gradients(device, dtype, name):
    options = {
        "weight_decay": 0.1,
        **({"momentum": 0.9, "dampening": 0.5} if name == "sgd" else {}),
    }

    def build(params):
        decayed = [p for key, p in params.items() if key != "bias"]
        groups = [{"params": decayed}, {"params": [params["bias"]], "weight_decay": 0.0}]
        optimizer = TORCH[name](groups, lr=0.01, **options)
        return stepper(optimizer, schedulers.warmup_cosine(optimizer, 20, 180, 0.1))

    rate = schedules.warmup_cosine(0.01, 20, 180, 0.1)
    opt = getattr(optim, name)(rate, no_decay="bias", **options)
    assert_parity(device, dtype, opt, build, *inputs(dtype, sometimes=["conv"]))
