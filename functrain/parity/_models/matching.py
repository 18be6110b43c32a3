"""For each of torch's values, the nearest of JAX's."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._models.jax_program import Node
from functrain.parity._models.jax_recording import Traced, record_program
from functrain.parity._models.reference import (
    FLOAT64,
    Arrangement,
    Reference,
    coarsest_rounding,
    spread,
    squeezed,
)
from functrain.parity._models.sketches import Sketches
from functrain.parity._models.torch_recording import Recording, TorchValue
from functrain.parity._models.torch_reruns import effect_of_nudges

_Key = TypeVar("_Key", bound=Hashable)
# Beyond this error, a value is no more like another than a stranger is.
UNRELATED = 0.7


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
        self.torch = torch
        self.references: dict[TorchValue, Reference] = {}
        for value in torch.values:
            places = None if value.maker is None else spread(padded, value.array.shape)
            self.references[value] = Reference(value.array, places)
        self._parts = {value: _parts(value, padded) for value in torch.values}

        self.sketches = Sketches()
        self.program = record_program(traced, torch.float64, self.sketches.add)

        dtypes = torch.dtypes | {node.dtype for node in self.program.nodes if node.is_float}
        self.own_rounding = coarsest_rounding(dtypes)
        self.rounding = FLOAT64 if torch.float64 else self.own_rounding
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
        ways.append([Reference(piece, spread(padded, piece.shape)) for piece in value.pieces])
    core = value.array
    for axis, length in enumerate(core.shape):
        if length == 1:
            continue
        first = core.take([0], axis)
        if np.array_equal(first, core.take([-1], axis)) and (core == first).all():
            core = first
            ways.append([Reference(core)])
    return ways
