"""Learning-rate schedules with PyTorch's values.

Each is an `optax.Schedule`: a function from the number of an update, counted from 0, to its rate.
Any step can be asked for directly, also an array of steps. Lengths may be fractional.
Steps go up to 2**31 - 1.
"""

from functrain.schedules._annealing import (
    cosine_annealing_lr,
    cosine_annealing_warm_restarts,
    swa_lr,
)
from functrain.schedules._combined import chained_scheduler, sequential_lr
from functrain.schedules._cycles import cyclic_lr, one_cycle_lr
from functrain.schedules._epochs import per_epoch
from functrain.schedules._factors import (
    constant_lr,
    exponential_lr,
    linear_lr,
    multi_step_lr,
    polynomial_lr,
    step_lr,
)
from functrain.schedules._functions import lambda_lr, multiplicative_lr
from functrain.schedules._plateau import Plateau, reduce_lr_on_plateau, update_plateau
from functrain.schedules._timm import from_timm
from functrain.schedules._transformers import from_transformers
from functrain.schedules._warmup import linear_warmup, linear_warmup_decay, switch, warmup_cosine

__all__ = [
    "Plateau",
    "chained_scheduler",
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "cyclic_lr",
    "exponential_lr",
    "from_timm",
    "from_transformers",
    "lambda_lr",
    "linear_lr",
    "linear_warmup",
    "linear_warmup_decay",
    "multi_step_lr",
    "multiplicative_lr",
    "one_cycle_lr",
    "per_epoch",
    "polynomial_lr",
    "reduce_lr_on_plateau",
    "sequential_lr",
    "step_lr",
    "swa_lr",
    "switch",
    "update_plateau",
    "warmup_cosine",
]
