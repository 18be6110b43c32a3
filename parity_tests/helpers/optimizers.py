"""Every rule and every wrapper, for the tests that hold for all of them."""

import optax

from functrain import optim, schedules

RATE = schedules.warmup_cosine(0.05, 2, 20)

RULES = {
    "sgd": lambda lr=RATE: optim.sgd(lr, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "adam": lambda lr=RATE: optim.adam(lr, amsgrad=True, weight_decay=0.1),
    "adamw": lambda lr=RATE: optim.adamw(lr, no_decay="b"),
    "hf_adamw": lambda lr=RATE: optim.hf_adamw(lr, weight_decay=0.1),
    "adadelta": lambda lr=RATE: optim.adadelta(lr, eps=1e-3),
    "adafactor": lambda lr=RATE: optim.adafactor(lr, weight_decay=0.1),
    "adagrad": lambda lr=RATE: optim.adagrad(lr, lr_decay=0.1, initial_accumulator_value=0.1),
    "adamax": lambda lr=RATE: optim.adamax(lr),
    "asgd": lambda lr=RATE: optim.asgd(lr, t0=1),
    "muon": lambda lr=RATE: optim.muon(lr, ns_steps=1),
    "nadam": lambda lr=RATE: optim.nadam(lr),
    "radam": lambda lr=RATE: optim.radam(lr),
    "rmsprop": lambda lr=RATE: optim.rmsprop(lr, momentum=0.9, centered=True),
    "rprop": lambda lr=RATE: optim.rprop(lr),
    "sparse_adam": lambda lr=RATE: optim.sparse_adam(lr),
}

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
