"""The one table of update rules. Every test that holds for all rules reads it.

It is plain data, so that it needs neither torch nor hypothesis.
"""

import math
from dataclasses import dataclass, field


class Number:
    """A float from `low` to `high`, or one of `edges`."""

    def __init__(self, low, high, *edges):
        self.low, self.high, self.edges = low, high, edges


class OneOf:
    """One of some values or ranges."""

    def __init__(self, *choices):
        self.choices = choices


@dataclass
class Row:
    original: str
    """The class in PyTorch."""
    example: dict
    """Options that bring out every slot, for the design rules and the hand-over."""
    ranges: dict
    """What generated tests draw for each option but `lr`. A tuple holds a range for each item."""
    cases: list = field(default_factory=list)
    """Options for runs of 200 steps, beyond those of torch's own test inputs."""
    float64_bound: str = "float64 rule"
    with_rate: dict = field(default_factory=dict)
    """The options without which the class takes no `lr`."""


FLAG = OneOf(False, True)
RATE = Number(1e-3, 1, 0.01, 0, 1e-8, 1, 10.0)
POSITIVE_RATE = Number(1e-3, 1, 0.01, 1e-8, 1, 10.0)
EPS = Number(1e-4, 1, 0, 1e-30, 1e-12, 1e-8, 10.0)
POSITIVE_EPS = Number(1e-4, 1, 1e-30, 1e-12, 1e-8, 10.0)
DECAY = Number(1e-3, 1, 0, 1e-8, 1, 10.0)
BETA = Number(0, 0.999, 0.0, 1e-10, 0.5, 0.9, 0.9999)
BETAS = (BETA, BETA)
MOMENTUM = Number(0, 1, 0, 0.9, 1, 1.5)
DAMPENING = Number(-1, 2, 0, 1)  # torch checks no range for it, nor for ASGD's three options

COMMON = {"weight_decay": DECAY, "maximize": FLAG}
ADAM = {"betas": BETAS, "eps": EPS, **COMMON}
TIMM = {"weight_decay": DECAY, "caution": FLAG, "corrected_weight_decay": FLAG}
TRUST = {"trust_clip": FLAG, "always_adapt": FLAG}

ROWS = {
    "adadelta": Row(
        "torch.optim.Adadelta",
        example={"eps": 1e-3},
        ranges={"rho": Number(0, 1, 0, 1), "eps": EPS, **COMMON},
    ),
    "adafactor": Row(
        "torch.optim.Adafactor",
        example={"weight_decay": 0.1},
        ranges={
            "beta2_decay": Number(-2, 0, 0, -1, -50.0),
            "eps": (OneOf(None, EPS), EPS),
            "d": Number(1, 3, 1, 1e6, math.inf),
            **COMMON,
        },
        cases=[{"lr": 0.5, "eps": (1e-2, 0.5), "d": 1.1}],
    ),
    "adagrad": Row(
        "torch.optim.Adagrad",
        example={"lr_decay": 0.1, "initial_accumulator_value": 0.1},
        ranges={"lr_decay": DECAY, "initial_accumulator_value": EPS, "eps": EPS, **COMMON},
        cases=[{"eps": 1e-3, "lr_decay": 0.01}],
    ),
    "adam": Row(
        "torch.optim.Adam",
        example={"amsgrad": True, "weight_decay": 0.1},
        ranges={"amsgrad": FLAG, "decoupled_weight_decay": FLAG, **ADAM},
        cases=[
            {"betas": (0.3, 0.9999), "eps": 1e-3, "weight_decay": 0.1},
            {"betas": (0.0, 0.0), "eps": 1e-3},
            {"weight_decay": 0.1, "decoupled_weight_decay": True},
        ],
    ),
    "adamax": Row(
        "torch.optim.Adamax", example={}, ranges=ADAM, cases=[{"betas": (0.5, 0.9), "eps": 1e-3}]
    ),
    "adamw": Row(
        "torch.optim.AdamW",
        example={"no_decay": "b"},
        ranges={"amsgrad": FLAG, **ADAM},
        cases=[{"lr": 0.01, "betas": (0.9, 0.9), "weight_decay": 0.5, "amsgrad": True, "eps": 0.0}],
    ),
    "asgd": Row(
        "torch.optim.ASGD",
        example={"t0": 1},
        ranges={
            "lambd": Number(0, 2, 0, -0.001, 1),
            "alpha": Number(-1, 2, 0, 1),
            "t0": Number(-3, 10, 0, 2, math.inf),
            **COMMON,
        },
        cases=[{"lambd": 0.5, "alpha": 0.5}],
        float64_bound="float64 ASGD",
    ),
    "hf_adafactor": Row(
        "transformers.optimization.Adafactor",
        example={"relative_step": False, "beta1": 0.9, "weight_decay": 0.1},
        ranges={
            "eps": (EPS, EPS),
            "clip_threshold": Number(0.1, 3, 1, 1e6, math.inf),
            "decay_rate": Number(-2, 0, 0, -1, -50.0),
            "beta1": OneOf(None, BETA),
            "weight_decay": DECAY,
            **dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), FLAG),
        },
        cases=[
            {"eps": (1e-4, 0.5), "clip_threshold": 0.7, "beta1": 0.5, "weight_decay": 0.1},
            {"warmup_init": True, "scale_parameter": False, "decay_rate": -0.5},
        ],
        with_rate={"relative_step": False},
    ),
    "hf_adamw": Row(
        "parity_tests.reference.hf_adamw.HFAdamW",
        example={"weight_decay": 0.1},
        ranges={"betas": BETAS, "eps": EPS, "weight_decay": DECAY, "correct_bias": FLAG},
        cases=[
            {},
            {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-3},
            {"correct_bias": False, "betas": (0.8, 0.99)},
        ],
    ),
    "lamb": Row(
        "timm.optim.Lamb",
        example={"no_decay": "b"},
        ranges={
            "betas": BETAS,
            "eps": EPS,
            "max_grad_norm": OneOf(None, Number(0.01, 3, 1e-8, math.inf)),
            **dict.fromkeys(("bias_correction", "grad_averaging", "decoupled_decay"), FLAG),
            **TRUST,
            **TIMM,
        },
        cases=[
            {"lr": 0.01, "caution": True, "decoupled_decay": True, "grad_averaging": False},
            {"weight_decay": 0, "always_adapt": True, "trust_clip": True, "bias_correction": False},
        ],
    ),
    "lars": Row(
        "timm.optim.Lars",
        example={"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1, "trust_coeff": 0.5},
        ranges={
            "momentum": MOMENTUM,
            "dampening": DAMPENING,
            "weight_decay": DECAY,
            "nesterov": FLAG,
            "trust_coeff": Number(1e-3, 1, 0, 10.0),
            "eps": EPS,
            **TRUST,
        },
        cases=[
            {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "eps": 0.1},
            {"lr": 0.01, "trust_coeff": 0.02, "trust_clip": True, "always_adapt": True},
        ],
    ),
    "lion": Row(
        "timm.optim.Lion",
        example={"weight_decay": 0.1},
        ranges={"betas": BETAS, "maximize": FLAG, **TIMM},
        cases=[{"lr": 0.01, "weight_decay": 0.5, "caution": True, "maximize": True}],
    ),
    "muon": Row(
        "torch.optim.Muon",
        example={"ns_steps": 1},
        ranges={
            "weight_decay": DECAY,
            "momentum": MOMENTUM,
            "nesterov": FLAG,
            "ns_coefficients": OneOf((1.5, -0.5, 0), (2, -1.5, 0.5), (0, 0, 0), (-1, 0, 0)),
            "eps": OneOf(EPS, -1.0),
            "ns_steps": OneOf(*range(7), -1),
            "adjust_lr_fn": OneOf(None, "original", "match_rms_adamw"),
        },
        cases=[{"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "eps": 10.0}],
    ),
    "nadam": Row(
        "torch.optim.NAdam",
        example={},
        ranges={"momentum_decay": DECAY, "decoupled_weight_decay": FLAG, **ADAM},
        cases=[{"betas": (0.5, 0.9), "eps": 1e-3}],
        float64_bound="float64 NAdam",
    ),
    "radam": Row(
        "torch.optim.RAdam",
        example={},
        ranges={"decoupled_weight_decay": FLAG, **ADAM},
        cases=[
            {"lr": 0.01, "betas": (0.9, 0.9999)},
            {"betas": (0.9, 0.9), "eps": 1e-3},
            {"lr": 0.01, "betas": (0.0, 0.0)},
        ],
        float64_bound="float64",
    ),
    "rmsprop": Row(
        "torch.optim.RMSprop",
        example={"momentum": 0.9, "centered": True},
        ranges={"alpha": MOMENTUM, "eps": EPS, "momentum": MOMENTUM, "centered": FLAG, **COMMON},
        cases=[{"alpha": 0.9, "eps": 1e-2}],
    ),
    "rmsprop_tf": Row(
        "timm.optim.RMSpropTF",
        example={"momentum": 0.9, "centered": True},
        ranges={
            "alpha": MOMENTUM,
            "eps": EPS,
            "momentum": MOMENTUM,
            **dict.fromkeys(("centered", "decoupled_decay", "lr_in_momentum"), FLAG),
            **TIMM,
        },
        cases=[
            {"momentum": 0.9, "caution": True, "weight_decay": 0.1, "decoupled_decay": True},
            {"momentum": 0.5, "lr_in_momentum": False, "centered": True, "eps": 1e-3},
        ],
    ),
    "rprop": Row(
        "torch.optim.Rprop",
        example={},
        ranges={
            "etas": (Number(0.01, 0.99, 1e-8), Number(1.01, 3, 2, 1e6)),
            "step_sizes": (Number(0, 0.1, 0, -1, 1), Number(0, 1, 0, 50, math.inf)),
            "maximize": FLAG,
        },
    ),
    "sgd": Row(
        "torch.optim.SGD",
        example={"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
        ranges={"momentum": MOMENTUM, "dampening": DAMPENING, "nesterov": FLAG, **COMMON},
        cases=[{"lr": 0.01, "dampening": 0.5}],
    ),
    "sparse_adam": Row(
        "parity_tests.helpers.dense_sparse_adam.DenseSparseAdam",
        example={},
        ranges={"betas": BETAS, "eps": POSITIVE_EPS, "maximize": FLAG},
        cases=[{"betas": (0.5, 0.9), "eps": 1e-3}],
    ),
}

OF_OTHER_LIBRARIES = {
    name for name, row in ROWS.items() if row.original.startswith(("timm.", "transformers."))
}

# `make test` runs a sweep over all optimizers for these, and `make test-slow` for the others.
SOME_OPTIMIZERS = {"adamw", "muon", "sparse_adam", "every wrapper", "plain optax"}
