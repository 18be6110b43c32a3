"""The two sides of an optimizer's parity test."""

import jax
import torch

from parity_tests.helpers.harness import gradient_stream, random_weights

STEPS = 200
# Not in sorted order, so that a match by position fails.
SHAPES = {"weight": (5, 3), "bias": (5,), "gain": (), "conv": (2, 3, 2, 2)}


def inputs(dtype, shapes=SHAPES, steps=STEPS, sometimes=()):
    return random_weights(shapes, dtype), gradient_stream(shapes, dtype, steps, sometimes=sometimes)


def run_ours(device, opt, start, stream):
    """`start` and each step of `stream` are flat dicts of numpy arrays."""
    params = device.put(start)
    state, step = opt.init(params), jax.jit(opt.step, donate_argnums=(1, 2))
    run = []
    # Not a scan: this is the call that users make, with donation and with None for a gradient.
    for grads in stream:
        params, state = step(grads, state, params)  # jit moves numpy arrays faster than device_put
        run.append(device.fetch_named(params))
    return run


def run_torch(device, build, start, stream):
    """`build(params)` returns an optimizer, or a function `(step number) -> None` that steps.

    Gradients add up until an optimizer clears them, as after `backward()`.
    """
    params = {name: torch.nn.Parameter(device.tensor(value)) for name, value in start.items()}
    built = build(params)
    step = stepper(built) if isinstance(built, torch.optim.Optimizer) else built
    run = []
    for number, grads in enumerate(stream):
        for name, grad in grads.items():
            if grad is not None:
                param, grad = params[name], device.tensor(grad)
                param.grad = grad if param.grad is None else param.grad + grad
        step(number)
        run.append(device.fetch_torch(params))
    return run


def stepper(optimizer, scheduler=None):
    def step(number):
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()

    return step


def assert_parity(device, dtype, opt, build, start, stream, bound=None):
    ours, theirs = run_ours(device, opt, start, stream), run_torch(device, build, start, stream)
    return device.assert_same_path(ours, theirs, start, bound or dtype.name)
