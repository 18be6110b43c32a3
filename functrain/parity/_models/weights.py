"""Which JAX arrays hold each of torch's weights, whole or in parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from functrain._core.types import HostArray, Shape
from functrain.parity._models.jax_program import REARRANGING, Node, descendants
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.reference import Arrangement, Reference
from functrain.parity._models.sketches import Lookalike, Sketches
from functrain.parity._models.torch_recording import TorchValue

Index = tuple[slice, ...]
# Gated layers pack two projections, attention three and an LSTM four.
_PACKED = (2, 3, 4)


class Holder(NamedTuple):
    """`node`, cut by `slices`, has the values of one of torch's arrays."""

    node: Node
    layout: Arrangement
    slices: Index = ()


@dataclass(eq=False)
class WeightPart:
    """`value`, cut by `slices`, and the places at which JAX has the same values."""

    value: TorchValue
    holders: list[Holder]
    is_plain: bool
    slices: Index = ()


def find_weights(matching: MatchedPasses) -> dict[TorchValue, list[WeightPart]]:
    """The weights that JAX holds. Those that it changed beforehand, as by folding, are absent."""
    nodes, floor = matching.program.nodes, matching.own_rounding.floor
    leaves = [node for node in nodes if node.step is None and node.is_real]
    stored = {*leaves, *descendants(leaves, REARRANGING)}

    def whole(array: HostArray) -> list[Holder]:
        equal = [own for own in _equal(matching.sketches, array, floor) if own.node in stored]
        equal = [own for own in equal if own.node.step is None] or equal
        return [Holder(own.node, own.layout) for own in equal]

    found, missing = {}, []
    for weight in matching.torch.weights.values():
        holders, is_plain = whole(weight.array), Reference(weight.array).is_plain
        if holders:
            found[weight] = [WeightPart(weight, holders, is_plain)]
        elif not is_plain:
            missing.append(weight)

    taken = {holder.node for parts in found.values() for holder in parts[0].holders}
    packed = _PackedLeaves([node for node in leaves if missing and node not in taken])
    for weight in missing:
        holders = packed.holding(weight.array, floor)
        if holders:
            found[weight] = [WeightPart(weight, holders, False)]
            continue
        for indices in _equal_cuts(weight.array.shape):
            parts = [WeightPart(weight, whole(weight.array[own]), False, own) for own in indices]
            if all(part.holders for part in parts):
                found[weight] = parts
                break
    return found


class _PackedLeaves:
    def __init__(self, leaves: list[Node]) -> None:
        self._sketches = Sketches()
        self._origins: dict[Node, tuple[Node, Index]] = {}
        for leaf in leaves:
            for indices in _equal_cuts(leaf.shape):
                for index in indices:
                    array = np.asarray(leaf.array)[index]
                    piece = Node(leaf.index, array.shape, leaf.dtype)
                    self._origins[piece] = leaf, index
                    self._sketches.add(piece, array)

    def holding(self, array: HostArray, tolerance: float) -> list[Holder]:
        holders = []
        for candidate in _equal(self._sketches, array, tolerance):
            leaf, index = self._origins[candidate.node]
            holders.append(Holder(leaf, candidate.layout, index))
        return holders


def _equal(sketches: Sketches, array: HostArray, tolerance: float) -> list[Lookalike]:
    return sketches.equal(Reference(array), tolerance)


def _equal_cuts(shape: Shape) -> Iterator[list[Index]]:
    for axis, length in enumerate(shape):
        for count in _PACKED:
            if length % count == 0:
                width, before = length // count, (slice(None),) * axis
                yield [(*before, slice(at, at + width)) for at in range(0, length, width)]
