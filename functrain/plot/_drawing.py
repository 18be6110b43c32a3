"""What all pictures share."""

import itertools
from typing import Any

import numpy as np

from functrain._base.extras import require
from functrain._base.types import HostArray

_BUCKETS = 1500


def new_axes(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    options = {"figsize": (7, 3.6), "layout": "constrained", **options}
    _, axes = require("matplotlib.pyplot", "plot").subplots(rows, columns, **options)
    return axes


def bucket_edges(count: int) -> HostArray:
    """Even buckets, and finer ones towards the start, where a warm-up may be a few steps long."""
    even = np.linspace(0, count, _BUCKETS)
    early = np.geomspace(1, count, _BUCKETS)
    return np.unique(np.concatenate([even, early]).round().astype(np.int64))


def thinned(values: HostArray) -> tuple[HostArray, HostArray]:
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
