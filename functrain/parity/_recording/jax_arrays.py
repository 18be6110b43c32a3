"""Reading a JAX run's arrays: whole or as samples, and summed over a window's calls."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import dtype_of, widen
from functrain._core.layers import modules
from functrain._core.leaves import Leaves, flatten, unbox
from functrain._core.types import Arrays, PyTree, Selector, Shape
from functrain._mapping.entries import NameMapping
from functrain._mapping.equinox_statistics import find_statistics, is_model_with_state
from functrain._mapping.translation import Translation
from functrain.optim.stages.stage import Part, Stage
from functrain.optim.stages.states import AccumulateState
from functrain.parity._optimizer_state import looks_at_whole_leaves
from functrain.parity._sampling import (
    a_few_to_keep_whole,
    elements_of_leaves,
    elements_to_keep,
    is_worth_keeping,
)
from functrain.parity._trace import Array, State, placeholders


def choose_elements(
    leaves: Leaves,
    chosen: Leaves,
    optimizer_parts: Iterable[Part],
    count: int,
    mapping: NameMapping | None,
    whole: Selector | None,
) -> dict[str, Array]:
    """For each of the `chosen` leaves that is sampled, the elements that torch's recorder keeps."""
    # By names and shapes alone, which are all that `compare` will have.
    translation = Translation(placeholders({n: np.shape(x) for n, x in leaves.items()}), mapping)

    def tensor_shapes(names: Iterable[str]) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name in names:
            shapes |= {one: translation.tensor_shape(one) for one in translation.tensors_of(name)}
        return shapes

    kept_whole: list[str] = []
    if whole is not None:
        kept_whole += tensor_shapes(chosen.select(whole, "whole"))
    else:
        by_rule: dict[str, dict[str, Shape]] = {}
        for part in optimizer_parts:
            if part.rule is not None and looks_at_whole_leaves(part):
                shapes = by_rule.setdefault(part.rule.name, {})
                shapes |= tensor_shapes(chosen.only(part.params))
        for shapes in by_rule.values():
            kept_whole += a_few_to_keep_whole(shapes, count)
    sampled = elements_to_keep(tensor_shapes(leaves), count, kept_whole)
    elements: dict[str, Array] = {}
    for link in translation.links_of(leaves):
        elements |= elements_of_leaves(link, [sampled.get(name) for name in link.first_names])
    return elements


class ArrayReader:
    def __init__(self, shapes: Mapping[str, Shape], elements: Mapping[str, Array]) -> None:
        self._shapes = shapes
        # By axis, since a flat index may not fit in 32 bits.
        self._places = {name: np.unravel_index(x, shapes[name]) for name, x in elements.items()}

    def size(self, name: str) -> int:
        return self._places[name][0].size if name in self._places else math.prod(self._shapes[name])

    def copy(self, name: str, array: jax.Array) -> Array:
        if name in self._places:
            return np.array(_gather(array, self._places[name]))
        return np.array(array, dtype_of(array))

    def copies(self, arrays: Arrays) -> dict[str, Array]:
        return {name: self.copy(name, array) for name, array in arrays.items()}

    def states(self, states: Mapping[str, Mapping[str, Any]]) -> dict[str, State]:
        copied: dict[str, State] = {name: {} for name in states}
        for name, state in states.items():
            for field, slot in state.items():
                if np.shape(slot) == self._shapes[name] and field != "step":
                    copied[name][field] = self.copy(name, slot)
                elif name not in self._places or is_worth_keeping(
                    np.shape(slot), self._shapes[name]
                ):
                    copied[name][field] = np.array(slot)
        return copied


def norms(arrays: Arrays) -> dict[str, float]:
    on_device = {name: _norm(array) for name, array in arrays.items()}
    return {name: float(value) for name, value in on_device.items()}


def buffer_arrays(params: PyTree, buffers: PyTree) -> Arrays:
    """The floating buffers. equinox's statistics get their layers' names and torch's form."""
    if not is_model_with_state((params, buffers)):
        return dict(flatten(buffers).floating())
    pair = params, buffers
    leaves = flatten(pair)
    arrays = {}
    for name, (on_layer, layout) in find_statistics(pair, leaves, modules(pair)).renamed.items():
        arrays[on_layer.removeprefix("0.")] = layout.to_torch(leaves[name])
    return arrays


@jax.jit
def _gather(array: jax.Array, places: tuple[jax.Array, ...]) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    replicated = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return array.at[places].get(out_sharding=replicated)


@jax.jit
def _norm(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.square(widen(array))))


class SumWindow(NamedTuple):
    """One `optim.accumulate`, as it stands before a call."""

    leaves: Leaves
    calls: int
    closes: bool
    takes_mean: bool
    grad_sum: Leaves


def windows_of(
    stage: Stage, state: Any, params: Leaves, outer: bool = False
) -> Iterator[SumWindow]:
    if isinstance(state, AccumulateState) and max(stage.window, stage.first_window) > 1:
        if outer:
            raise ValueError("a trace cannot follow one optim.accumulate inside another")
        outer, calls = True, int(unbox(state.calls))
        length = stage.window if unbox(state.windows) else stage.first_window
        takes_mean = getattr(stage, "reduce", None) == "mean"
        yield SumWindow(params, calls, calls + 1 >= length, takes_mean, flatten(state.grad_sum))
    for child in stage.children(state, params):
        yield from windows_of(child.stage, child.state, child.params, outer)


class GradientSums:
    """The optimizer has its own sums, but a clip around it would have changed those."""

    def __init__(self) -> None:
        self._sums: dict[str, jax.Array | None] = {}

    def forget(self) -> None:
        self._sums = {}

    def add(self, window: SumWindow, names: Leaves, grads: Arrays) -> Arrays:
        """The gradients that the window hands on, if this call closes it."""
        closed = {}
        for name in window.leaves.only(names):
            total = None
            if window.calls:  # the recording may have begun inside the window
                total = self._sums.pop(name, window.grad_sum[name])
            if name in grads:
                total = widen(grads[name]) if total is None else total + widen(grads[name])
            if not window.closes:
                # A copy, since the loop may donate the gradients.
                self._sums[name] = None if total is None else total.copy()
            elif total is not None:
                closed[name] = total / (window.calls + 1) if window.takes_mean else total
        return closed
