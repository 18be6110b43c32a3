"""For each of torch's values, the nearest of JAX's."""

import functools
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from functrain._core.types import HostArray, Shape
from functrain.parity._models.jax_program import Node
from functrain.parity._models.jax_recording import Traced, record_program
from functrain.parity._models.reference import (
    FLOAT64,
    Arrangement,
    Reference,
    coarsest_rounding,
    inverse,
    spread,
    squeezed,
)
from functrain.parity._models.torch_recording import Recording, TorchValue
from functrain.parity._models.torch_reruns import effect_of_nudges, shapes_if_shorter

_SAMPLES = 64
_MOST_AXES = 6
_LAYOUTS_OF_A_NODE = 4
_Key = TypeVar("_Key", bound=Hashable)
# Beyond this error, a value is no more like another than a stranger is.
UNRELATED = 0.7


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


class Sketches:
    """Finds the nodes near an array from a few of their elements, whatever the axes' order.

    A sketch has one row for each order of an array's axes: the elements that would stand at some
    fixed positions after that transposition. Its size does not depend on the array's.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, dict[Shape, dict[Node, HostArray]]] = defaultdict(dict)
        self._stacked: dict[Shape, HostArray] = {}

    def add(self, node: Node, array: HostArray) -> None:
        shape = squeezed(array.shape)
        self._by_size[array.size].setdefault(shape, {})[node] = _sketch(array)
        self._stacked.pop(shape, None)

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
        by_shape, estimates = self._by_size[reference.array.size], {}
        for shape, sketches in by_shape.items():
            if shape not in self._stacked:
                self._stacked[shape] = np.stack(list(sketches.values()))
            estimates[shape] = _estimates(reference, self._stacked[shape], any_factor)
        best = min((table.min() for table in estimates.values()), default=math.inf)
        if best == math.inf:
            return []
        limit = max(1.5 * best, within)

        rows = []
        for shape, table in estimates.items():
            near, nodes = np.flatnonzero(table.min(axis=1) <= limit)[:most], list(by_shape[shape])
            rows += [(nodes[row], table[row]) for row in near]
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


@dataclass(frozen=True)
class Counterpart:
    """A JAX value, and its error against `reference`: one of torch's values, or a part of one."""

    reference: Reference
    node: Node
    layout: Arrangement
    error: float

    def aligned(self, array: HostArray) -> HostArray:
        return self.layout.to_torch(array, self.reference.shape)


class SoughtArray(NamedTuple):
    reference: Reference
    tolerance: float


class MatchedPasses:
    """Both forward passes, matched by value.

    Attributes:
        nearest: The nearest JAX value of the same size, for each torch value that has one.
        own_rounding: That of the models' own dtypes. `rounding` is that of this comparison.
    """

    def __init__(
        self, torch: Recording, traced: Traced, padded: HostArray | None, tolerance: float | None
    ) -> None:
        self.torch, self.traced = torch, traced
        self.references: dict[TorchValue, Reference] = {}
        self._parts: dict[TorchValue, list[list[Reference]]] = {}
        shorter = {} if padded is None else shapes_if_shorter(torch, padded)
        for value in torch.values:
            places = spread(padded, value.array.shape, shorter.get(value.place))
            self.references[value] = Reference(value.array, places if value.maker else None)
            self._parts[value] = _parts(value, None if places is None else padded)

        self.sketches = Sketches()
        self.program = record_program(traced, torch.setup.float64, self.sketches.add)

        dtypes = torch.dtypes | {node.dtype for node in self.program.nodes if node.is_float}
        self.own_rounding = coarsest_rounding(dtypes)
        self.rounding = FLOAT64 if torch.setup.float64 else self.own_rounding
        self.given_tolerance = tolerance
        self.tolerances = self._tolerances()

        self.nearest: dict[TorchValue, Counterpart] = {}
        self._match(torch.values)
        self._match_stacked_iterations()
        self._match_parts()

    def agrees(self, value: TorchValue) -> bool:
        return value in self.nearest and self.nearest[value].error <= self.tolerances[value]

    def is_near(self, value: TorchValue) -> bool:
        return value in self.nearest and self.nearest[value].error < UNRELATED

    def disagreeing(self) -> list[TorchValue]:
        return [value for value in self.torch.values if not self.agrees(value)]

    def aligned(self, match: Counterpart) -> HostArray:
        return match.aligned(self.program.array(match.node))

    def search(self, searches: Mapping[_Key, SoughtArray]) -> dict[_Key, Counterpart]:
        """The nearest JAX value to each array. Only the few that sketches single out are read."""
        to_check = defaultdict(list)
        for key, (reference, _) in searches.items():
            for candidate in self.sketches.nearest(reference):
                to_check[candidate.node].append((key, candidate.layout))
        found: dict[_Key, Counterpart] = {}
        for node, array in self.program.evaluate(to_check):
            for key, layout in to_check[node]:
                reference, tolerance = searches[key]
                if key in found and found[key].error <= tolerance:
                    continue
                error = reference.error(layout.to_torch(array, reference.shape))
                if key not in found or error < found[key].error:
                    found[key] = Counterpart(reference, node, layout, error)
        return found

    def _tolerances(self) -> dict[TorchValue, float]:
        if self.given_tolerance is not None:
            return dict.fromkeys(self.torch.values, self.given_tolerance)
        effects = effect_of_nudges(self.torch, self.references, self.rounding.nudge)
        tolerances = {}
        for value in self.torch.values:
            effect = effects.get(value, 0.0)
            is_exact = not value.is_float and effect == 0
            tolerances[value] = 0.0 if is_exact else self.rounding.tolerance(effect)
        return tolerances

    def _match(self, values: Sequence[TorchValue]) -> None:
        searches = {own: SoughtArray(self.references[own], self.tolerances[own]) for own in values}
        for value, match in self.search(searches).items():
            self._offer(value, match)

    def _offer(self, value: TorchValue, match: Counterpart) -> None:
        if value not in self.nearest or match.error < self.nearest[value].error:
            self.nearest[value] = match

    def _match_stacked_iterations(self) -> None:
        """torch may compute at once what a `scan` computes for one row or time step at a time."""
        missing = self.disagreeing()
        lengths = {tuple(sorted(squeezed(value.array.shape))) for value in missing}
        stacks = []
        for rows in self.program.series:
            if rows[0].is_real and tuple(sorted(squeezed((len(rows), *rows[0].shape)))) in lengths:
                stacks.append(self.program.add_stack(rows))
        for node, array in self.program.evaluate(stacks):
            self.sketches.add(node, array)
        if stacks:
            self._match(missing)

    def _match_parts(self) -> None:
        """A value that JAX holds in parts is as near as its worst part."""
        missing, searches = self.disagreeing(), {}
        for value in missing:
            for parts in self._parts[value]:
                for part in parts:
                    searches[part] = SoughtArray(part, self.tolerances[value])
        found = self.search(searches)
        for value in missing:
            for parts in self._parts[value]:
                if all(part in found for part in parts):
                    worst = max((found[part] for part in parts), key=lambda own: own.error)
                    self._offer(value, worst)


def _parts(value: TorchValue, padded: HostArray | None) -> list[list[Reference]]:
    """Other ways to hold the whole value: in pieces, or without the axes along which it repeats."""
    ways = []
    if sum(piece.size for piece in value.pieces) == value.array.size:
        ways.append([Reference(piece, spread(padded, piece.shape, None)) for piece in value.pieces])
    core = value.array
    for axis, length in enumerate(core.shape):
        if length == 1:
            continue
        first = core.take([0], axis)
        if np.array_equal(first, core.take([-1], axis)) and (core == first).all():
            core = first
            ways.append([Reference(core)])
    return ways
