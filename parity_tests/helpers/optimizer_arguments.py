"""Hypothesis strategies for the arguments that each of torch's optimizers accepts."""

import math

from hypothesis import strategies as st


def number(low, high, *edges):
    """A float from `low` to `high`, or one of `edges`. Sizes that need a subnormal are left out."""
    inside = st.floats(low, high).filter(lambda value: value == 0 or abs(value) > 1e-6)
    return st.one_of(inside, st.sampled_from(edges))


FLAG = st.booleans()
RATE = number(1e-3, 1, 0.01, 0, 1e-8, 1, 10.0)
EPS = number(1e-4, 1, 0, 1e-30, 1e-12, 1e-8, 10.0)
DECAY = number(1e-3, 1, 0, 1e-8, 1, 10.0)
BETA = number(0, 0.999, 0.0, 1e-10, 0.5, 0.9, 0.9999)
BETAS = st.tuples(BETA, BETA)
MOMENTUM = number(0, 1, 0, 0.9, 1, 1.5)

COMMON = {"weight_decay": DECAY, "maximize": FLAG}
ADAM = {"betas": BETAS, "eps": EPS, **COMMON}

# Every option but `lr`. torch checks no range for some, such as `dampening` and ASGD's three.
OPTIONS = {
    "adadelta": {"rho": number(0, 1, 0, 1), "eps": EPS, **COMMON},
    "adafactor": {
        "beta2_decay": number(-2, 0, 0, -1, -50.0),
        "eps": st.tuples(st.none() | EPS, EPS),
        "d": number(1, 3, 1, 1e6, math.inf),
        **COMMON,
    },
    "adagrad": {"lr_decay": DECAY, "initial_accumulator_value": EPS, "eps": EPS, **COMMON},
    "adam": {"amsgrad": FLAG, "decoupled_weight_decay": FLAG, **ADAM},
    "adamax": ADAM,
    "adamw": {"amsgrad": FLAG, **ADAM},
    "asgd": {
        "lambd": number(0, 2, 0, -0.001, 1),
        "alpha": number(-1, 2, 0, 1),
        "t0": number(-3, 10, 0, 2, math.inf),
        **COMMON,
    },
    "hf_adamw": {"betas": BETAS, "eps": EPS, "weight_decay": DECAY, "correct_bias": FLAG},
    "muon": {
        "weight_decay": DECAY,
        "momentum": MOMENTUM,
        "nesterov": FLAG,
        "ns_coefficients": st.sampled_from([(1.5, -0.5, 0), (2, -1.5, 0.5), (0, 0, 0), (-1, 0, 0)]),
        "eps": EPS | st.just(-1.0),
        "ns_steps": st.integers(-1, 6),
        "adjust_lr_fn": st.sampled_from([None, "original", "match_rms_adamw"]),
    },
    "nadam": {"momentum_decay": DECAY, "decoupled_weight_decay": FLAG, **ADAM},
    "radam": {"decoupled_weight_decay": FLAG, **ADAM},
    "rmsprop": {"alpha": MOMENTUM, "eps": EPS, "momentum": MOMENTUM, "centered": FLAG, **COMMON},
    "rprop": {
        "etas": st.tuples(number(0.01, 0.99, 1e-8), number(1.01, 3, 2, 1e6)),
        "step_sizes": st.tuples(number(0, 0.1, 0, -1, 1), number(0, 1, 0, 50, math.inf)),
        "maximize": FLAG,
    },
    "sgd": {"momentum": MOMENTUM, "dampening": number(-1, 2, 0, 1), "nesterov": FLAG, **COMMON},
    "sparse_adam": {"betas": BETAS, "eps": EPS.filter(bool), "maximize": FLAG},
}


@st.composite
def options_of(draw, name):
    """Keywords for the rule `name`. Each one but `lr` may be left at its default."""
    rate = RATE.filter(bool) if name == "sparse_adam" else RATE
    options = draw(st.fixed_dictionaries({"lr": rate}, optional=OPTIONS[name]))
    if name == "sgd" and options.get("nesterov"):
        options.update(momentum=options.get("momentum") or 0.9, dampening=0)
    return options
