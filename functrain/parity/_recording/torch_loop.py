"""Recording an unchanged PyTorch loop, through hooks."""

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np

from functrain._base.extras import require
from functrain._base.types import Selector
from functrain._frameworks.tensors import is_tensor, to_numpy
from functrain._storage.files import StrPath
from functrain._torch_classes.live import (
    group_names,
    group_options,
    named_parameters,
    unwrapped,
)
from functrain._torch_classes.optimizers import rule_of_class
from functrain._torch_classes.schedulers import position_of
from functrain._trees.selectors import select_names
from functrain.parity._recording.writer import DEFAULT_BUDGET, Writer
from functrain.parity._trace import Array, Step

_SLOTS = 2  # a guess at a leaf's state, before the optimizer has made it


class TorchRecorder:
    """What `record_torch` yields. `bytes_per_step` is its estimate of the trace's growth."""

    bytes_per_step: int

    def __init__(
        self,
        writer: Writer,
        model: Any,
        optimizers: list[Any],
        schedulers: list[Any],
        ema: Any,
        loss: Callable[[], Any] | None,
        leaves: Selector,
    ) -> None:
        self._torch, self._writer, self._loss = require("torch", "torch"), writer, loss
        self._model, self._optimizers, self._schedulers = model, optimizers, schedulers
        self._all = named_parameters(model)
        self._params = {
            n: self._all[n] for n in select_names(leaves, self._all, self._all, "leaves")
        }
        held = {
            name for one in optimizers for names in group_names(one, self._all) for name in names
        }
        averaged = {} if ema is None else named_parameters(ema)
        self._averaged = {name: p for name, p in averaged.items() if name in self._params}
        if averaged and not self._averaged:
            raise ValueError(
                f"ema has none of the model's names; its first is {next(iter(averaged))!r}"
            )
        self.bytes_per_step = sum(
            p.nbytes * ((2 + _SLOTS) * (name in held) + (name in self._averaged))
            for name, p in self._params.items()
        )
        self._calls = [self._first_position(one) for one in optimizers]
        self._order: list[int] = []  # of the optimizers, as they first stepped
        self._last: int | None = None
        self._step: Step | None = None
        self._backward: dict[str, tuple[int, Any]] = {}
        self._precision: str | None = None
        self._scale: float | None = None

    def skip(self) -> None:
        """Call it where the loop itself leaves out `optimizer.step()` but steps its scheduler."""
        for index in self._order or range(len(self._optimizers)):
            self._before(index, skipped=True)
            self._after(index)

    def _hook(self, stack: contextlib.ExitStack, scaler_class: Any) -> None:
        handles = []
        for index, optimizer in enumerate(self._optimizers):
            handles.append(optimizer.register_step_pre_hook(functools.partial(self._on_pre, index)))
            handles.append(
                optimizer.register_step_post_hook(functools.partial(self._on_post, index))
            )
        for name, param in self._params.items():
            if param.requires_grad:
                hook = functools.partial(self._on_gradient, name)
                handles.append(param.register_post_accumulate_grad_hook(hook))
        if not isinstance(self._model, Mapping):
            # Global, since a hook on the model would be copied and pickled along with it.
            handles.append(
                self._torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)
            )
        for handle in handles:
            stack.callback(handle.remove)
        original = scaler_class.step

        # A GradScaler has no hooks, and a step that it skips never reaches the optimizer's.
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            inner = [i for i, one in enumerate(self._optimizers) if one is unwrapped(optimizer)]
            if not (inner and scaler.is_enabled()):
                return original(scaler, optimizer, *args, **kwargs)
            self._scale, calls = scaler.get_scale(), self._calls[inner[0]]
            result = original(scaler, optimizer, *args, **kwargs)
            if self._calls[inner[0]] == calls:
                self._before(inner[0], skipped=True)
                self._after(inner[0])
            return result

        stack.enter_context(mock.patch.object(scaler_class, "step", step))

    def _on_forward(self, module: Any, args: Any) -> None:
        if self._precision is None and module.training and not self._torch.compiler.is_compiling():
            device = next(iter(self._all.values())).device.type
            if self._torch.is_autocast_enabled(device):
                self._precision = _dtype_name(self._torch.get_autocast_dtype(device))

    def _on_gradient(self, name: str, param: Any) -> None:
        passes, _ = self._backward.get(name, (0, None))
        self._backward[name] = passes + 1, None if param.grad.is_sparse else _norm(param.grad)

    def _on_pre(self, index: int, optimizer: Any, args: Any, kwargs: Any) -> None:
        # A fused optimizer is handed the scaler's findings, and its gradients may be still scaled.
        found, scale = (getattr(optimizer, key, None) for key in ("found_inf", "grad_scale"))
        self._before(
            index, found is not None and bool(found), 1.0 if scale is None else float(scale)
        )

    def _on_post(self, index: int, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._step is not None and any(map(callable, (*args[1:], *kwargs.values()))):
            self._take_gradients(self._step, index, 1.0)  # a closure made them during the step
        self._after(index)

    def _before(self, index: int, skipped: bool, scale: float = 1.0) -> None:
        """Optimizers that step in their usual order, each at most once, make one step."""
        if index not in self._order:
            self._order.append(index)
        if self._last is not None and self._order.index(index) <= self._order.index(self._last):
            self._finish(with_ema=True)
        first, self._last = self._last is None, index
        if first and self._writer.wanted:
            self._step = Step(self._writer.number, ema_before=_copies(self._averaged))
        position, self._calls[index] = self._calls[index], self._calls[index] + 1
        if (step := self._step) is None:
            return
        optimizer, scheduler = self._optimizers[index], self._schedulers[index]
        for name, group in self._members(index).items():
            step.weights_before[name] = _copy(self._params[name])
            step.state_before[name] = _copies(optimizer.state.get(self._params[name], {}))
            step.options[name] = {"rule": rule_of_class(type(optimizer)), **group_options(group)}
            step.position[name] = (
                position if scheduler is None else position_of(scheduler.state_dict())
            )
        step.skipped, step.loss_scale = step.skipped or skipped, self._scale
        self._take_gradients(step, index, scale)

    def _take_gradients(self, step: Step, index: int, scale: float) -> None:
        squares = np.zeros(2)
        for name in self._members(index):
            grad = self._params[name].grad
            step.grads[name] = None if grad is None else _copy(grad if scale == 1 else grad / scale)
            passes, norm = self._backward.get(name, (0, None))
            step.backward_passes = max(step.backward_passes, passes)
            if grad is not None and norm is not None:
                squares += np.square([float(_norm(grad)) / scale, float(norm) / (self._scale or 1)])
        if squares[1] > 0 and np.isfinite(squares).all():
            step.clip_factor = math.sqrt(squares[0] / squares[1])

    def _after(self, index: int) -> None:
        members, state = self._members(index), self._optimizers[index].state
        self._backward = {n: seen for n, seen in self._backward.items() if n not in members}
        if (step := self._step) is not None:
            for name in members:
                step.weights[name] = _copy(self._params[name])
                step.state[name] = _copies(state.get(self._params[name], {}))
            own = min((p.dtype for p in self._params.values()), key=lambda dtype: dtype.itemsize)
            step.precision = self._precision or ("float16" if self._scale else _dtype_name(own))
            if self._loss is not None and step.loss is None:
                loss = self._loss()
                step.loss = float(loss.detach() if is_tensor(loss) else loss)
        if len(self._optimizers) == 1 and not self._averaged:
            self._finish(with_ema=False)

    def _finish(self, with_ema: bool) -> None:
        """The loop moves its average after the optimizers, so that is read as late as can be."""
        step, self._step = self._step, None
        if step is not None and step.weights.keys() == step.weights_before.keys():
            step.ema = _copies(self._averaged) if with_ema else {}
            self._writer.write(step)
        self._writer.number += self._last is not None
        self._last = None

    def _members(self, index: int) -> dict[str, Any]:
        optimizer = self._optimizers[index]
        groups = zip(optimizer.param_groups, group_names(optimizer, self._all), strict=True)
        return {name: group for group, names in groups for name in names if name in self._params}

    def _first_position(self, optimizer: Any) -> int:
        steps = (int(state.get("step", 0)) for state in optimizer.state.values())
        return self._writer.number or max(steps, default=0)


@contextlib.contextmanager
def record_torch(
    path: StrPath,
    model: Any,
    optimizer: Any,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    ema: Any = None,
    loss: Callable[[], Any] | None = None,
    steps: int | Container[int] | None = None,
    leaves: Selector = "*",
    first_step: int = 0,
    max_bytes: int = DEFAULT_BUDGET,
    overwrite: bool = False,
) -> Iterator[TorchRecorder]:
    """Write a trace of the PyTorch loop inside this block to the folder `path`.

    For each optimizer step it keeps the gradients, hyperparameters, weights and optimizer state.
    The run is not changed, and the hooks come off on any exit.

    Args:
        path: The folder to make.
        model: The module, or a dict from names to the optimizer's tensors.
        optimizer: One torch optimizer, or a list of them.
        scheduler: One for each optimizer. Only its position is read, which matters in mid-run.
        scaler: The loop's scaler, if it is not a plain `GradScaler`; those are followed anyway.
        ema: The averaged model.
        loss: A function that returns the step's loss, such as `lambda: loss`.
        steps: How many steps to keep, or which, such as `range(100, 110)`.
        leaves: Selects the parameters to keep.
        first_step: The number of the first step, for a recording that starts in mid-run.
        max_bytes: Recording stops here, with a warning. The run goes on.
        overwrite: Replace a trace at `path`.

    >>> with record_torch("trace", model, optimizer, steps=20):  # doctest: +SKIP
    ...     train()
    """
    optimizers = list(
        map(unwrapped, optimizer if isinstance(optimizer, list | tuple) else [optimizer])
    )
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
    if len(schedulers) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(schedulers)} schedulers")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function such as `lambda: loss`, got {loss!r}")
    writer = Writer(path, steps, first_step, max_bytes, overwrite)
    recorder = TorchRecorder(writer, model, optimizers, list(schedulers), ema, loss, leaves)
    writer.start(
        "torch", {n: tuple(p.shape) for n, p in recorder._all.items()}, recorder.bytes_per_step
    )
    whole = False
    try:
        with contextlib.ExitStack() as stack:
            recorder._hook(
                stack, recorder._torch.amp.GradScaler if scaler is None else type(scaler)
            )
            yield recorder
        whole = True
    finally:
        recorder._finish(with_ema=whole)


def _copy(value: Any) -> Array:
    return np.array(to_numpy(value) if is_tensor(value) else value)


def _copies(values: Mapping[str, Any]) -> dict[str, Array]:
    return {
        key: _copy(v) for key, v in values.items() if is_tensor(v) or isinstance(v, int | float)
    }


def _norm(grad: Any) -> Any:
    return grad.detach().float().norm()


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
