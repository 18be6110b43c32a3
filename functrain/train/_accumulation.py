"""`accumulate=k`: gathering the gradients of k calls, and one update from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import both, replace_if, stack_flags, widest_float
from functrain._core.leaves import Leaves, flatten, is_array
from functrain._core.placement import counter, filled_like
from functrain._core.sharding import in_place_of
from functrain._core.tracing import apply_if
from functrain._core.types import Arrays, PyTree, Scalar
from functrain.optim.stages.optimizer import open_call, trained_leaves
from functrain.optim.stages.plain_optax import PlainOptax
from functrain.optim.stages.rows import touched_rows
from functrain.optim.stages.stage import Call, parts, vector_order
from functrain.train._settings import Reduction
from functrain.train._state import TrainerState, Window, with_window
from functrain.train._update import GradientCheck, Metrics, Updater, check_gradients, with_buffers


class Contribution(NamedTuple):
    """What one call adds to the window."""

    grads: Arrays
    weight: Scalar = 1.0
    divisor: int = 1
    """What the loss was divided by before the backward pass."""


@dataclass(frozen=True)
class Accumulator:
    """Stands before an `Updater`, and calls on it once in `length` calls."""

    updater: Updater
    length: int
    reduce: Reduction
    batches_per_epoch: int | None

    def empty_window(self, trained: Leaves, opt_state: Any) -> Window:
        rows = {}
        for part in parts(self.updater.stage, opt_state, trained):
            if part.stage.takes_rows:
                for name, param in part.params.items():
                    rows[name] = jnp.zeros(np.shape(param)[:1], bool)
        return Window(
            calls=counter(),
            weight=jnp.zeros((), widest_float()),
            grad_sum=trained.build({name: filled_like(leaf) for name, leaf in trained.items()}),
            has_grad=jnp.zeros(len(trained), bool),
            rows=rows or None,
        )

    def apply(
        self,
        state: TrainerState,
        trained: Leaves,
        contribution: Contribution,
        buffers: PyTree,
        active: PyTree,
        extra: Mapping[str, Any],
    ) -> tuple[TrainerState, Metrics, Arrays]:
        """The next state, the metrics, and the window's gradient so far, still scaled."""
        stage = self.updater.stage
        grads, call = open_call(stage, contribution.grads, state.opt_state, trained, active, extra)
        self._refuse_hidden_rows(state, trained, call)
        if self.reduce != "mean":
            contribution = contribution._replace(weight=1.0)
        window = _with_call(_window_of(state), trained, contribution._replace(grads=grads), call)

        reduced = self._reduced(window, trained)
        check = check_gradients(state, reduced, _as_one_call(window, trained, extra))
        due = window.calls >= self._length_at(state.step)
        metrics = self.updater.metrics(state, check)
        metrics |= {"updated": due, "skipped": due & ~check.finite}

        state = with_buffers(with_window(state, window), buffers, check)
        return self._close_if(due, state, check, extra), metrics, reduced

    def flush(self, state: TrainerState, trained: Leaves, extra: Mapping[str, Any]) -> TrainerState:
        window = _window_of(state)
        reduced = self._reduced(window, trained)
        check = check_gradients(state, reduced, _as_one_call(window, trained, extra))
        return self._close_if(window.calls > 0, state, check, extra)

    def _length_at(self, step: jax.Array) -> jax.Array | int:
        """The number of calls in the update numbered `step`."""
        if self.batches_per_epoch is None:
            return self.length
        full_windows, rest = divmod(self.batches_per_epoch, self.length)
        if not rest:
            return self.length
        return jnp.where(step % (full_windows + 1) == full_windows, rest, self.length)

    def _reduced(self, window: Window, trained: Leaves) -> Arrays:
        sums = trained.match(window.grad_sum, "the state's window")
        if self.reduce == "sum":
            return sums
        if self.reduce == "mean":
            divisor = jnp.where(window.weight == 0, 1, window.weight)
        else:
            divisor = jnp.asarray(self.length)
        return {name: total / divisor.astype(total.dtype) for name, total in sums.items()}

    def _close_if(
        self, due: jax.Array, state: TrainerState, check: GradientCheck, extra: Mapping[str, Any]
    ) -> TrainerState:
        # A model may have leaves that are no arrays, which cannot pass through a conditional.
        # A user's scale may start with Python numbers, which must.
        state = state._replace(loss_scale=jax.tree.map(jnp.asarray, state.loss_scale))
        leaves, structure = jax.tree.flatten(state)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}

        def with_arrays(arrays: dict[int, Any]) -> TrainerState:
            merged = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
            rebuilt: TrainerState = jax.tree.unflatten(structure, merged)
            return rebuilt

        def close(arrays: dict[int, Any]) -> dict[int, Any]:
            closed = jax.tree.leaves(self._close(with_arrays(arrays), check, extra))
            return {index: closed[index] for index in arrays}

        after = apply_if(due, close, arrays)
        return with_arrays(jax.tree.map(in_place_of, after, arrays))

    def _close(
        self, state: TrainerState, check: GradientCheck, extra: Mapping[str, Any]
    ) -> TrainerState:
        window, trained = _window_of(state), trained_leaves(self.updater.stage, state.params)
        # The sum is divided again here, so that the result for the norm is never stored.
        grads, call = self._reduced(window, trained), _as_one_call(window, trained, extra)
        state = self.updater.step_weights(state, trained, grads, call, check)
        state = self.updater.finish(state, grads, call, check)
        # Fresh zeros: multiplying by 0 would keep a NaN for good.
        return with_window(state, jax.tree.map(jnp.zeros_like, window))

    def _refuse_hidden_rows(self, state: TrainerState, trained: Leaves, call: Call) -> None:
        if not call.rows:
            return
        for part in parts(self.updater.stage, state.opt_state, trained):
            if isinstance(part.stage, PlainOptax) and part.params.only(call.rows):
                raise ValueError(
                    "accumulate cannot gather rows for a rule that is inside an optax "
                    "transformation. Give the trainer that rule itself, or use optim.groups."
                )


def _window_of(state: TrainerState) -> Window:
    if state.window is None:
        raise ValueError(
            "the state has no window, since it comes from a trainer without accumulate. Give it "
            "an empty one: trainer.init(...)._replace(**state._asdict())"
        )
    return state.window


def _with_call(window: Window, trained: Leaves, contribution: Contribution, call: Call) -> Window:
    grads = contribution.grads
    sums = trained.match(window.grad_sum, "the state's window")
    for name, grad in grads.items():
        total = sums[name]
        factor = jnp.asarray(contribution.weight * contribution.divisor, total.dtype)
        added = total + jnp.asarray(grad, total.dtype) * factor
        sums[name] = replace_if(call.active[name], added, total)

    rows = dict(window.rows or {})
    for name in rows.keys() & grads.keys():
        touched = touched_rows(call.rows, name, grads[name])
        rows[name] = rows[name] | both(call.active[name], touched)

    has_grad = [name in grads and call.active[name] for name in vector_order(trained)]
    return Window(
        calls=window.calls + 1,
        weight=window.weight + jnp.asarray(contribution.weight, window.weight.dtype),
        grad_sum=flatten(window.grad_sum).merge(sums),
        has_grad=window.has_grad | stack_flags(has_grad),
        rows=rows or None,
    )


def _as_one_call(window: Window, trained: Leaves, extra: Mapping[str, Any]) -> Call:
    active = {name: window.has_grad[index] for index, name in enumerate(vector_order(trained))}
    return Call(active, extra=extra, rows=window.rows or {})
