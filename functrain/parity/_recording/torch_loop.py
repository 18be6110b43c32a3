"""Recording an unchanged PyTorch loop, through hooks."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from functrain._core.extras import require
from functrain._core.selectors import select_names
from functrain._core.tensors import is_tensor
from functrain._core.types import Selector
from functrain._io.files import StrPath
from functrain.interop.classes.live import (
    group_names,
    group_options,
    named_parameters,
    unwrapped,
)
from functrain.interop.classes.optimizers import is_lbfgs, rerunnable_rule
from functrain.interop.classes.schedulers import position_of
from functrain.interop.classes.timm_schedulers import is_timm_s
from functrain.parity._recording.torch_arrays import (
    Tensor,
    TensorReader,
    averaged_tensors,
    tensor_norm,
)
from functrain.parity._recording.torch_forward import ForwardWatcher, dtype_name
from functrain.parity._recording.writer import DEFAULT_BUDGET, Writer
from functrain.parity._sampling import a_few_to_keep_whole, elements_to_keep, needs_whole_leaves
from functrain.parity._shared_norm import clips_itself
from functrain.parity._trace import Array, State, Step

_SLOTS = 2  # a guess at a leaf's state, before the optimizer has made it


class _Backward(NamedTuple):
    """What the backward passes since a parameter's last update have left."""

    passes: int = 0
    norm: Tensor = None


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
        whole: Selector | None,
    ) -> None:
        self._torch, self._writer, self._loss = require("torch", "torch"), writer, loss
        self._optimizers, self._schedulers, self._ema = optimizers, schedulers, ema
        self._all = named_parameters(model)
        chosen = select_names(leaves, self._all, self._all, "leaves")
        self._params = {name: self._all[name] for name in chosen}
        self._shapes = {name: tuple(param.shape) for name, param in self._all.items()}
        self._elements = self._choose_elements(whole)
        self._reader = TensorReader(self._shapes, self._elements)
        self._forward = ForwardWatcher(model, self._all, writer.sample)
        self._calls = [self._first_position(one) for one in optimizers]
        self._order: list[int] = []  # of the optimizers, as they first stepped
        self._last: int | None = None
        self._step: Step | None = None
        self._backward: dict[str, _Backward] = {}
        self._scale: float | None = None
        self._forward_step: int | None = None

    def skip(self) -> None:
        """Call it where the loop itself leaves out `optimizer.step()` but steps its scheduler."""
        for index in self._order or range(len(self._optimizers)):
            self._before(index, skipped=True)
            self._after(index)

    def _choose_elements(self, whole: Selector | None) -> dict[str, Array]:
        count = self._writer.sample
        if count is None:
            return {}
        if whole is not None:
            kept_whole = select_names(whole, self._params, self._all, "whole")
            return elements_to_keep(self._shapes, count, kept_whole)
        by_class: dict[type, dict[str, tuple[int, ...]]] = {}
        for index, optimizer in enumerate(self._optimizers):
            rule = rerunnable_rule(type(optimizer))
            options = [{**group, "rule": rule} for group in optimizer.param_groups]
            if rule is None or any(map(needs_whole_leaves, options)):  # an unknown class may
                shapes = by_class.setdefault(type(optimizer), {})
                shapes |= {name: self._shapes[name] for name in self._members(index)}
        kept_whole = []
        for shapes in by_class.values():
            kept_whole += a_few_to_keep_whole(shapes, count)
        return elements_to_keep(self._shapes, count, kept_whole)

    def _start(self) -> None:
        trained: set[str] = set()
        for index in range(len(self._optimizers)):
            trained.update(self._members(index))
        averaged, frozen = self._averaged(), []
        self.bytes_per_step = self._forward.bytes_per_step
        for name, param in self._params.items():
            copies = (2 + _SLOTS) * (name in trained) + (name in averaged)
            self.bytes_per_step += copies * self._reader.bytes_of(name, param)
            if name not in trained and not param.requires_grad:
                frozen.append(name)
        buffer_shapes = self._forward.buffer_shapes
        self._writer.start(
            "torch", self._shapes, self.bytes_per_step, self._elements, buffer_shapes, frozen
        )
        self._forward.begin(self._writer.wants(self._writer.number))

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
        self._forward.hook(stack)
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

    def _on_gradient(self, name: str, param: Tensor) -> None:
        passes = self._backward.get(name, _Backward()).passes + 1
        # The step before may still be open, and then this pass belongs to the next one.
        number = self._writer.number
        is_wanted = self._writer.wants(number) or self._writer.wants(number + 1)
        self._backward[name] = _Backward(passes, tensor_norm(param.grad) if is_wanted else None)

    def _on_pre(self, index: int, optimizer: Any, args: Any, kwargs: Any) -> Any:
        # A fused optimizer is handed the scaler's findings, and its gradients may be still scaled.
        found_inf = getattr(optimizer, "found_inf", None)
        scale = getattr(optimizer, "grad_scale", None)
        skipped = found_inf is not None and bool(found_inf)
        self._before(index, skipped, 1.0 if scale is None else float(scale))
        if self._step is None or not is_lbfgs(optimizer.param_groups[0]):
            return None
        closure = kwargs["closure"] if "closure" in kwargs else args[1]
        return args[:1], {"closure": self._noting_first_gradients(closure, self._step, index)}

    def _noting_first_gradients(
        self, closure: Callable[[], Any], step: Step, index: int
    ) -> Callable[[], Any]:
        """LBFGS calls its closure at many weights. The first are those that the step began at."""
        calls = itertools.count()

        def noting() -> Any:
            loss = closure()
            if next(calls) == 0:
                self._take_gradients(step, index, 1.0)
            return loss

        return noting

    def _on_post(self, index: int, optimizer: Any, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if self._step is not None and has_closure and not is_lbfgs(optimizer.param_groups[0]):
            self._take_gradients(self._step, index, 1.0)  # a closure made them during the step
        self._after(index)

    def _before(self, index: int, skipped: bool, scale: float = 1.0) -> None:
        """Optimizers that step in their usual order, each at most once, make one step."""
        if index not in self._order:
            self._order.append(index)
        if self._last is not None and self._order.index(index) <= self._order.index(self._last):
            self._finish(with_ema=True)
        if self._last is None and self._writer.wants(self._writer.number):
            self._step = Step(self._writer.number, ema_before=self._reader.copies(self._averaged()))
        self._last = index
        position = self._calls[index]
        self._calls[index] += 1
        step = self._step
        if step is None:
            return
        optimizer, scheduler = self._optimizers[index], self._schedulers[index]
        if scheduler is not None and not is_timm_s(vars(scheduler)):  # those keep no position
            position = position_of(scheduler.state_dict())
        for name, group in self._members(index).items():
            param = self._params[name]
            step.weights_before[name] = self._reader.copy(name, param)
            step.state_before[name] = self._state(name, optimizer, group)
            step.options[name] = {"rule": rerunnable_rule(type(optimizer)), **group_options(group)}
            step.position[name] = position
            if self._writer.wants_weight_norms:
                step.weight_norms[name] = float(tensor_norm(param))
        step.skipped, step.loss_scale = step.skipped or skipped, self._scale
        self._take_gradients(step, index, scale)

    def _state(self, name: str, optimizer: Any, group: Mapping[str, Any]) -> State:
        state = dict(optimizer.state.get(self._params[name], {}))
        if "step" in group and rerunnable_rule(type(optimizer)):  # Lamb counts for the whole group
            state["step"] = int(group["step"])
        return self._reader.state(name, state)

    def _note_shared_norm(self, step: Step, index: int, scale: float) -> None:
        clipping = [name for name in self._members(index) if clips_itself(step.options[name])]
        if not clipping:
            return
        norms = []
        for group in self._optimizers[index].param_groups:
            norms += [float(tensor_norm(p.grad)) for p in group["params"] if p.grad is not None]
        for name in clipping:
            step.options[name] = {**step.options[name], "grad_norm": math.hypot(*norms) / scale}

    def _take_gradients(self, step: Step, index: int, scale: float) -> None:
        self._note_shared_norm(step, index, scale)
        now, after_backward = [], []
        for name in self._members(index):
            grad, backward = self._params[name].grad, self._backward.get(name, _Backward())
            step.backward_passes = max(step.backward_passes, backward.passes)
            step.grads[name] = None
            if grad is None:
                continue
            step.grads[name] = self._reader.copy(name, grad if scale == 1 else grad / scale)
            norm = float(tensor_norm(grad)) / scale
            if self._writer.sample is not None:
                step.grad_norms[name] = norm
            if backward.norm is not None:
                now.append(norm)
                after_backward.append(float(backward.norm) / (self._scale or 1))
        clipped, unclipped = math.hypot(*now), math.hypot(*after_backward)
        if unclipped > 0 and math.isfinite(clipped + unclipped):
            step.clip_factor = clipped / unclipped

    def _after(self, index: int) -> None:
        members, optimizer = self._members(index), self._optimizers[index]
        for name in members:
            self._backward.pop(name, None)
        step = self._step
        if step is not None:
            for name, group in members.items():
                step.weights[name] = self._reader.copy(name, self._params[name])
                step.state[name] = self._state(name, optimizer, group)
            step.precision = self._precision()
            if self._loss is not None and step.loss is None:
                loss = self._loss()
                step.loss = float(loss.detach() if is_tensor(loss) else loss)
        if self._forward_step != self._writer.number:  # the first of this step's optimizers
            self._forward_step = self._writer.number
            if step is not None:
                self._forward.add_to(step)
        self._forward.begin(self._writer.wants(self._writer.number + 1))
        if len(self._optimizers) == 1 and self._ema is None:
            self._finish(with_ema=False)

    def _precision(self) -> str:
        if self._forward.precision is not None:
            return self._forward.precision
        if self._scale:
            return "float16"
        dtypes = [param.dtype for param in self._params.values()]
        return dtype_name(min(dtypes, key=lambda dtype: dtype.itemsize))

    def _finish(self, with_ema: bool) -> None:
        """The loop moves its average after the optimizers, so that is read as late as can be."""
        step, self._step = self._step, None
        if step is not None and step.weights.keys() == step.weights_before.keys():
            step.ema = self._reader.copies(self._averaged()) if with_ema else {}
            self._writer.write(step)
        if self._last is not None:
            self._writer.number += 1
        self._last = None

    def _averaged(self) -> dict[str, Tensor]:
        averaged = averaged_tensors(self._ema, self._all)
        return {name: tensor for name, tensor in averaged.items() if name in self._params}

    def _members(self, index: int) -> dict[str, Mapping[str, Any]]:
        """The `param_group` of each of the optimizer's parameters that are recorded."""
        optimizer = self._optimizers[index]
        groups = zip(optimizer.param_groups, group_names(optimizer, self._all), strict=True)
        members: dict[str, Mapping[str, Any]] = {}
        for group, names in groups:
            members |= {name: group for name in names if name in self._params}
        return members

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
    sample: int | None = None,
    whole: Selector | None = None,
) -> Iterator[TorchRecorder]:
    """Write a trace of the PyTorch loop inside this block to the folder `path`.

    For each optimizer step it keeps the gradients, hyperparameters, weights, optimizer state and
    buffers. The run is not changed, and the hooks come off on any exit.

    Args:
        path: The folder to make.
        model: The module, or a dict from names to the optimizer's tensors.
        optimizer: One torch optimizer, or a list of them.
        scheduler: One for each optimizer. Only its position is read, which matters in mid-run.
        scaler: The loop's scaler, if it is not a plain `GradScaler`; those are followed anyway.
        ema: The averaged model: a module, an `AveragedModel`, timm's `ModelEmaV3`, diffusers'
            `EMAModel`, or a dict from names to tensors.
        loss: A function that returns the step's loss, such as `lambda: loss`.
        steps: How many steps to keep, or which, such as `range(100, 110)`.
        leaves: Selects the parameters to keep.
        first_step: The number of the first step, for a recording that starts in mid-run.
        max_bytes: Recording stops here, with a warning. The run goes on.
        overwrite: Replace a trace at `path`.
        sample: Keep this many elements of each parameter, and the norm of its whole gradient.
        whole: Selects parameters to keep whole in spite of `sample`. By default, an optimizer
            that may need whole tensors, such as Muon, keeps two small ones.

    >>> with record_torch("trace", model, optimizer, steps=20):  # doctest: +SKIP
    ...     train()
    """
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [unwrapped(one) for one in given]
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler] * len(optimizers)
    if len(schedulers) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(schedulers)} schedulers")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function such as `lambda: loss`, got {loss!r}")
    writer = Writer(path, steps, first_step, max_bytes, overwrite, sample)
    recorder = TorchRecorder(writer, model, optimizers, list(schedulers), ema, loss, leaves, whole)
    recorder._start()
    scaler_class = recorder._torch.amp.GradScaler if scaler is None else type(scaler)
    has_ended = False
    try:
        with contextlib.ExitStack() as stack:
            recorder._hook(stack, scaler_class)
            yield recorder
        has_ended = True
    finally:
        recorder._finish(with_ema=has_ended)
