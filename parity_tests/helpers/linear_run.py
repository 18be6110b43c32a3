"""One torch `Linear` that takes steps from fixed gradients, and its parameters in JAX."""

import jax.numpy as jnp
import torch

ORDER = ["weight", "bias"]


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 3)


def zeros_like(model):
    return {name: jnp.zeros(tuple(param.shape)) for name, param in model.named_parameters()}


def take_steps(optimizer, steps):
    """Each parameter's gradient is its place in the optimizer, from 1."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for _ in range(steps):
        for place, param in enumerate(params, 1):
            param.grad = torch.full_like(param, place)
        optimizer.step()


def take_epochs(scheduler, epochs, steps_per_epoch=10):
    for _ in range(epochs):
        take_steps(scheduler.optimizer, steps_per_epoch)
        scheduler.step()
