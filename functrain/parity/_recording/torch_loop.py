"""Recording an unchanged PyTorch loop, through hooks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from functrain._core.extras import require
from functrain._core.selectors import select_names
from functrain._core.tensors import is_tensor
from functrain._core.types import Selector
from functrain._io.files import StrPath
from functrain.interop.classes.live import group_names, group_options, named_parameters, unwrapped
from functrain.interop.classes.optimizers import is_lbfgs, rerunnable_rule
from functrain.interop.classes.schedulers import position_of
from functrain.interop.classes.timm_schedulers import is_timm_s
from functrain.parity import _sampling as sampling
from functrain.parity._recording import torch_model
from functrain.parity._recording.torch_model import ForwardWatcher, Tensor
from functrain.parity._recording.writer import DEFAULT_BUDGET, SampleReader, TraceWriter
from functrain.parity._trace import State, Step

_SLOTS = 2  # a guess at a leaf's state, before the optimizer has made it


class _BackwardPasses(NamedTuple):
    """What the backward passes since a parameter's last update have left."""

    passes: int = 0
    norm: Tensor = None


@dataclass(eq=False)
class _Followed:
    """One of the loop's optimizers."""

    optimizer: Any
    scheduler: Any
    calls: int
    """Those of its `step`, with skipped ones and those before the recording."""

    @property
    def rule(self) -> str | None:
        return rerunnable_rule(type(self.optimizer))

    def position(self) -> int:
        if self.scheduler is None or is_timm_s(vars(self.scheduler)):  # timm's keep none
            return self.calls
        return position_of(self.scheduler.state_dict())


class TorchRecorder:
    """What `record_torch` yields. `bytes_per_step` is its estimate of the trace's growth."""

    def __init__(
        self,
        writer: TraceWriter,
        model: Any,
        followed: list[_Followed],
        ema: Any,
        loss: Callable[[], Any] | None,
        leaves: Selector,
        whole: Selector | None,
    ) -> None:
        self._writer, self._followed, self._ema, self._loss = writer, followed, ema, loss
        self._all = named_parameters(model)
        chosen = select_names(leaves, self._all, self._all, "leaves")
        self._params = {name: self._all[name] for name in chosen}
        self._shapes = {name: tuple(param.shape) for name, param in self._all.items()}
        elements = {}
        if writer.sample is not None:
            kept_whole = self._kept_whole(whole, writer.sample)
            elements = sampling.elements_to_keep(self._shapes, writer.sample, kept_whole)
        self._reader = SampleReader(self._shapes, elements, torch_model.take_on_device)
        self._forward = ForwardWatcher(model, self._all, writer.sample)
        self._usual_order: list[_Followed] = []
        self._stepped: list[_Followed] = []
        """The optimizers that have had their turn in the open step."""
        self._step: Step | None = None
        """The open step, if it is wanted."""
        self._backward: dict[str, _BackwardPasses] = {}
        self._loss_scale: float | None = None

        trained = {name for one in followed for name in self._members(one)}
        averaged, frozen = self._averaged(), []
        self.bytes_per_step: int = self._forward.bytes_per_step
        for name, param in self._params.items():
            copies = (2 + _SLOTS) * (name in trained) + (name in averaged)
            self.bytes_per_step += copies * self._reader.size(name) * param.element_size()
            if name not in trained and not param.requires_grad:
                frozen.append(name)
        fields = {"framework": "torch", "buffers": self._forward.buffer_shapes, "frozen": frozen}
        writer.start(self._reader, self.bytes_per_step, **fields)
        self._forward.begin(writer.wants(writer.number))

    def skip(self) -> None:
        """Call it where the loop itself leaves out `optimizer.step()` but steps its scheduler."""
        for one in self._usual_order or self._followed:
            self._begin_update(one, skipped=True)
            self._end_update(one)

    def _kept_whole(self, whole: Selector | None, count: int) -> list[str]:
        if whole is not None:
            return select_names(whole, self._params, self._all, "whole")
        by_class: dict[type, dict[str, tuple[int, ...]]] = {}
        for one in self._followed:
            options = [{**group, "rule": one.rule} for group in one.optimizer.param_groups]
            if one.rule is None or any(
                map(sampling.needs_whole_leaves, options)
            ):  # an unknown class may
                shapes = by_class.setdefault(type(one.optimizer), {})
                shapes |= {name: self._shapes[name] for name in self._members(one)}
        return [
            name
            for shapes in by_class.values()
            for name in sampling.a_few_to_keep_whole(shapes, count)
        ]

    def _hook(self, stack: contextlib.ExitStack, scaler_class: Any) -> None:
        for one in self._followed:
            stack.enter_context(one.optimizer.register_step_pre_hook(partial(self._on_step, one)))
            hook = partial(self._after_step, one)
            stack.enter_context(one.optimizer.register_step_post_hook(hook))
        for name, param in self._params.items():
            if param.requires_grad:
                hook = partial(self._on_gradient, name)
                stack.enter_context(param.register_post_accumulate_grad_hook(hook))
        self._forward.hook(stack)
        stack.enter_context(mock.patch.object(scaler_class, "step", self._wrap(scaler_class.step)))

    def _wrap(self, scaler_step: Callable[..., Any]) -> Callable[..., Any]:
        """A GradScaler has no hooks, and a step that it skips never reaches the optimizer's."""
        by_optimizer = {one.optimizer: one for one in self._followed}

        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            one = by_optimizer.get(unwrapped(optimizer))
            if one is None or not scaler.is_enabled():
                return scaler_step(scaler, optimizer, *args, **kwargs)
            self._loss_scale, calls = scaler.get_scale(), one.calls
            result = scaler_step(scaler, optimizer, *args, **kwargs)
            if one.calls == calls:
                self._begin_update(one, skipped=True)
                self._end_update(one)
            return result

        return step

    def _on_gradient(self, name: str, param: Tensor) -> None:
        passes = self._backward.get(name, _BackwardPasses()).passes + 1
        # The step before may still be open, and then this pass belongs to the next one.
        number = self._writer.number
        is_wanted = self._writer.wants(number) or self._writer.wants(number + 1)
        norm = torch_model.tensor_norm(param.grad) if is_wanted else None
        self._backward[name] = _BackwardPasses(passes, norm)

    def _on_step(self, one: _Followed, optimizer: Any, args: Any, kwargs: Any) -> Any:
        # A fused optimizer is handed the scaler's findings, and its gradients may be still scaled.
        skipped = bool(getattr(optimizer, "found_inf", False))
        scale = getattr(optimizer, "grad_scale", None)
        self._begin_update(one, skipped, 1.0 if scale is None else float(scale))
        step = self._step
        if step is None or not is_lbfgs(optimizer.param_groups[0]):
            return None
        closure, calls = kwargs.get("closure") or args[1], itertools.count()

        def noting_first_gradients() -> Any:
            """LBFGS calls its closure at many weights. The step began at the first."""
            loss = closure()
            if next(calls) == 0:
                self._take_gradients(step, one, 1.0)
            return loss

        return args[:1], {"closure": noting_first_gradients}

    def _after_step(self, one: _Followed, optimizer: Any, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if self._step is not None and has_closure and not is_lbfgs(optimizer.param_groups[0]):
            self._take_gradients(self._step, one, 1.0)  # a closure made them during the step
        self._end_update(one)

    def _begin_update(self, one: _Followed, skipped: bool, scale: float = 1.0) -> None:
        """Optimizers that step in their usual order, each at most once, make one step."""
        order = self._usual_order
        if one not in order:
            order.append(one)
        if self._stepped and order.index(one) <= order.index(self._stepped[-1]):
            self._close_step(with_ema=True)
        if not self._stepped and self._writer.wants(self._writer.number):
            self._step = Step(self._writer.number, ema_before=self._reader.copies(self._averaged()))
        self._stepped.append(one)
        step = self._step
        if step is not None:
            members = self._members(one)
            step.position |= dict.fromkeys(members, one.position())
            for name, group in members.items():
                step.weights_before[name] = self._reader.copy(name, self._params[name])
                step.state_before[name] = self._state(name, one, group)
                step.options[name] = {"rule": one.rule, **group_options(group)}
                if self._writer.wants_weight_norms:
                    step.weight_norms[name] = float(torch_model.tensor_norm(self._params[name]))
            step.skipped, step.loss_scale = step.skipped or skipped, self._loss_scale
            self._take_gradients(step, one, scale)
        one.calls += 1

    def _end_update(self, one: _Followed) -> None:
        step = self._step
        for name, group in self._members(one).items():
            self._backward.pop(name, None)
            if step is not None:
                step.weights[name] = self._reader.copy(name, self._params[name])
                step.state[name] = self._state(name, one, group)
        if step is not None:
            step.precision = self._precision()
            if self._loss is not None and step.loss is None:
                loss = self._loss()
                step.loss = float(loss.detach() if is_tensor(loss) else loss)
            if len(self._stepped) == 1:
                self._forward.add_to(step)
        self._forward.begin(self._writer.wants(self._writer.number + 1))
        if len(self._followed) == 1 and self._ema is None:
            self._close_step(with_ema=False)

    def _close_step(self, with_ema: bool) -> None:
        """The loop moves its average after the optimizers, so that is read as late as can be."""
        step, self._step = self._step, None
        if step is not None and step.weights.keys() == step.weights_before.keys():
            step.ema = self._reader.copies(self._averaged()) if with_ema else {}
            self._writer.write(step)
        if self._stepped:
            self._writer.number += 1
        self._stepped = []

    def _state(self, name: str, one: _Followed, group: Mapping[str, Any]) -> State:
        state = dict(one.optimizer.state.get(self._params[name], {}))
        if "step" in group and one.rule:  # Lamb counts for the whole group
            state["step"] = int(group["step"])
        return self._reader.state(name, state)

    def _take_gradients(self, step: Step, one: _Followed, scale: float) -> None:
        members, norms, norms_after_backward = self._members(one), [], []
        for name in members:
            grad, backward = self._params[name].grad, self._backward.get(name, _BackwardPasses())
            step.backward_passes = max(step.backward_passes, backward.passes)
            step.grads[name] = None
            if grad is None:
                continue
            step.grads[name] = self._reader.copy(name, grad if scale == 1 else grad / scale)
            norm = float(torch_model.tensor_norm(grad)) / scale
            if self._writer.sample is not None:
                step.grad_norms[name] = norm
            if backward.norm is not None:
                norms.append(norm)
                norms_after_backward.append(float(backward.norm) / (self._loss_scale or 1))
        clipped, unclipped = math.hypot(*norms), math.hypot(*norms_after_backward)
        if unclipped > 0 and math.isfinite(clipped + unclipped):
            step.clip_factor = clipped / unclipped

        clipping = [name for name in members if sampling.clips_itself(step.options[name])]
        if clipping:  # by the norm of all its gradients, recorded or not
            grads = [p.grad for group in one.optimizer.param_groups for p in group["params"]]
            total = math.hypot(
                *(float(torch_model.tensor_norm(grad)) for grad in grads if grad is not None)
            )
            for name in clipping:
                step.options[name] = {**step.options[name], "grad_norm": total / scale}

    def _precision(self) -> str:
        if self._forward.precision is not None:
            return self._forward.precision
        if self._loss_scale:
            return "float16"
        dtypes = [param.dtype for param in self._params.values()]
        return torch_model.dtype_name(min(dtypes, key=lambda dtype: dtype.itemsize))

    def _averaged(self) -> dict[str, Tensor]:
        averaged = torch_model.averaged_tensors(self._ema, self._all)
        return {name: tensor for name, tensor in averaged.items() if name in self._params}

    def _members(self, one: _Followed) -> dict[str, Mapping[str, Any]]:
        """The `param_group` of each of the optimizer's parameters that are recorded."""
        members: dict[str, Mapping[str, Any]] = {}
        by_group = group_names(one.optimizer, self._all)
        for group, names in zip(one.optimizer.param_groups, by_group, strict=True):
            members |= {name: group for name in names if name in self._params}
        return members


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
    writer = TraceWriter(path, steps, first_step, max_bytes, overwrite, sample)
    followed = []
    for one, its_scheduler in zip(optimizers, schedulers, strict=True):
        counts = [int(state.get("step", 0)) for state in one.state.values()]
        followed.append(_Followed(one, its_scheduler, first_step or max(counts, default=0)))
    scaler_class = require("torch", "torch").amp.GradScaler if scaler is None else type(scaler)
    recorder = TorchRecorder(writer, model, followed, ema, loss, leaves, whole)
    has_ended = False
    try:
        with contextlib.ExitStack() as stack:
            recorder._hook(stack, scaler_class)
            yield recorder
        has_ended = True
    finally:
        recorder._close_step(with_ema=has_ended)
