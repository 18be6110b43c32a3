"""`accumulate=k`: gathering the gradients of k calls, and one update from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functrain._core.leaves import Leaves, is_array
from functrain._core.sharding import in_place_of
from functrain._core.tracing import apply_if
from functrain._core.types import Arrays, PyTree, Scalar
from functrain.optim.stages.optimizer import open_call, trained_leaves
from functrain.optim.stages.window import (
    Window,
    as_one_call,
    emptied,
    reduced_gradients,
    refuse_hidden_rows,
    with_call,
)
from functrain.train._settings import Reduction
from functrain.train._state import TrainerState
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
        remedy = "Give the trainer that rule itself, or use optim.groups."
        refuse_hidden_rows(stage, state.opt_state, trained, call, remedy)
        weight = contribution.weight if self.reduce == "mean" else 1.0
        window = with_call(_window_of(state), grads, trained, call, weight, contribution.divisor)

        reduced = reduced_gradients(window, trained, self.reduce, self.length)
        check = check_gradients(state, reduced, as_one_call(window, trained, extra))
        due = window.calls >= self._length_at(state.step)
        metrics = self.updater.metrics(state, check)
        metrics |= {"updated": due, "skipped": due & ~check.finite}

        state = with_buffers(state._replace(window=window), buffers, check)
        return self._close_if(due, state, check, extra), metrics, reduced

    def flush(self, state: TrainerState, trained: Leaves, extra: Mapping[str, Any]) -> TrainerState:
        window = _window_of(state)
        reduced = reduced_gradients(window, trained, self.reduce, self.length)
        check = check_gradients(state, reduced, as_one_call(window, trained, extra))
        return self._close_if(window.calls > 0, state, check, extra)

    def _length_at(self, step: jax.Array) -> jax.Array | int:
        """The number of calls in the update numbered `step`."""
        if self.batches_per_epoch is None:
            return self.length
        full_windows, rest = divmod(self.batches_per_epoch, self.length)
        if not rest:
            return self.length
        return jnp.where(step % (full_windows + 1) == full_windows, rest, self.length)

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
        grads = reduced_gradients(window, trained, self.reduce, self.length)
        call = as_one_call(window, trained, extra)
        state = self.updater.step_weights(state, trained, grads, call, check)
        state = self.updater.finish(state, grads, call, check)
        return state._replace(window=emptied(window))


def _window_of(state: TrainerState) -> Window:
    if state.window is None:
        raise ValueError(
            "the state has no window, since it comes from a trainer without accumulate. Give it "
            "an empty one: state._replace(window=trainer.init(...).window)"
        )
    return state.window
