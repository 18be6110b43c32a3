"""Forms that XLA's CPU backend runs faster. Other platforms get the plain form.

docs/performance.md has the measurements.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from functrain._core.sharding import in_place_of
from functrain._core.tracing import once_per_shape
from functrain._core.types import Arrays, Flag, PyTree

_Result = TypeVar("_Result")
_ROWS = 16  # summed in the first pass, whose result takes 4 / _ROWS bytes an element
_SMALL = 2**12  # terms that stay in the cache anyway


def sums(term: Callable[[jax.Array], jax.Array], arrays: Arrays) -> Arrays:
    """`term(array).sum()` for each array, without storing the terms.

    The CPU backend hands a plain sum to a library, or splits it into windows, and either way may
    first write all terms to memory. It does neither for a short axis and an addition that it does
    not recognise.
    """

    def plain(array: jax.Array) -> jax.Array:
        return jnp.sum(term(array))

    def in_two_passes(array: jax.Array, axis: int) -> jax.Array:
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        terms = term(array.reshape(*before, -1, _ROWS, *after))
        zero = np.zeros((), terms.dtype)
        return jnp.sum(jax.lax.reduce(terms, zero, lambda a, b: a - -b, (axis + 1,)))

    def on_cpu(array: jax.Array) -> jax.Array:
        # `in_shardings` may yet split the array, so each device must be left with whole groups.
        devices, rows = jax.device_count(), len(array)
        for axis, size in enumerate(array.shape):
            if size % (_ROWS * devices) == 0:
                return in_two_passes(array, axis)
        if rows < _ROWS or (devices > 1 and rows % 2 == 0):
            return plain(array)
        grouped_rows = rows - rows % _ROWS
        return in_two_passes(array[:grouped_rows], 0) + plain(array[grouped_rows:])

    @once_per_shape
    def sum_of_terms(array: jax.Array) -> jax.Array:
        if not isinstance(array, jax.core.Tracer) or array.size <= _SMALL:
            return plain(array)
        if not jax.typeof(array).sharding.mesh.empty:  # a reshape could gather its pieces
            return plain(array)
        total: jax.Array = jax.lax.platform_dependent(array, cpu=on_cpu, default=plain)
        return total

    return {name: sum_of_terms(array) for name, array in arrays.items()}


def unless_skipped(skipped: jax.Array, update: Callable[[Flag], _Result], old: _Result) -> _Result:
    """`update(skipped)`, which replaces `old`; on the CPU as a conditional.

    There, selecting between a moment's old and new value makes XLA copy the moment first. An
    accelerator fuses the selection for free, and would have to ask the host about a conditional.
    """
    if not isinstance(skipped, jax.core.Tracer):
        return update(bool(skipped))

    def on_cpu() -> Any:
        # XLA updates in place only if the branch that writes comes last, which is the true one.
        return jax.lax.cond(~skipped, lambda: update(False), lambda: update(True))

    new = jax.lax.platform_dependent(cpu=on_cpu, default=lambda: update(skipped))
    placed: _Result = jax.tree.map(in_place_of, new, old)
    return placed


def dot_in_float32(
    x: jax.Array, y: jax.Array, axes: jax.lax.DotDimensionNumbers, sharding: Any
) -> jax.Array:
    """The product of two bfloat16 matrices, summed in float32. A CPU is faster on widened ones."""

    def dot(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.lax.dot_general(
            x, y, axes, preferred_element_type=jnp.float32, out_sharding=sharding
        )

    def on_cpu(x: jax.Array, y: jax.Array) -> jax.Array:
        return dot(x.astype(jnp.float32), y.astype(jnp.float32))

    if not isinstance(x, jax.core.Tracer):
        return dot(x, y)
    product: jax.Array = jax.lax.platform_dependent(x, y, cpu=on_cpu, default=dot)
    return product


def computed_once(value: jax.Array) -> jax.Array:
    """`value`, in a form that XLA will not compute again for each result that needs it.

    It repeats cheap arithmetic, and must then copy the old state that the arithmetic reads. It does
    not repeat a division, unless the divisor is a single number, which it turns into a factor.
    """
    return value / jnp.where(value == 0, 2, 1).astype(value.dtype)


class PerLeaf:
    """A tree of vectors. `counter` is any count, which is never negative.

    XLA's CPU backend builds a constant index into a leaf's kernel, and must then compile one
    kernel for each leaf. An index that it has to look up lets all leaves of one shape share one.
    """

    def __init__(self, vectors: PyTree, counter: jax.Array) -> None:
        self._vectors, self._counter = vectors, counter

    @staticmethod
    def position(index: int) -> NDArray[np.int32]:
        """`index`, in the form that `at` takes."""
        return np.array([index, -1], np.int32)

    def at(self, position: jax.Array | NDArray[np.int32]) -> PyTree:
        """The tree with one element in place of each vector."""

        def elements(index: ArrayLike) -> PyTree:
            return jax.tree.map(lambda vector: _element(vector, index), self._vectors)

        def on_cpu() -> PyTree:
            return elements(_element(position, (self._counter < 0).astype(jnp.int32)))

        if not isinstance(position, jax.core.Tracer):
            return elements(position[0])
        return jax.lax.platform_dependent(cpu=on_cpu, default=lambda: elements(position[0]))


def _element(vector: jax.Array | NDArray[np.int32], index: ArrayLike) -> jax.Array:
    element: jax.Array = jax.lax.dynamic_index_in_dim(
        vector, index, keepdims=False, allow_negative_indices=False
    )
    return element
