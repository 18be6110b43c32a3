"""PyTorch's optimizers as pure functions, and wrappers that compose them."""

from functrain.optim._optimizer import Optimizer
from functrain.optim._rules.adam import adam, adamw
from functrain.optim._rules.hf_adamw import hf_adamw
from functrain.optim._rules.sgd import sgd
from functrain.optim._wrappers.accumulate import accumulate
from functrain.optim._wrappers.clipped import clipped
from functrain.optim._wrappers.freeze import freeze
from functrain.optim._wrappers.groups import groups
from functrain.optim._wrappers.master_weights import master_weights
from functrain.optim._wrappers.skip_nonfinite import skip_nonfinite

__all__ = [
    "Optimizer",
    "accumulate",
    "adam",
    "adamw",
    "clipped",
    "freeze",
    "groups",
    "hf_adamw",
    "master_weights",
    "sgd",
    "skip_nonfinite",
]
