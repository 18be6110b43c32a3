"""What all pictures share."""

import itertools
from typing import Any

import numpy as np

from functrain._base.extras import require

Array = np.ndarray[Any, Any]
_BUCKETS = 1500


def new_axes(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    options = {"figsize": (7, 3.6), "layout": "constrained", **options}
    return require("matplotlib.pyplot", "plot").subplots(rows, columns, **options)[1]


def bucket_edges(count: int) -> Array:
    """Even buckets, and finer ones towards the start, where a warm-up may be a few steps long."""
    even, early = np.linspace(0, count, _BUCKETS), np.geomspace(1, count, _BUCKETS)
    return np.unique(np.concatenate([even, early]).round().astype(np.int64))


def thinned(values: Array) -> tuple[Array, Array]:
    """The steps and values to draw: each bucket's least and largest, so that no spike is lost."""
    if len(values) <= 4 * _BUCKETS:
        return np.arange(len(values)), values
    kept = {0, len(values) - 1}
    for start, end in itertools.pairwise(bucket_edges(len(values))):
        bucket = values[start:end]
        if np.isnan(bucket).all():
            kept.add(start)
        else:
            kept |= {start + np.nanargmin(bucket), start + np.nanargmax(bucket)}
    steps = np.array(sorted(kept))
    return steps, values[steps]
