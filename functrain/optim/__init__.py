"""PyTorch's optimizers as pure functions, and wrappers that compose them."""

from functrain.optim._by_name import read_state, write_state
from functrain.optim._from_rule import from_rule
from functrain.optim._lbfgs.driver import lbfgs
from functrain.optim._rules.adadelta import adadelta
from functrain.optim._rules.adafactor import adafactor
from functrain.optim._rules.adagrad import adagrad
from functrain.optim._rules.adam import adam, adamw
from functrain.optim._rules.adamax import adamax
from functrain.optim._rules.asgd import asgd
from functrain.optim._rules.hf_adafactor import hf_adafactor
from functrain.optim._rules.hf_adamw import hf_adamw
from functrain.optim._rules.lamb import lamb
from functrain.optim._rules.lars import lars
from functrain.optim._rules.lion import lion
from functrain.optim._rules.muon import muon
from functrain.optim._rules.nadam import nadam
from functrain.optim._rules.radam import radam
from functrain.optim._rules.rmsprop import rmsprop
from functrain.optim._rules.rmsprop_tf import rmsprop_tf
from functrain.optim._rules.rprop import rprop
from functrain.optim._rules.sgd import sgd
from functrain.optim._rules.sparse_adam import sparse_adam
from functrain.optim._wrappers.accumulate import accumulate
from functrain.optim._wrappers.clipped import clipped
from functrain.optim._wrappers.freeze import freeze
from functrain.optim._wrappers.groups import groups
from functrain.optim._wrappers.master_weights import master_weights
from functrain.optim._wrappers.skip_nonfinite import skip_nonfinite
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Slot

__all__ = [
    "Optimizer",
    "Slot",
    "accumulate",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "clipped",
    "freeze",
    "from_rule",
    "groups",
    "hf_adafactor",
    "hf_adamw",
    "lamb",
    "lars",
    "lbfgs",
    "lion",
    "master_weights",
    "muon",
    "nadam",
    "radam",
    "read_state",
    "rmsprop",
    "rmsprop_tf",
    "rprop",
    "sgd",
    "skip_nonfinite",
    "sparse_adam",
    "write_state",
]
