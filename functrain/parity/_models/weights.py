"""Which JAX arrays hold each of torch's weights, whole or in parts, as their values tell."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from functrain._core.types import HostArray, Shape
from functrain.parity._measure import as_numbers
from functrain.parity._models.jax_program import REARRANGING, Node, Operation, Program
from functrain.parity._models.matching import MatchedPasses, Sketches
from functrain.parity._models.reference import Arrangement, Reference
from functrain.parity._models.torch_recording import TorchValue

Index = tuple[slice, ...]
# Gated layers pack two projections, attention three and an LSTM four.
_PACKED = (2, 3, 4)
_UNCHANGING = {"convert_element_type", "copy", "stop_gradient"}
PASSING_ON = REARRANGING | _UNCHANGING


class Holder(NamedTuple):
    """The elements of `node` that some `moves` pick out. The model itself has them as `view`."""

    node: Node
    view: Node
    moves: tuple[Callable[[HostArray], HostArray], ...] = ()

    def read(self, array: HostArray) -> HostArray:
        """Those elements of `array`, which is shaped like `node`: its values, or its gradient."""
        for move in self.moves:
            array = np.asarray(move(array))
        return np.asarray(array)

    def then(self, move: Callable[[HostArray], HostArray]) -> "Holder":
        return self._replace(moves=(*self.moves, move))

    def arranged(self, layout: Arrangement, shape: Shape) -> "Holder":
        return self.then(partial(layout.to_torch, shape=shape))

    def cuts(self) -> Iterator["Holder"]:
        for indices in equal_cuts(self.view.shape):
            yield from (self.then(operator.itemgetter(index)) for index in indices)


@dataclass(eq=False)
class WeightPart:
    """`value`, cut by `slices`, and the places at which JAX has the same values."""

    value: TorchValue
    holders: list[Holder]
    slices: Index = ()
    is_shuffled: bool = False
    """Whether only sorting gave the order, which leaves open that of equal elements."""


Weights = dict[TorchValue, list[WeightPart]]


class HolderIndex:
    """Finds holders by their elements of `arrays`, or else by their values."""

    def __init__(self, holders: list[Holder], arrays: Mapping[Node, HostArray]) -> None:
        self._holders, self._sketches = holders, Sketches()
        for index, holder in enumerate(holders):
            array = holder.read(arrays.get(holder.node, holder.node.array))
            self._sketches.add(Node(index, array.shape, array.dtype), array)

    def holding(self, array: HostArray, tolerance: float) -> list[Holder]:
        equal = self._sketches.equal(Reference(array), tolerance)
        return [self._holders[own.node.index].arranged(own.layout, array.shape) for own in equal]


def stored_arrays(program: Program) -> list[Holder]:
    """The floating leaves, and the parts that the model cuts from them, such as a stack's rows."""
    leaves = [node for node in program.nodes if node.step is None and node.is_differentiable]
    views = {leaf: Holder(leaf, leaf) for leaf in leaves if leaf.size}
    stored = list(views.values())
    for step in program.steps:
        if step.name not in PASSING_ON or step.inputs[0] not in views:
            continue
        source, starts = step.inputs[0], [program.array(node) for node in step.inputs[1:]]
        for position, node in enumerate(step.outputs):
            if not 0 < node.size <= source.size:
                continue
            views[node] = views[source]._replace(view=node)
            if step.name not in _UNCHANGING:
                views[node] = views[node].then(partial(_result_of, step, starts, position))
            if node.size < source.size:
                stored.append(views[node])
    return stored


def _result_of(step: Operation, starts: list[HostArray], position: int, x: HostArray) -> HostArray:
    return np.asarray(step.function([x, *starts], False)[position])


def find_weights(matching: MatchedPasses) -> Weights:
    """Plain weights are absent, and so are those that JAX changed beforehand, as by folding."""
    stored, floor = stored_arrays(matching.program), matching.own_rounding.floor
    whole, found, missing = HolderIndex(stored, {}), {}, []
    for weight in matching.torch.weights.values():
        if weight.is_float and not is_plain(weight.array):
            holders = whole.holding(weight.array, floor)
            if holders:
                found[weight] = [WeightPart(weight, holders)]
            else:
                missing.append(weight)

    taken = {holder.view for parts in found.values() for holder in parts[0].holders}
    spare = [holder for holder in stored if missing and holder.view not in taken]
    packed = HolderIndex([cut for holder in spare for cut in holder.cuts()], {})
    for weight in missing:
        ways = [[WeightPart(weight, packed.holding(weight.array, floor))]]
        for indices in equal_cuts(weight.array.shape):
            pieces = [whole.holding(weight.array[index], floor) for index in indices]
            ways.append(list(map(partial(WeightPart, weight), pieces, indices)))
        complete = [parts for parts in ways if all(part.holders for part in parts)]
        parts = complete[0] if complete else _shuffled(weight, spare)
        if parts:
            found[weight] = parts
    return found


def _shuffled(weight: TorchValue, holders: list[Holder]) -> list[WeightPart]:
    """A port may flip a kernel, or reorder the rows that follow a flattened image."""
    theirs, alike = as_numbers(weight.array), []
    for holder in holders:
        if holder.view.size != theirs.size:
            continue
        ours = as_numbers(holder.read(holder.node.array))
        if ours.max() == theirs.max() and np.array_equal(
            np.sort(ours, None), np.sort(theirs, None)
        ):
            order = np.argsort(ours, None)[np.argsort(np.argsort(theirs, None))]
            alike.append(holder.then(partial(np.take, indices=order.reshape(theirs.shape))))
    return [WeightPart(weight, alike, is_shuffled=True)] if alike else []


def is_plain(weight: HostArray) -> bool:
    """Whether its values tell nothing about it, as those of a new bias or norm."""
    return Reference(weight).is_plain or bool(np.all(weight == 1))


def equal_cuts(shape: Shape) -> Iterator[list[Index]]:
    for axis, length in enumerate(shape):
        for count in _PACKED:
            if length % count == 0:
                width, before = length // count, (slice(None),) * axis
                yield [(*before, slice(at, at + width)) for at in range(0, length, width)]
