"""The schedules that the explorer offers, by the name in its list."""

from collections.abc import Mapping

from functrain import schedules
from functrain.interop.classes.expression import Expression
from functrain.plot._sliders import (
    LENGTH,
    LR,
    Argument,
    Choice,
    Count,
    Milestones,
    Rate,
    Slider,
    Steps,
)
from functrain.plot.examples import SCHEDULES

_WARMUP = {"num_warmup_steps": Steps("num_warmup_steps", 0.1, least=0)}
_WHOLE_RUN = {**_WARMUP, "num_training_steps": LENGTH}
_MIN_LR_RATE = Slider("min_lr_rate", 0.1)
_TRANSFORMERS: dict[str, Mapping[str, Argument]] = {
    "linear": _WHOLE_RUN,
    "cosine": {**_WHOLE_RUN, "num_cycles": Slider("num_cycles", 0.5, 0.5, 10, 0.5)},
    "cosine_with_restarts": {**_WHOLE_RUN, "num_cycles": Count("num_cycles", 3, 1, 20)},
    "cosine_with_min_lr": {**_WHOLE_RUN, "min_lr_rate": _MIN_LR_RATE},
    "cosine_warmup_with_min_lr": {**_WHOLE_RUN, "min_lr_rate": _MIN_LR_RATE},
    "polynomial": {
        **_WHOLE_RUN,
        "lr_end": Rate("lr_end", 0.01, most=0.99),
        "power": Slider("power", 2.0, 0.1, 5, 0.1),
    },
    "inverse_sqrt": _WARMUP,
    "warmup_stable_decay": {
        **_WHOLE_RUN,
        "num_decay_steps": Steps("num_decay_steps", 0.2, least=0),
        "decay_type": Choice("decay_type", ("cosine", "linear", "1-sqrt")),
        "min_lr_ratio": Slider("min_lr_ratio", 0.0),
    },
    "constant": {},
    "constant_with_warmup": _WARMUP,
}

_TIMM_WARMUP = {
    "warmup_t": Steps("warmup_t", 0.05, least=0),
    "warmup_lr_init": Rate("warmup_lr_init", 0),
}
_CYCLES = {
    "t_initial": Steps("t_initial", 1),
    "lr_min": Rate("lr_min", 0),
    **_TIMM_WARMUP,
    "warmup_prefix": Choice("warmup_prefix", (False, True)),
    "cycle_limit": Count("cycle_limit", 1, 1, 20),
    "cycle_mul": Slider("cycle_mul", 1.0, 1, 4, 0.5),
    "cycle_decay": Slider("cycle_decay", 1.0),
}
_DECAYS = {
    "decay_rate": Slider("decay_rate", 0.5),
    **_TIMM_WARMUP,
    "warmup_prefix": Choice("warmup_prefix", (True, False)),
}
_TIMM: dict[str, Mapping[str, Argument]] = {
    "cosine": _CYCLES,
    "step": {"decay_t": Steps("decay_t", 0.3), **_DECAYS},
    "multistep": {"decay_t": Milestones("decay_t", (0.5, 0.75)), **_DECAYS},
    "poly": {**_CYCLES, "power": Slider("power", 0.5, 0.1, 5, 0.1)},
    "tanh": _CYCLES,
}


def _examples() -> dict[str, Expression]:
    examples = dict(SCHEDULES)
    families = {schedules.from_transformers: _TRANSFORMERS, schedules.from_timm: _TIMM}
    for factory, members in families.items():
        del examples[factory.__name__]
        for name, keywords in members.items():
            examples[f"{factory.__name__}: {name}"] = Expression(factory, name, LR, **keywords)
    return examples


EXAMPLES = _examples()
