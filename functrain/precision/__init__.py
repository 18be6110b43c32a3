"""Mixed precision: autocast, float32 master weights, their flat vector, and loss scales."""

from functrain.precision._autocast.transform import autocast, no_autocast
from functrain.precision._describe import describe
from functrain.precision._flat import flatten, unflatten
from functrain.precision._masters import master_grads, to_master, to_model
from functrain.precision._scales import DynamicScale, LogScale, LossScale, StaticScale

__all__ = [
    "DynamicScale",
    "LogScale",
    "LossScale",
    "StaticScale",
    "autocast",
    "describe",
    "flatten",
    "master_grads",
    "no_autocast",
    "to_master",
    "to_model",
    "unflatten",
]
