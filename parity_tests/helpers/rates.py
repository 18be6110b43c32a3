"""The two sides of a schedule's parity test."""

import jax
import numpy as np
import torch


def torch_optimizer(lr, **options):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr, **options)


def torch_rates(scheduler, steps, key="lr"):
    """The value that each of the next `steps` updates would use."""
    optimizer, rates = scheduler.optimizer, []
    optimizer.step()  # or torch warns
    for step in range(steps):
        if step:
            scheduler.step()
        rates.append(optimizer.param_groups[0][key])
    return np.array(rates, np.float64)


def our_rates(device, schedule, steps):
    rates = jax.jit(jax.vmap(schedule))(device.put(np.asarray(steps, np.int32)))
    return device.fetch({"lr": rates})["lr"]


def assert_same_rates(device, ours, theirs, peak=None):
    peak = peak or np.max(theirs)
    ours, theirs = ([{"lr": rate} for rate in rates] for rates in (ours, theirs))
    return device.assert_within(ours, theirs, "schedule", lambda step, leaf: peak)
