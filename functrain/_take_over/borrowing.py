"""Running the user's live objects, and leaving them as they were."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from functrain.interop.classes.live import unwrapped


@contextlib.contextmanager
def attributes_restored(*objects: Any) -> Iterator[None]:
    """Afterwards each object has its attributes back, and those their entries."""
    containers: list[Any] = []
    for one in objects:
        containers += [vars(one), *vars(one).values()]
    saved = [(one, copy.copy(one)) for one in containers if isinstance(one, dict | list | set)]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


@contextlib.contextmanager
def seeded(seed: int | None = None) -> Iterator[None]:
    """The global generators of Python, numpy and torch get a seed, and then their states back."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextlib.contextmanager
def borrowed(module: Any, *, to_train: bool = False) -> Iterator[None]:
    """The module gets back its attributes, hooks, modes, buffers and gradients.

    With `to_train`, its parameters are copies meanwhile.
    """
    parameters, buffers = list(module.parameters()), list(module.buffers())
    saved = [(one, one.data, one.grad, one.requires_grad) for one in (*parameters, *buffers)]
    try:
        for parameter in parameters:
            parameter.grad = None
        for tensor in (*buffers, *(parameters if to_train else ())):
            tensor.data = tensor.data.clone()
        with attributes_restored(*module.modules()), seeded(), torch.enable_grad():
            yield
    finally:
        for tensor, data, grad, requires_grad in saved:
            tensor.grad = None
            tensor.data = data
            tensor.grad, tensor.requires_grad = grad, requires_grad


@contextlib.contextmanager
def borrowed_optimizers(optimizers: list[Any], schedulers: list[Any]) -> Iterator[None]:
    """They step on copies of their states. `None`s are passed over."""
    optimizers = [unwrapped(one) for one in optimizers if one is not None]
    schedulers = [one for one in schedulers if one is not None]
    for scheduler in schedulers:  # the list grows, by the schedulers inside these
        schedulers.extend(getattr(scheduler, "_schedulers", ()))
    with attributes_restored(*optimizers, *schedulers):
        for optimizer in optimizers:
            optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
            optimizer.state = copy.copy(optimizer.state)
            for parameter, state in optimizer.state.items():
                optimizer.state[parameter] = copy.deepcopy(state)
        yield


def gradients(
    module: Any, loss: Callable[[], Any], *, with_values: bool = True
) -> tuple[float, dict[str, Any]]:
    """The loss, and the gradient of each parameter that gets one. Call it on a borrowed module."""
    by_name: dict[str, Any] = {}

    def take(name: str, parameter: Any) -> None:
        if with_values:
            by_name[name] = parameter.grad + by_name.get(name, 0)
        else:
            by_name[name] = None
        parameter.grad = None

    with contextlib.ExitStack() as stack:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(
                    lambda one, n=name: take(n, one)
                )
                stack.callback(hook.remove)
        value = loss()
        if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.requires_grad:
            raise TypeError(f"the loss must be a scalar tensor with a gradient, got {value!r:.200}")
        value.backward()
    return float(value.detach()), by_name
