"""BatchNorm statistics in equinox, which keeps them apart from the layer and in its own form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from functrain._core.leaves import Leaves, is_instance
from functrain._mapping.layouts import SAME, Layout

_LONG_AGO = 2**30  # a count at which equinox's debiasing has faded out


class Statistics(NamedTuple):
    renamed: dict[str, tuple[str, Layout]]
    """For each leaf that holds a statistic, the name that it would have on its layer."""
    settled: dict[str, Any]
    """Leaves that torch lacks, and the values that say that the statistics are ready for use."""
    flags: dict[str, str]
    """For each leaf that holds a statistic, the settled leaf that goes with it."""


def is_model_with_state(tree: Any) -> bool:
    return type(tree) is tuple and len(tree) == 2 and is_instance(tree[1], "equinox.nn", "State")


def find_statistics(tree: Any, leaves: Leaves, modules: Mapping[str, Any]) -> Statistics:
    """Statistics lie in the `State` of a `(model, state)` pair, or else in the layer's indices."""
    markers = list(tree[1].tree_flatten()[1]) if is_model_with_state(tree) else []
    found = Statistics({}, {}, {})
    for layer, module in modules.items():
        if not is_instance(module, "equinox.nn", "BatchNorm"):
            continue
        prefix = f"{layer}." if layer else ""
        fields = ("ema_first_time_index", "ema_state_index")
        if debiased := module.ema_state_index is None:
            fields = ("batch_counter", "batch_state_index")
        flag, pair = (
            f"1.{markers.index(marker)}"
            if (marker := getattr(module, field).marker) in markers
            else f"{prefix}{field}.init"
            for field in fields
        )
        if flag not in leaves:
            continue
        layout = _debiased(module.momentum, _count(leaves[flag])) if debiased else SAME
        found.settled[flag] = np.full(np.shape(leaves[flag]), _LONG_AGO if debiased else False)
        found.flags[f"{pair}.0"] = found.flags[f"{pair}.1"] = flag
        found.renamed[f"{pair}.0"] = f"{prefix}running_mean", layout
        found.renamed[f"{pair}.1"] = f"{prefix}running_var", layout
    return found


def _count(counter: Any) -> int:
    """Stacked layers have all been called equally often. A template has not been called."""
    if isinstance(counter, jax.ShapeDtypeStruct | jax.core.Tracer):
        return 0
    return int(np.max(np.asarray(counter)))


def _debiased(momentum: float, count: int) -> Layout:
    weight = 1 - momentum**count if count else 1.0
    return Layout(lambda value: value, lambda value: value / weight)
