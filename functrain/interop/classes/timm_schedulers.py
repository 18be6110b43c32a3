"""How to read the state of one of timm's schedulers. It holds the arguments, and no position."""

from collections.abc import Mapping
from typing import Any

from functrain import schedules
from functrain.interop.classes.expression import Expression

_ARGUMENTS = (
    *("warmup_t", "warmup_lr_init", "warmup_prefix", "noise_range_t", "t_initial", "lr_min"),
    *("cycle_mul", "cycle_decay", "cycle_limit", "k_decay", "power", "lb", "ub"),
    *("decay_t", "decay_rate"),
)


def is_timm_s(state: object) -> bool:
    return isinstance(state, Mapping) and "base_values" in state


def timm_call(state: Mapping[str, Any], index: int) -> Expression | None:
    """The rate of the group `index`, before its `lr_scale`. `None` for a class that we lack."""
    if "decay_t" in state and "t_initial" not in state:
        name = "multistep" if isinstance(state["decay_t"], list | tuple) else "step"
    elif "cycle_limit" not in state:
        return None
    elif "lb" in state:
        name = "tanh"
    else:
        name = "poly" if "power" in state else "cosine"
    options = {key: state[key] for key in _ARGUMENTS if state.get(key) is not None}
    return Expression(schedules.from_timm, name, state["base_values"][index], **options)
