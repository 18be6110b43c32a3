"""Vectors with one element for each leaf, read in the form that XLA compiles fastest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from functrain._core.types import PyTree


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
