"""Every rule and every wrapper, for the tests that hold for all of them."""

import optax

from functrain import optim, schedules
from parity_tests.helpers.rule_cases import OF_OTHER_LIBRARIES, ROWS

RATE = schedules.warmup_cosine(0.05, 2, 20)


def _example(name):
    return lambda lr=RATE: getattr(optim, name)(lr, **ROWS[name].example)


RULES = {name: _example(name) for name in ROWS}

WRAPPERS = {
    "accumulate": lambda opt: optim.accumulate(opt, 2),
    "clipped": lambda opt: optim.clipped(opt, 1.0),
    "freeze": lambda opt: optim.freeze(opt, "b", until=2),
    "groups": lambda opt: optim.groups({"one": ("b", opt)}, default=opt),
    "master_weights": optim.master_weights,
    "skip_nonfinite": optim.skip_nonfinite,
}


def in_every_wrapper(opt):
    for wrap in WRAPPERS.values():
        opt = wrap(opt)
    return opt


OPTIMIZERS = {
    **RULES,
    **{name: lambda lr=RATE, wrap=wrap: wrap(optim.adamw(lr)) for name, wrap in WRAPPERS.items()},
    "every wrapper": lambda lr=RATE: in_every_wrapper(optim.adamw(lr)),
    "plain optax": lambda lr=RATE: in_every_wrapper(optax.adamw(lr)),
}

# For what the driver does alike for every rule. Each further rule would only cost compile time.
ENOUGH_FOR_THE_DRIVER = [name for name in OPTIMIZERS if name not in OF_OTHER_LIBRARIES - {"lamb"}]
