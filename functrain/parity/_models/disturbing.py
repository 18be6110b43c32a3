"""Moving weights off the values that hide faults, in the same way in both models.

Values cannot pair such weights with JAX's arrays, so their gradients do. Those behind a gate of
zero have none until the gate has been moved, so the pairing goes in rounds.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from functrain._core.types import HostArray
from functrain.models.disturbing import disturbed
from functrain.parity._measure import as_numbers, root_mean_square
from functrain.parity._models.alterations import WITH_STATISTICS
from functrain.parity._models.ends import Outputs
from functrain.parity._models.gradients import Gradients, output_seeds
from functrain.parity._models.jax_program import (
    Node,
    Operation,
    ancestors,
    descendants,
    node_gradients,
)
from functrain.parity._models.jax_recording import Traced
from functrain.parity._models.matching import UNRELATED, MatchedPasses
from functrain.parity._models.reference import Arrangement, Reference, evident_layouts
from functrain.parity._models.torch_recording import TorchValue, position_of
from functrain.parity._models.torch_reruns import torch_gradients
from functrain.parity._models.torch_runs import RunSetup, Tensor
from functrain.parity._models.weights import (
    PASSING_ON,
    Holder,
    HolderIndex,
    Index,
    WeightPart,
    Weights,
    equal_cuts,
    is_plain,
    stored_arrays,
)

_WITH_A_KINK = {"abs", "clamp", "ge", "gt", "le", "lt", "max", "min"}
_SELECTING = {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "sort", "top_k"}
_TINY = 1e-3
_SURE, _LIKELY, _GUESSED = range(3)


@dataclass
class Disturbance:
    """New values for some of torch's tensors, and for the JAX leaves that hold them."""

    matching: MatchedPasses
    tensors: dict[Tensor, HostArray] = field(default_factory=dict)
    leaves: dict[int, HostArray] = field(default_factory=dict)
    unpaired: list[TorchValue] = field(default_factory=list)
    """Those that only torch has, and that move there alone."""
    guessed: list[TorchValue] = field(default_factory=list)
    tie_order: int = 1
    """Of arrays with equal gradients, the first to be used is taken, or with -1 the last."""
    has_ties: bool = False

    def move(self, value: TorchValue, parts: list[WeightPart], moved: HostArray) -> None:
        self.tensors[value.origin] = moved
        for part in parts:
            for holder in part.holders:
                leaf = self.leaves.setdefault(holder.node.key, np.array(holder.node.array))
                leaf.flat[_positions(holder)] = moved[part.slices]

    def sides(self) -> tuple[RunSetup, Traced]:
        setup, traced = self.matching.torch.setup, self.matching.traced
        setup = replace(setup, replaced=setup.replaced | self.tensors)
        return setup, traced._replace(replaced=traced.replaced | self.leaves)


def tie_in(matching: MatchedPasses, gradients: Gradients) -> Operation | None:
    """If gradients differ, a step at which JAX has a choice of derivatives, as in `max(0, 0)`."""
    errors = gradients.errors.values()
    differs = gradients.failing() or max(errors, default=0) > max(0.01, matching.rounding.floor * 4)
    if not differs or math.inf in errors:
        return None
    program, arrays = matching.program, {}
    kinds = _WITH_A_KINK | _SELECTING
    steps = {own for own in program.steps if own.name in kinds and own.passes_gradients}
    for node, array in program.evaluate({x for own in steps for x in (*own.inputs, *own.outputs)}):
        arrays[node] = array
        if node.step not in steps or node is not node.step.outputs[0]:
            continue
        operands = [arrays[own] for own in node.step.inputs]
        if node.step.name in _SELECTING:
            is_tied = np.isin(operands[0], array).sum() > np.unique(array).size
        else:
            pairs = itertools.pairwise([*operands, 0] if len(operands) == 1 else operands)
            is_tied = any(np.any(a == b) for a, b in pairs)
        if is_tied:
            return node.step
    return None


def beside_ties(matching: MatchedPasses, parts: Weights, failing: list[TorchValue]) -> Disturbance:
    """Each element of the inputs and the `failing` weights moves a little way towards the mean."""
    disturbance, random = Disturbance(matching), np.random.default_rng(0)
    for value, own_parts in parts.items():
        if value.place is not None or value in failing:
            array = as_numbers(value.array)
            moved = array + random.uniform(0.01, 0.05, array.shape) * (array.mean() - array)
            disturbance.move(value, own_parts, np.asarray(moved, value.array.dtype))
    return disturbance


def off_special_values(disturbance: Disturbance, outputs: Outputs, weights: Weights) -> None:
    """Disturb the weights that are plain, tiny or equal to others, and add them to `weights`."""
    own_weights = disturbance.matching.torch.weights.values()
    used = [own for own in own_weights if own.readers and not own.is_waived]
    ambiguous, by_holders = [], defaultdict(list)
    for weight in used:
        if weight in weights:
            by_holders[weights[weight][0].holders[0].view, weight.array.flat[:64].tobytes()].append(
                weight
            )
        elif weight.is_float and is_plain(weight.array):
            # A frozen constant other than 0 or 1 is a mask or a scale, which a port may write out.
            is_neutral = np.all(weight.array == 0) or np.all(weight.array == 1)
            if weight.is_trained or (is_neutral and weight.is_stored):
                ambiguous.append(weight)
    for first, *twins in by_holders.values():
        if twins and any(own.is_trained for own in (first, *twins)):
            ambiguous += [first, *twins]
        elif not twins and Reference(first.array).peak < _TINY:
            disturbance.move(first, weights[first], disturbed(first.title, first.array))
    if ambiguous:
        _WeightPairing(disturbance, outputs, weights, ambiguous).pair_all()


class _Offer(NamedTuple):
    certainty: int
    distance: float
    parts: list[WeightPart]


class _WeightPairing:
    def __init__(
        self,
        disturbance: Disturbance,
        outputs: Outputs,
        weights: Weights,
        ambiguous: list[TorchValue],
    ) -> None:
        self._disturbance, self._outputs, self._weights = disturbance, outputs, weights
        self._matching = matching = disturbance.matching
        self._waiting = sorted(ambiguous, key=lambda own: (position_of(own), own.is_parameter))
        self._names = {weight: name for name, weight in matching.torch.weights.items()}
        self._equal = max(1e-3, 4 * matching.own_rounding.floor)
        self._taken: dict[Node, HostArray] = {}

        stored = stored_arrays(matching.program)
        needed = ancestors(node for _, node in matching.program.outputs)
        self._first_use = {own.view: _first_use(own.view, needed) for own in stored}
        stored = [own for own in stored if self._first_use[own.view] < math.inf]
        stored.sort(key=lambda own: self._first_use[own.view])
        plain = [own for own in stored if is_plain(own.read(own.node.array))]
        self._plain = plain + [cut for own in plain for cut in own.cuts()]
        self._by_start = defaultdict(list)
        for holder in self._plain:
            array = holder.read(holder.node.array)
            self._by_start[array.size, f"{float(array.flat[0]):.1e}"].append((holder, array.shape))
        # The names of JAX's inputs count only if they are torch's wherever values can tell.
        certain = [own for own in weights if own not in ambiguous and own.is_parameter]
        self._has_names = all(self._named(own, weights[own][0].holders) for own in certain)

    def pair_all(self) -> None:
        for name, new in self._outputs.buffers.items():
            self._pair_by_successor(self._matching.torch.weights[name], new.node)
        while self._waiting:
            self._take_gradients()
            offers = {weight: self._best_offer(weight) for weight in self._waiting}
            certainty = min(offer.certainty for offer in offers.values())
            for weight in sorted(offers, key=lambda own: offers[own].distance):
                offer = self._best_offer(weight) if offers[weight].certainty == certainty else None
                if offer is not None and offer.certainty == certainty:  # none took its partner
                    self._pair(weight, offer.parts)
                    if certainty != _SURE and offer.parts:
                        self._disturbance.guessed.append(weight)
                        self._disturbance.has_ties |= offer.distance <= self._equal

    def _pair_by_successor(self, buffer: TorchValue, new: Node) -> None:
        """A buffer that the step changes is the last of its like that the new one comes from."""
        if buffer in self._waiting:
            sources = ancestors([new])
            holders = [own for own in self._alike(buffer.array) if own.view in sources]
            last = max(holders, key=lambda own: self._first_use[own.view], default=None)
            self._pair(buffer, [] if last is None else [WeightPart(buffer, [last])])

    def _pair(self, weight: TorchValue, parts: list[WeightPart]) -> None:
        self._waiting.remove(weight)
        self._weights.pop(weight, None)
        if parts:
            self._weights[weight] = parts
        else:
            self._disturbance.unpaired.append(weight)
        for holder in (part.holders[0] for part in parts):
            taken = self._taken.setdefault(holder.node, np.zeros(holder.node.size, bool))
            taken[_positions(holder)] = True
        for_zeros = disturbed(weight.title, np.zeros_like(weight.array))
        moved = np.where(weight.array == 0, for_zeros, disturbed(weight.title, weight.array))
        self._disturbance.move(weight, parts, moved)

    def _take_gradients(self) -> None:
        setup, traced = self._disturbance.sides()
        seeds, jax_seeds = output_seeds(self._matching, self._outputs)
        leaves = {own.node for own in self._plain}
        for weight in self._waiting:
            leaves.update(own.node for p in self._weights.get(weight, ()) for own in p.holders)
        self._ours = {leaf: np.broadcast_to(np.float32(0), leaf.shape) for leaf in leaves}
        try:
            recording = replace(self._matching.torch, setup=setup)
            self._theirs = torch_gradients(recording, seeds, self._waiting, 0.0, WITH_STATISTICS)
            ours = node_gradients(self._matching.program, jax_seeds, traced.replaced)
            self._ours |= {node: as_numbers(gradient) for node, gradient in ours if node in leaves}
        except (RuntimeError, ValueError):  # names and order are left
            self._theirs = {}
        self._by_gradient = HolderIndex(self._plain, self._ours)

    def _best_offer(self, weight: TorchValue) -> _Offer:
        ways: list[list[Index]] = [[()], *equal_cuts(weight.array.shape)]
        if weight in self._weights:
            ways = [[part.slices for part in self._weights[weight]]]
        best = _Offer(_GUESSED, math.inf, [])
        for indices in ways:
            offers: list[_Offer] = []
            for index in indices:
                chosen = [part.holders[0] for offer in offers for part in offer.parts]
                offers.append(self._offer_for_part(weight, index, chosen))
            certainties = {offer.certainty for offer in offers}
            certainty = certainties.pop() if len(certainties) == 1 else _LIKELY
            distance = sum(offer.distance for offer in offers) / len(offers)
            if distance < 0.99 * best.distance:
                best = _Offer(certainty, distance, [offer.parts[0] for offer in offers])
            if best.distance <= self._equal:
                break
        return best

    def _offer_for_part(self, weight: TorchValue, index: Index, chosen: list[Holder]) -> _Offer:
        values = weight.array[index]
        gradient = Reference(self._theirs.get(weight, np.zeros_like(weight.array))[index])
        known = [part.holders for part in self._weights.get(weight, ()) if part.slices == index]
        alike = known[0] if known else self._alike(values)
        named = {own.node for own in self._named(weight, alike) if self._has_names}

        def is_open(holder: Holder) -> bool:
            if named and holder.node not in named:
                return False
            taken = self._taken.get(holder.node, np.zeros(holder.node.size, bool)).copy()
            for other in chosen:
                taken[_positions(other) if other.node is holder.node else []] = True
            is_free = not holder.read(taken.reshape(holder.node.shape)).any()
            return is_free and Reference(values).error(holder.read(holder.node.array)) < self._equal

        # A small part may be alike by chance.
        ranked, limit = [], min(10 * self._equal, UNRELATED) if index else UNRELATED
        if gradient.peak:
            for holder in alike if known else self._by_gradient.holding(gradient.array, limit):
                difference = gradient.difference(holder.read(self._ours[holder.node]))
                distance = root_mean_square(difference) / gradient.typical
                if distance < limit and is_open(holder):
                    ranked.append((max(distance, self._equal), holder))
        if ranked:
            order = self._disturbance.tie_order
            ranked.sort(key=lambda pair: (pair[0], order * self._first_use.get(pair[1].view, 0)))
            equal = {holder.view for distance, holder in ranked if distance <= self._equal}
            distance, holder = ranked[0]
            part = WeightPart(weight, [holder], index)
            return _Offer(_SURE if len(equal) == 1 else _LIKELY, distance, [part])
        guess = next(filter(is_open, alike), None)
        if guess is None:
            return _Offer(_GUESSED, math.inf, [])
        return _Offer(_GUESSED, 1.0, [WeightPart(weight, [guess], index)])

    def _alike(self, values: HostArray) -> list[Holder]:
        """The plain arrays that begin as `values` does, in the order of their use."""
        alike = []
        for holder, shape in self._by_start[values.size, f"{float(values.flat[0]):.1e}"]:
            layouts = evident_layouts(values.shape, shape) or [Arrangement.flat(values.size)]
            alike.append(holder.arranged(layouts[0], values.shape))
        return alike

    def _named(self, weight: TorchValue, holders: list[Holder]) -> list[Holder]:
        """Those that have the weight's name, or else that of its module."""
        name, same_name, same_module = f".{self._names[weight]}", [], []
        for holder in holders:
            ours = f".{self._matching.program.inputs.get(holder.node, '')}"
            if ours.endswith(name):
                same_name.append(holder)
            if name.count(".") > 1 and ours.rpartition(".")[0].endswith(name.rpartition(".")[0]):
                same_module.append(holder)
        return same_name or same_module


def _positions(holder: Holder) -> HostArray:
    """Where its elements are in its leaf, laid flat."""
    return holder.read(np.arange(holder.node.size).reshape(holder.node.shape))


def _first_use(node: Node, needed: set[Node]) -> float:
    """The number of the first value that is computed from `node` on the way to an output."""
    first = math.inf
    for copy in (node, *descendants([node], PASSING_ON)):
        for step in copy.readers:
            if step.name not in PASSING_ON and needed.intersection(step.outputs):
                first = min(first, step.outputs[0].index)
    return first
