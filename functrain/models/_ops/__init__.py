"""The table of operations: for each of torch's that we know, the JAX code that does the same.

An operation that is not here is taken apart by torch's own decompositions.
"""

from functrain.models._ops import indexing, layers, pointwise, random, reductions, shapes
from functrain.models._ops.table import TABLE, Entry, lower

__all__ = [
    "TABLE",
    "Entry",
    "indexing",
    "layers",
    "lower",
    "pointwise",
    "random",
    "reductions",
    "shapes",
]
