"""torch's counterpart of a schedule's call, for the explorer to lay over it."""

import inspect
from typing import TYPE_CHECKING

from functrain._base.extras import require
from functrain._torch_classes.expression import Expression
from functrain._torch_classes.schedulers import STEP_SCHEDULES

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler


def has_torch_class(call: Expression) -> bool:
    return STEP_SCHEDULES[call.function.__name__].class_name is not None


def torch_scheduler(call: Expression, lr: float) -> "LRScheduler":
    """torch's scheduler with the arguments of `call`, on a new optimizer whose rate is `lr`."""
    torch = require("torch", "torch")
    return _scheduler_on(torch.optim.SGD([torch.zeros(1)], lr=lr), call)


def _scheduler_on(optimizer: "Optimizer", call: Expression) -> "LRScheduler":
    torch = require("torch", "torch")
    classes = vars(torch.optim.swa_utils) | vars(torch.optim.lr_scheduler)
    cls = classes[STEP_SCHEDULES[call.function.__name__].class_name]
    ours = inspect.signature(call.function).bind(*call.arguments, **call.keywords).arguments
    theirs = {}
    for name, argument in ours.items():
        if name == "schedules":
            theirs["schedulers"] = [_scheduler_on(optimizer, inner) for inner in argument]
        elif isinstance(argument, Expression):
            theirs[name] = argument.build()
        elif name in inspect.signature(cls).parameters:  # not `lr`, which the optimizer has
            theirs[name] = argument
    return cls(optimizer=optimizer, **theirs)
