"""Finding the JAX values near an array from a few of their elements, whatever the axes' order.

A sketch has one row for each order of an array's axes: the elements that would stand at some fixed
positions after that transposition. Its size does not depend on the array's.
"""

import functools
import itertools
import math
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from functrain._core.types import HostArray, Shape
from functrain.parity._models.jax_program import Node
from functrain.parity._models.reference import Arrangement, Reference, inverse, squeezed

_SAMPLES = 64
_MOST_AXES = 6
_LAYOUTS_OF_A_NODE = 4


class Lookalike(NamedTuple):
    node: Node
    layout: Arrangement
    estimate: float


@functools.lru_cache(maxsize=256)
def _orders_and_positions(shape: Shape) -> tuple[list[tuple[int, ...]], HostArray]:
    """The orders of the axes, with the identity first, and the flat positions to read for each."""
    size = math.prod(shape)
    sampled = np.random.default_rng(0).choice(size, min(size, _SAMPLES), replace=False)
    orders = [tuple(range(len(shape)))]
    if len(shape) <= _MOST_AXES:
        orders = list(itertools.permutations(orders[0]))
    rows = []
    for order in orders:
        index = np.unravel_index(sampled, [shape[axis] for axis in order])
        rows.append(np.ravel_multi_index([index[axis] for axis in inverse(order)], shape))
    return orders, np.stack(rows)


def _sketch(array: HostArray) -> HostArray:
    _, positions = _orders_and_positions(squeezed(array.shape))
    return np.asarray(array.flat[positions], np.float64)


class _Shelf:
    """The sketches of the nodes of one shape."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._sketches: list[HostArray] = []
        self._stacked: HostArray | None = None

    def add(self, node: Node, sketch: HostArray) -> None:
        self.nodes.append(node)
        self._sketches.append(sketch)
        self._stacked = None

    def stacked(self) -> HostArray:
        if self._stacked is None:
            self._stacked = np.stack(self._sketches)
        return self._stacked


class Sketches:
    """The sketches of many nodes, by size and shape."""

    def __init__(self) -> None:
        self._shelves: dict[int, dict[Shape, _Shelf]] = defaultdict(lambda: defaultdict(_Shelf))

    def add(self, node: Node, array: HostArray) -> None:
        self._shelves[array.size][squeezed(array.shape)].add(node, _sketch(array))

    def nearest(
        self, reference: Reference, most: int = 12, within: float = 0.0, any_factor: bool = False
    ) -> list[Lookalike]:
        """The nodes that seem nearest to `reference`, in the order in which JAX computes them.

        Args:
            reference: The array to look for.
            most: How many nodes to give, of those that are about as near as the nearest.
            within: Also give the nodes whose error seems to be below this.
            any_factor: Scale each node to fit, so that a multiple of `reference` is near.
        """
        shelves = self._shelves[reference.array.size]
        estimates = {}
        for shape, shelf in shelves.items():
            estimates[shape] = _estimates(reference, shelf.stacked(), any_factor)
        best = min((table.min() for table in estimates.values()), default=math.inf)
        if best == math.inf:
            return []
        limit = max(1.5 * best, within)

        rows = []
        for shape, table in estimates.items():
            for row in np.flatnonzero(table.min(axis=1) <= limit)[:most]:
                rows.append((shelves[shape].nodes[row], table[row]))
        rows.sort(key=lambda pair: (pair[1].min(), pair[0].index))

        candidates = []
        for node, row in sorted(rows[:most], key=lambda pair: pair[0].index):
            for column in np.argsort(row, kind="stable")[:_LAYOUTS_OF_A_NODE]:
                if row[column] <= 1.5 * row.min():
                    layout = _layout(reference.shape, node.shape, column)
                    candidates.append(Lookalike(node, layout, float(row[column])))
        return candidates

    def equal(self, reference: Reference, tolerance: float) -> list[Lookalike]:
        """Every node whose error seems to be within `tolerance`."""
        candidates = self.nearest(reference, sys.maxsize, tolerance)
        return [own for own in candidates if own.estimate <= tolerance]


def _estimates(reference: Reference, sketches: HostArray, any_factor: bool) -> HostArray:
    """The error of each node: first for each order of its axes, then for each of torch's."""
    theirs = _sketch(reference.array)
    counted = np.ones(theirs.shape, bool)
    if reference.left_out is not None:
        counted = _sketch(reference.left_out) == 0
    with np.errstate(all="ignore"):
        ours_moved = _distances(theirs[:1], sketches, counted[:1], any_factor)
        theirs_moved = _distances(theirs[1:], sketches[:, :1], counted[1:], any_factor)
        table = np.concatenate([ours_moved, theirs_moved], axis=1) / (reference.typical or 1.0)
    return np.where(np.isnan(table), np.inf, table)


def _distances(
    theirs: HostArray, ours: HostArray, counted: HostArray, any_factor: bool
) -> HostArray:
    if not counted.all():
        theirs, ours = np.where(counted, theirs, 0), np.where(counted, ours, 0)
    if any_factor:
        factor = (theirs * ours).sum(-1, keepdims=True) / (ours * ours).sum(-1, keepdims=True)
        ours = ours * factor
    difference = ours - theirs
    squares = np.einsum("...i,...i", difference, difference)
    return np.asarray(np.sqrt(squares / counted.sum(-1)))


def _layout(torch_shape: Shape, jax_shape: Shape, column: int) -> Arrangement:
    theirs, ours = squeezed(torch_shape), squeezed(jax_shape)
    our_orders, _ = _orders_and_positions(ours)
    if column < len(our_orders):
        return Arrangement(ours, our_orders[column])
    their_orders, _ = _orders_and_positions(theirs)
    order = their_orders[column - len(our_orders) + 1]
    return Arrangement(tuple(theirs[axis] for axis in order), inverse(order))
