"""Recording a JAX loop."""

import contextlib
import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from functrain._core import checks
from functrain._core.arithmetic import dtype_of, widen
from functrain._core.jaxprs import all_equations
from functrain._core.leaves import Leaves, flatten, is_array
from functrain._core.types import Arrays, PyTree, Selector
from functrain._io.files import StrPath
from functrain._mapping.entries import NameMapping
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.stage import Part, parts
from functrain.parity._recording import jax_state
from functrain.parity._recording.jax_state import GradientSums, SumWindow
from functrain.parity._recording.writer import DEFAULT_BUDGET, SampleReader, TraceWriter, host_copy
from functrain.parity._sampling import buffers_to_keep
from functrain.parity._trace import Array, Step
from functrain.train import Trainer, TrainerState

_Pair = tuple[PyTree, PyTree]


@dataclass
class _StepCall:
    """The arguments of `JaxRecorder.add`, and what only a trainer tells."""

    params: _Pair
    grads: PyTree
    loss: ArrayLike | None
    optimizer: optax.GradientTransformation | None
    opt_state: _Pair | None
    ema: _Pair | None
    buffers: _Pair | None
    loss_scale: ArrayLike | None
    skipped: ArrayLike
    dtype: DTypeLike | None
    pending_calls: int = 0
    """How many calls were in the window of `accumulate=k` before this one."""
    updates: bool = True
    """Whether this call closed that window."""
    is_random: bool = False


class JaxRecorder:
    """What `record_jax` yields. Use `step` with a trainer, and `add` in a loop of your own."""

    def __init__(
        self,
        writer: TraceWriter,
        leaves: Selector,
        mapping: NameMapping | None,
        whole: Selector | None,
    ) -> None:
        self._writer, self._leaves, self._sampling = writer, leaves, (mapping, whole)
        self._reader, self._started = SampleReader({}, {}, jax_state.gather_on_device), False
        self._buffer_names: list[str] = []
        self._step: Step | None = None
        """What the calls that make the open update have gathered."""
        self._saw_first_call = False
        self._sums = GradientSums()
        self._is_random: dict[Trainer, bool] = {}

    def step(
        self, trainer: Trainer, state: TrainerState, batch: PyTree
    ) -> tuple[TrainerState, dict[str, Any]]:
        """`trainer.step(state, batch)`, jitted and recorded. It keeps the first average only.

        Args:
            trainer: From `make_trainer`.
            state: Its state, which is not donated.
            batch: The second argument of the loss.
        """
        # An equinox module also has functions among its leaves, which `jit` cannot take.
        arrays, others = _partitioned(state)
        new_arrays, metrics, grads = _step_with_gradients(trainer, others, arrays, batch)
        after = _combined(new_arrays, others)
        if trainer not in self._is_random:
            jaxpr = _step_with_gradients.trace(trainer, others, arrays, batch).jaxpr
            names = {equation.primitive.name for equation in all_equations(jaxpr)}
            self._is_random[trainer] = "random_bits" in names
        ema = None if state.ema is None else (state.ema, after.ema)
        if isinstance(trainer.settings.ema_decay, tuple):
            ema = state.ema[0], after.ema[0]
        # A trace has a window's loss as the plain mean of its calls' losses.
        is_mean = trainer.settings.reduce == "mean" and trainer.settings.microbatch_weight is None
        call = _StepCall(
            (state.params, after.params),
            grads,
            loss=metrics["loss"] if state.window is None or is_mean else None,
            optimizer=trainer.optimizer,
            opt_state=(state.opt_state, after.opt_state),
            ema=ema,
            buffers=None if state.buffers is None else (state.buffers, after.buffers),
            loss_scale=None if state.loss_scale is None else metrics["loss_scale"],
            skipped=metrics["skipped"],
            dtype=trainer.settings.dtype,
            pending_calls=int(state.pending_calls),
            updates=not after.pending_calls,
            is_random=self._is_random[trainer],
        )
        self._add(call)
        return after, metrics

    def add(
        self,
        params: tuple[PyTree, PyTree],
        grads: PyTree,
        *,
        loss: ArrayLike | None = None,
        optimizer: optax.GradientTransformation | None = None,
        opt_state: tuple[PyTree, PyTree] | None = None,
        ema: tuple[PyTree, PyTree] | None = None,
        loss_scale: ArrayLike | None = None,
        skipped: ArrayLike = False,
        dtype: DTypeLike | None = None,
        buffers: tuple[PyTree, PyTree] | None = None,
    ) -> None:
        """Record one call of the optimizer. Each pair holds the value before it, and after.

        Args:
            params: The pair of weights.
            grads: The gradients that the optimizer got: unscaled, and clipped or not.
            loss: The loss.
            optimizer: With `opt_state`, it gives the rate, hyperparameters and moments; of plain
                optax, only Adam's moments. The calls of an `optim.accumulate` make one step.
            opt_state: The pair of the optimizer's states.
            ema: The pair of averaged weights.
            loss_scale: The scale that the backward pass used.
            skipped: Whether the update was left out as not finite.
            dtype: That of the forward pass, if it is narrower than the weights'.
            buffers: The pair of buffers, such as linen's `batch_stats`.
        """
        pairs = {"params": params, "opt_state": opt_state, "ema": ema, "buffers": buffers}
        for name, pair in pairs.items():
            if pair is not None and (type(pair) is not tuple or len(pair) != 2):
                raise TypeError(
                    f"{name} must be a pair (before, after), got a {type(pair).__name__}"
                )
        if (optimizer is None) != (opt_state is None):
            raise ValueError("give both optimizer and opt_state, or neither")
        told = optimizer, opt_state, ema, buffers, loss_scale, skipped, dtype
        self._add(_StepCall(params, grads, loss, *told))

    def _add(self, call: _StepCall) -> None:
        leaves = flatten(call.params[0]).floating()
        chosen = leaves.select(self._leaves, "leaves")
        optimizer_parts, windows = _outline(call)
        if not self._started:
            self._start(call, leaves, chosen, optimizer_parts)

        waiting, pending = _open_windows(optimizer_parts, windows)
        pending += call.pending_calls
        if self._step is not None and not pending:
            self._next_step()  # `flush` has made an update, which counts but is not recorded
        trained = sum(len(part.params) for part in optimizer_parts)
        closes = call.updates and (not waiting or len(waiting) < trained)

        is_wanted = self._writer.wants(self._writer.number)
        if self._step is None:
            self._step = self._open_step(call, chosen, is_wanted and not pending)
        if is_wanted:
            grads = self._gather(call, self._step, chosen, windows)
            if closes:
                self._close_step(call, self._step, chosen.without(waiting), grads)
                self._add_optimizer(self._step, call, optimizer_parts)
                self._writer.write(self._step)
        else:
            self._sums.forget()
        if closes:
            self._next_step()

    def _start(
        self, call: _StepCall, leaves: Leaves, chosen: Leaves, own_parts: list[Part]
    ) -> None:
        shapes = {name: np.shape(leaf) for name, leaf in leaves.items()}
        elements, sample = {}, self._writer.sample
        if sample is not None:
            elements = jax_state.choose_elements(leaves, chosen, own_parts, sample, *self._sampling)
        self._reader = SampleReader(shapes, elements, jax_state.gather_on_device)
        buffers = (
            {} if call.buffers is None else jax_state.buffer_arrays(call.params[0], call.buffers[0])
        )
        buffer_shapes = {name: np.shape(buffer) for name, buffer in buffers.items()}
        self._buffer_names = buffers_to_keep(buffer_shapes, sample)

        copies = 2 + 2 * (call.optimizer is not None) + (call.ema is not None)
        size = 0
        for name, leaf in chosen.items():
            size += copies * self._reader.size(name) * dtype_of(leaf).itemsize
        for name in self._buffer_names:
            size += np.size(buffers[name]) * dtype_of(buffers[name]).itemsize
        self._writer.start(self._reader, size, framework="jax", buffers=buffer_shapes)
        self._started = True

    def _next_step(self) -> None:
        self._writer.number += 1
        self._step = None

    def _open_step(self, call: _StepCall, chosen: Leaves, is_first_call: bool) -> Step:
        step, self._saw_first_call = Step(self._writer.number, backward_passes=0), is_first_call
        if is_first_call and call.ema is not None:
            step.ema_before = self._reader.copies(chosen.match(call.ema[0], "ema"))
        if is_first_call and call.buffers is not None:
            step.buffers_before = self._buffers(call.params[0], call.buffers[0])
        return step

    def _buffers(self, params: PyTree, buffers: PyTree) -> dict[str, Array]:
        arrays = jax_state.buffer_arrays(params, buffers)
        return {name: host_copy(arrays[name]) for name in self._buffer_names}

    def _gather(
        self, call: _StepCall, step: Step, chosen: Leaves, windows: list[SumWindow]
    ) -> Arrays:
        """Add the call to `step`, and return the gradients that now reach the rules."""
        grads = chosen.match(call.grads, "grads", none_ok=True)
        step.backward_passes += 1
        step.losses += [] if call.loss is None else [float(np.asarray(call.loss))]
        step.skipped |= bool(call.skipped)
        step.precision = _precision(call.dtype, grads)
        if not call.updates:
            return {}
        in_windows = {name for window in windows for name in window.leaves}
        handed_on = {name: grad for name, grad in grads.items() if name not in in_windows}
        for window in windows:
            handed_on |= self._sums.add(window, chosen, grads)
        return handed_on

    def _close_step(self, call: _StepCall, step: Step, stepped: Leaves, grads: Arrays) -> None:
        step.grads = dict.fromkeys(stepped) | self._reader.copies(grads)
        step.weights_before = self._reader.copies(stepped)
        step.weights = self._reader.copies(stepped.match(call.params[1], "params after the step"))
        step.loss_scale = None if call.loss_scale is None else float(np.asarray(call.loss_scale))
        step.random = "the step" if call.is_random else None
        if self._saw_first_call and len(step.losses) == step.backward_passes:
            step.loss = sum(step.losses) / len(step.losses)
        if step.loss is None or len(step.losses) == 1:
            step.losses = []
        if step.ema_before and call.ema is not None:
            step.ema = self._reader.copies(stepped.match(call.ema[1], "ema"))
        if step.buffers_before and call.buffers is not None:
            step.buffers = self._buffers(call.params[1], call.buffers[1])
        if self._writer.sample is not None:
            step.grad_norms = jax_state.norms(grads)
        if self._writer.wants_weight_norms:
            step.weight_norms = jax_state.norms(dict(stepped))

    def _add_optimizer(self, step: Step, call: _StepCall, own_parts: list[Part]) -> None:
        if call.opt_state is None:
            return
        fields, options = jax_state.adam_fields(own_parts), jax_state.options_of(own_parts)
        for states, state in zip((step.state_before, step.state), call.opt_state, strict=True):
            slots = jax_state.slots_of(call.optimizer, state, call.params[0], step.weights, fields)
            states.update({name: self._reader.state(name, own) for name, own in slots.items()})
        step.options = {name: options[name] for name in step.weights if name in options}
        for part in own_parts:
            step.position |= dict.fromkeys(part.params.only(step.weights), part.position(fields))


def _outline(call: _StepCall) -> tuple[list[Part], list[SumWindow]]:
    """The optimizer's parts and windows, as they stand before the call."""
    if call.opt_state is None:
        return [], []
    stage = as_stage(call.optimizer, "optimizer")
    trained, state = trained_leaves(stage, call.params[0]), call.opt_state[0]
    return list(parts(stage, state, trained)), list(jax_state.windows_of(stage, state, trained))


def _open_windows(optimizer_parts: list[Part], windows: list[SumWindow]) -> tuple[set[str], int]:
    """The leaves that this call leaves waiting, and the calls since any leaf was last updated."""
    waiting: set[str] = set()
    for window in windows:
        if not window.closes:
            waiting.update(window.leaves)
    trained = sum(len(part.params) for part in optimizer_parts)
    if sum(len(window.leaves) for window in windows) < trained:
        return waiting, 0  # some leaves are updated at every call
    return waiting, min((window.calls for window in windows), default=0)


def _precision(dtype: DTypeLike | None, grads: Arrays) -> str:
    if dtype is not None:
        return str(checks.floating_dtype("dtype", dtype).name)
    dtypes = [dtype_of(grad) for grad in grads.values()]
    return min(dtypes, key=lambda one: one.itemsize, default=np.dtype("float32")).name


def _partitioned(state: TrainerState) -> tuple[list[Any], Any]:
    """The leaves that `jit` can trace, and all else of `state`."""
    leaves, structure = jax.tree.flatten(state)
    fixed = {at: x for at, x in enumerate(leaves) if not is_array(x) and type(x) is not float}
    arrays = [None if at in fixed else leaf for at, leaf in enumerate(leaves)]
    return arrays, (structure, tuple(fixed.items()))


def _combined(arrays: list[Any], others: Any) -> TrainerState:
    structure, fixed = others
    state: TrainerState = structure.unflatten((dict(enumerate(arrays)) | dict(fixed)).values())
    return state


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step_with_gradients(
    trainer: Trainer, others: Any, arrays: list[Any], batch: PyTree
) -> tuple[list[Any], dict[str, Any], PyTree]:
    state = _combined(arrays, others)
    after, metrics, scaled = trainer.step_with_gradients(state, batch)
    if state.loss_scale is None:
        grads = jax.tree.map(widen, scaled)
    else:
        grads = state.loss_scale.unscale(scaled)
    return _partitioned(after)[0], metrics, flatten(state.params).build(grads)


@contextlib.contextmanager
def record_jax(
    path: StrPath,
    *,
    steps: int | Container[int] | None = None,
    leaves: Selector = "*",
    first_step: int = 0,
    max_bytes: int = DEFAULT_BUDGET,
    overwrite: bool = False,
    sample: int | None = None,
    whole: Selector | None = None,
    mapping: NameMapping | None = None,
) -> Iterator[JaxRecorder]:
    """Write a trace of a JAX loop to the folder `path`.

    Args:
        path: The folder to make.
        steps: How many updates to keep, or which, such as `range(100, 110)`.
        leaves: Selects the parameters to keep.
        first_step: The number of the first update, for a recording that starts in mid-run.
        max_bytes: Recording stops here, with a warning. The run goes on.
        overwrite: Replace a trace at `path`.
        sample: Keep this many elements of each of torch's tensors, and each leaf's norm.
        whole: Selects leaves to keep whole in spite of `sample`. By default, a rule that needs
            whole leaves, such as Muon, keeps two small ones.
        mapping: As for `interop.export_weights`. `sample` needs it to find torch's elements in
            leaves that are stacked, joined or split, or that have a layout of their own.

    >>> from functrain import make_trainer, optim
    >>> trainer = make_trainer(lambda w, x: w * x, optim.sgd(0.1))
    >>> with record_jax(getfixture("tmp_path")) as recorder:
    ...     state, metrics = recorder.step(trainer, trainer.init(jnp.ones(())), 2.0)
    """
    writer = TraceWriter(path, steps, first_step, max_bytes, overwrite, sample)
    yield JaxRecorder(writer, leaves, mapping, whole)
