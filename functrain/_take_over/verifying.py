"""`run.verify`: the original's loop runs, and JAX follows it call by call.

Adam turns a gradient's rounding error into a whole step wherever that gradient is nearly 0. So each
update is proved in two halves: JAX's gradients against the original's, and then JAX's update from
the original's gradients against the original's weights. No error adds up on the way.
"""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch

from functrain._core.tensors import plain, to_numpy
from functrain._core.types import PyTree
from functrain._take_over.batches import Feed
from functrain._take_over.borrowing import borrowed
from functrain._take_over.loading import map_batch, tensors_in
from functrain._take_over.programs.program import Program, Stop
from functrain.interop.classes.live import unwrapped
from functrain.models import Model, draws, rounding
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.stage import parts
from functrain.parity import Report
from functrain.train import Trainer, TrainerState

# For the loss and for each leaf's gradient, as shares of their size, by the forward pass's dtype.
_TOLERANCES = {"float32": (2e-5, 1e-3), "float16": (5e-3, 3e-2), "bfloat16": (2e-2, 1.5e-1)}
_SMALL_GRADIENT = 1e-3  # of the whole norm: a smaller one is judged as if it were this large
_OF_AN_UPDATE = 1e-3
_ROUNDING = 2.0**-22  # of a weight


def verify(
    program: Program, feed: Feed, model: Model, trainer: Trainer, state: TrainerState, updates: int
) -> Report:
    if int(state.step) >= program.total_steps:
        raise ValueError("the run is at its end, so there is no update to compare")
    with borrowed(program.module, to_train=True), tempfile.TemporaryDirectory() as folder:
        model.to_torch(program.module, state.params, state.buffers)
        with contextlib.ExitStack() as stack, contextlib.suppress(Stop):
            comparison = _Comparison(program, feed, trainer, state, updates, stack)
            program.run_original(comparison, Path(folder))
    return comparison.report()


class _Comparison:
    """A `Watcher`."""

    def __init__(
        self,
        program: Program,
        feed: Feed,
        trainer: Trainer,
        state: TrainerState,
        updates: int,
        stack: contextlib.ExitStack,
    ) -> None:
        self._program, self._feed, self._trainer, self._stack = program, feed, trainer, stack
        self._params = dict(program.module.named_parameters())
        self._first = int(state.step)
        self._wanted = min(updates, program.total_steps - self._first)
        self._before = self._state = state
        """The state before this update, and after its calls so far."""
        self._batches = feed.in_torch(feed.position_of(state))
        self._step = jax.jit(trainer.step_with_gradients)
        settings = dataclasses.replace(trainer.settings, accumulate=None)
        self._update = jax.jit(Trainer(settings).apply_gradients)
        half = program.half_masters() or [one for one in self._params.values() if one.itemsize < 4]
        self._dtype = "bfloat16" if half else np.dtype(trainer.settings.dtype or "float32").name
        self._compares_data = feed.has_own_order and program.loader.has_own_values()
        self._is_random, self._done = True, 0
        self._drawing = stack.enter_context(contextlib.ExitStack())
        self._errors: dict[str, dict[int, float]] = {}
        self._difference: dict[str, Any] = {}

    def report(self) -> Report:
        if not self._difference and self._done < self._wanted:
            cause = f"the original stopped after {self._done} of {self._wanted} updates"
            self._difference = {"step": self._first + self._done, "quantity": "end", "cause": cause}
        unseen = ["what happens in later updates"]
        if "batch" not in self._errors:
            unseen.append("the order of the data, since the original was given JAX's batches")
        return Report(
            steps=self._done,
            errors=self._errors,
            compared=tuple(self._errors),
            not_compared=tuple(unseen),
            **self._difference,
        )

    def begin(self, optimizers: list[Any]) -> None:
        self._optimizers = [unwrapped(optimizer) for optimizer in optimizers]
        self._options: dict[str, Mapping[str, Any]] = {}
        for optimizer in self._optimizers:
            self._stack.callback(optimizer.register_step_pre_hook(self._before_step).remove)
            self._stack.callback(optimizer.register_step_post_hook(self._after_step).remove)
        self._sums = self._checksums()
        weights = self._arrays(self._params)
        self._compare_arrays("initial weights", weights, self._state.params, lambda *_: 0.0)

    def next_batch(self, own: Any = None) -> PyTree:
        self._check_untouched()
        unpadded, self._batch = next(self._batches)
        if own is not None and self._compares_data:
            theirs, ours = tensors_in(own), tensors_in(unpadded)
            for path in theirs | ours:
                is_same = path in theirs and path in ours
                is_same = is_same and np.array_equal(theirs[path].cpu(), ours[path], equal_nan=True)
                self._judge("batch", path.lstrip("."), 0.0 if is_same else math.inf, None, None)
        device = next(iter(self._params.values())).device
        return map_batch(lambda path, tensor: tensor.to(device, copy=True), self._batch)

    def loss(self, batch: PyTree, original: Callable[[PyTree], Any]) -> Any:
        ours = self._feed.placed(self._batch)
        listed = draws.made_by(self._step, self._state, ours) if self._is_random else []
        self._is_random, self._replay = bool(listed), draws.Replay(listed)
        self._state, self._metrics, self._grads = self._step(self._state, ours)

        self._drawing.enter_context(self._replay)
        count = self._program.processes
        by_rank = [functools.partial(_rows_of_rank, rank, count) for rank in range(count)]
        with rounding.WideSoftmax():
            loss = torch.stack([original(map_batch(rows, batch)) for rows in by_rank]).mean()
        loss = loss * self._program.loss_factor
        if problems := self._replay.problems():
            self._part("random draws", None, None, None, problems[0])
        expected, found = float(loss.detach()), float(self._metrics["loss"])
        if math.isfinite(expected) or math.isfinite(found):
            allowed = _TOLERANCES[self._dtype][0] * max(abs(expected), 0.1)
            self._judge("loss", None, abs(expected - found) / allowed, expected, found)
        return loss

    def after_backward(self) -> None:
        self._drawing.close()
        if not self._state.pending_calls:
            grads = {name: one.grad for name, one in self._params.items() if one.grad is not None}
            self._theirs = self._arrays({name: one.to_dense() for name, one in grads.items()})

    def after_update(self, average: Any = None) -> None:
        if self._state.pending_calls:
            self._part("end of the window", None, None, None, "the original updates earlier")
        self._check_untouched()
        self._compare_gradients()
        self._compare_options()
        before, buffers, window = self._before, self._state.buffers, self._state.window
        self._state = self._grads = None  # type: ignore[assignment]
        grads = {name: self._theirs.pop(name, None) for name in before.params}
        after = self._update(before._replace(window=None), grads, buffers=buffers)[0]
        self._compare_changes("weights", self._params, before.params, after.params, _OF_AN_UPDATE)
        theirs = dict(self._program.module.named_buffers())
        share = _TOLERANCES[self._dtype][1]
        self._compare_changes("buffers", theirs, before.buffers, after.buffers, share)
        if average is not None:
            theirs = dict(average.named_parameters())
            self._compare_changes("ema", theirs, before.ema, after.ema, _OF_AN_UPDATE)
        self._before = self._state = after._replace(window=window)
        self._done += 1
        if self._done == self._wanted:
            raise Stop

    def _before_step(self, optimizer: Any, *arguments: Any) -> None:
        names = {id(param): name for name, param in self._params.items()}
        for group in optimizer.param_groups:
            options = {key: plain(value) for key, value in group.items() if key != "params"}
            self._options |= {names[id(param)]: options for param in group["params"]}
        self._check_untouched()

    def _after_step(self, *arguments: Any) -> None:
        self._sums = self._checksums()

    def _checksums(self) -> dict[str, float]:
        return {
            name: float(param.detach().sum(dtype=torch.float64))
            for name, param in self._params.items()
        }

    def _check_untouched(self) -> None:
        for name, total in self._checksums().items():
            if total != self._sums[name] and math.isfinite(total):
                cause = "the original changes it outside its optimizer, as a callback or a hook may"
                self._part("weights", name, total, self._sums[name], f"{cause}. These are its sums")

    def _compare_gradients(self) -> None:
        ours = {name: np.asarray(grad, np.float32) for name, grad in self._grads.items()}
        theirs = {name: self._theirs.get(name, np.zeros_like(grad)) for name, grad in ours.items()}
        for name in self._theirs.keys() - ours.keys():
            if name in self._options:
                self._part("gradients", name, None, None, "it trains there, and is frozen here")
        norms = [math.hypot(*map(_norm, side.values())) for side in (theirs, ours)]
        if not any(map(math.isfinite, norms)):
            return  # both skip this update
        share = _TOLERANCES[self._dtype][1]
        floor = norms[0] * (_SMALL_GRADIENT if self._dtype == "float32" else 30 * _SMALL_GRADIENT)
        self._compare_arrays(
            "gradients", theirs, ours, lambda name, grad: share * max(_norm(grad), floor)
        )

    def _compare_options(self) -> None:
        stage, state = as_stage(self._trainer.optimizer), self._before
        for part in parts(stage, state.opt_state, trained_leaves(stage, state.params)):
            for name, options in part.options_by_leaf().items():
                theirs = self._options.get(name, {})  # it has none if a scaler skipped the step
                for key in options.keys() & theirs.keys():
                    if not isinstance(theirs[key], float | tuple) or None in np.ravel(theirs[key]):
                        continue
                    expected, found = np.ravel(theirs[key]), np.ravel(options[key])
                    size = max(np.abs(expected).max(), theirs.get(f"initial_{key}", 0), 1e-30)
                    worst = np.argmax(np.abs(expected - found))
                    error = abs(expected[worst] - found[worst]) / (1e-5 * size)
                    cause = f"{key} is {theirs[key]} there and {options[key]} here"
                    quantity = "rate" if key == "lr" else "hyperparameters"
                    self._judge(quantity, name, error, expected[worst], found[worst], cause)
        self._options = {}

    def _compare_changes(
        self, quantity: str, theirs: Mapping[str, Any], before: PyTree, after: PyTree, share: float
    ) -> None:
        def allowed(name: str, values: Any) -> float:
            return share * _norm(values - np.asarray(before[name])) + _ROUNDING * _norm(values)

        for name in (name for name in after if name in theirs):
            self._compare_arrays(quantity, self._arrays({name: theirs[name]}), after, allowed)

    def _compare_arrays(
        self,
        quantity: str,
        theirs: Mapping[str, Any],
        ours: PyTree,
        allowed: Callable[[str, Any], float],
    ) -> None:
        for name, expected in theirs.items():
            found = np.asarray(ours[name], np.float32)
            if np.array_equal(expected, found, equal_nan=True):
                self._judge(quantity, name, 0.0, None, None)
                continue
            difference = np.abs(expected - found)
            error = _norm(difference) / max(allowed(name, expected), 1e-30)
            worst = np.unravel_index(np.argmax(difference), difference.shape)
            self._judge(quantity, name, error, expected[worst], found[worst])

    def _judge(
        self,
        quantity: str,
        name: str | None,
        error: float,
        expected: Any,
        found: Any,
        cause: str | None = None,
    ) -> None:
        """`error` is a multiple of the tolerance."""
        by_step, step = self._errors.setdefault(quantity, {}), self._first + self._done
        by_step[step] = max(error, by_step.get(step, 0.0))
        if not error <= 1:
            self._part(quantity, name, expected, found, cause)

    def _part(
        self, quantity: str, name: str | None, expected: Any, found: Any, cause: str | None
    ) -> NoReturn:
        self._difference = {
            "step": self._first + self._done,
            "quantity": quantity,
            "name": name,
            "expected": None if expected is None else float(expected),
            "found": None if found is None else float(found),
            "cause": cause,
        }
        raise Stop

    @staticmethod
    def _arrays(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: np.array(to_numpy(one), jnp.float32) for name, one in tensors.items()}


def _rows_of_rank(rank: int, count: int, path: str, tensor: Any) -> Any:
    return tensor.chunk(count)[rank] if tensor.ndim else tensor


def _norm(values: Any) -> float:
    return float(np.linalg.norm(np.ravel(values)))
