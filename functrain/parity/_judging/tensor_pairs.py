"""A step of a JAX side under torch's names, and back. `_mapping` converts each whole array."""

import contextlib
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from functrain._core.leaves import refuse
from functrain._core.types import PyTree, Shape
from functrain._mapping.entries import NameMapping
from functrain._mapping.layouts import SAME
from functrain._mapping.link import Link
from functrain._mapping.packing import Packing, slot_from_torch
from functrain._mapping.slots import states_to_torch
from functrain._mapping.translation import Translation
from functrain.parity import _sampling as sampling
from functrain.parity._measure import norm
from functrain.parity._sampling import SamplePacking
from functrain.parity._trace import Array, State, Step, Trace, placeholders

_Value = TypeVar("_Value")


class TensorPairs:
    """Pairs one side's leaves with torch's tensors, one `Link` at a time.

    Attributes:
        tensors: The names of each link's tensors.
        shapes: The shape of each tensor.
        kept: For each leaf that this side has sampled, the indices of its elements.
        sampled: For each tensor that is compared by a sample, the indices of its elements.
    """

    def __init__(self, tensors: dict[Link, list[str]], translation: Translation | None) -> None:
        self.tensors, self._translation = tensors, translation
        self.shapes: dict[str, Shape] = {}
        for link, names in tensors.items():
            shapes = link.checked_packing().part_shapes() * math.prod(link.packing.stack)
            self.shapes.update(zip(names, shapes, strict=True))
        self.use_samples({}, {})

    def use_samples(self, kept: Mapping[str, Array], sampled: Mapping[str, Array]) -> None:
        """From now on, leaves have the elements `kept`, and tensors have those of `sampled`."""
        self.kept, self.sampled = dict(kept), dict(sampled)
        self._packings: dict[Link, Packing | SamplePacking] = {}
        self._leaf_shapes: dict[str, Shape] = {}
        self._tensor_shapes = sampling.stored_shapes(self.shapes, sampled)
        problems = []
        for link, names in self.tensors.items():
            self._leaf_shapes |= sampling.stored_shapes(sampling.leaf_shapes(link), kept)
            if kept.keys().isdisjoint(link.leaves) and sampled.keys().isdisjoint(names):
                self._packings[link] = link.packing
                continue
            positions = sampling.positions_among_kept(
                link, kept, [sampled.get(name) for name in names]
            )
            if any(np.any(of_tensor < 0) for of_tensor in positions):
                problems.append(f"{link.our_label}, which holds {link.torch_label}")
            self._packings[link] = SamplePacking(
                positions,
                [self._leaf_shapes[name] for name in link.leaves],
                [self._tensor_shapes[name] for name in names],
            )
        refuse(
            "the two sides have sampled different elements. Record the JAX side again with "
            "record_jax(..., mapping=interop.resolve_mapping(like, mapping, state_dict=saved))",
            problems,
        )

    def whole_tensors(self, kept: Mapping[str, Array]) -> set[str]:
        """The tensors of which nothing is missing from leaves that have these elements."""
        whole, nothing = set(), np.zeros(0, np.int64)
        for link, names in self.tensors.items():
            if kept.keys().isdisjoint(link.leaves):
                whole.update(names)
                continue
            room = sum(
                map(math.prod, sampling.stored_shapes(sampling.leaf_shapes(link), kept).values())
            )
            small = [name for name in names if math.prod(self.shapes[name]) <= room]
            wanted = [None if name in small else nothing for name in names]
            positions = dict(
                zip(names, sampling.positions_among_kept(link, kept, wanted), strict=True)
            )
            whole.update(name for name in small if np.all(positions[name] >= 0))
        return whole

    def leaf_elements(self, sampled: Mapping[str, Array]) -> dict[str, Array]:
        """The elements that hold these samples. A leaf with a large whole tensor stays whole."""
        largest_sample = max((indices.size for indices in sampled.values()), default=0)
        elements: dict[str, Array] = {}
        for link, names in self.tensors.items():
            whole = [math.prod(self.shapes[name]) for name in names if name not in sampled]
            if max(whole, default=0) <= largest_sample:
                elements |= sampling.elements_of_leaves(link, [sampled.get(name) for name in names])
        return elements

    def tensors_of(self, leaves: Container[str]) -> list[str]:
        tensors = []
        for link, names in self.tensors.items():
            if any(leaf in leaves for leaf in link.leaves):
                tensors += names
        return tensors

    def leaves_of(self, tensors: Container[str]) -> list[str]:
        leaves: list[str] = []
        for link, names in self.tensors.items():
            if any(name in tensors for name in names):
                leaves += link.leaves
        return leaves

    def to_torch(self, step: Step) -> Step:
        grad_norms, weight_norms = step.grad_norms, step.weight_norms
        if self.sampled and not self.kept and not grad_norms:  # a whole trace beside a sampled one
            grad_norms = {name: norm(x) for name, x in step.grads.items() if x is not None}
            weight_norms = {name: norm(x) for name, x in step.weights_before.items()}
        return replace(
            step,
            grads=self._shared_out(dict.fromkeys(step.grads)) | self.arrays_to_torch(step.grads),
            weights_before=self.arrays_to_torch(step.weights_before),
            weights=self.arrays_to_torch(step.weights),
            ema_before=self.arrays_to_torch(step.ema_before),
            ema=self.arrays_to_torch(step.ema),
            state_before=self._states_to_torch(step.state_before),
            state=self._states_to_torch(step.state),
            options=self._shared_out(step.options),
            position=self._shared_out(step.position),
            grad_norms=self._norms_to_torch(grad_norms),
            weight_norms=self._norms_to_torch(weight_norms),
        )

    def to_ours(self, step: Step) -> Step:
        """What an optimizer needs of the step. Tensors that it lacks are zeros in their leaves."""
        ours = Step(step.number, dict.fromkeys(self.leaves_of(step.grads)), skipped=step.skipped)
        for link, names in self.tensors.items():
            ours.grads |= self._leaves_from(link, step.grads)
            ours.weights_before |= self._leaves_from(link, step.weights_before)
            total = math.hypot(*(step.grad_norms.get(name, 0.0) for name in names))
            ours.grad_norms |= dict.fromkeys(link.leaves, total / math.sqrt(len(link.leaves)))
            states = {name: step.state_before[name] for name in names if name in step.state_before}
            if states:
                ours.state_before |= _by_field(states, link.leaves, link, self._slots_to_ours)
        return ours

    def arrays_to_torch(self, arrays: Mapping[str, Array | None]) -> dict[str, Array]:
        tensors: dict[str, Array] = {}
        for link, _ in self._complete_links(arrays):
            tensors |= self._tensors_from(link, arrays)
        return tensors

    def pooled(self, norms: Mapping[str, float]) -> dict[str, float]:
        """torch's own norms, put together as this side's are."""
        pooled = {}
        for names in self.tensors.values():
            if all(name in norms for name in names):
                pooled[names[0]] = math.hypot(*(norms[name] for name in names))
        return pooled

    def _complete_links(self, values: Mapping[str, _Value]) -> Iterator[tuple[Link, list[_Value]]]:
        for link in self.tensors:
            if all(name in values for name in link.leaves):
                yield link, [values[name] for name in link.leaves]

    def _tensors_from(self, link: Link, arrays: Mapping[str, Array | None]) -> dict[str, Array]:
        leaves = _with_zeros(arrays, link.leaves, self._leaf_shapes)
        tensors = self._packings[link].to_torch(leaves) if leaves else []
        return dict(zip(self.tensors[link], map(np.asarray, tensors), strict=False))

    def _leaves_from(self, link: Link, arrays: Mapping[str, Array | None]) -> dict[str, Array]:
        tensors = _with_zeros(arrays, self.tensors[link], self._tensor_shapes)
        leaves = self._packings[link].from_torch(tensors) if tensors else []
        return dict(zip(link.leaves, leaves, strict=False))

    def _shared_out(self, values: Mapping[str, _Value]) -> dict[str, _Value]:
        """Each tensor gets its leaf's value, unless it has several leaves, and theirs differ."""
        tensors: dict[str, _Value] = {}
        for link, of_leaves in self._complete_links(values):
            if all(value == of_leaves[0] for value in of_leaves):
                tensors |= dict.fromkeys(self.tensors[link], of_leaves[0])
        return tensors

    def _norms_to_torch(self, norms: Mapping[str, float]) -> dict[str, float]:
        """The norm of all that a link holds, under the name of its first tensor."""
        pairs = self._complete_links(norms)
        return {self.tensors[link][0]: math.hypot(*of_leaves) for link, of_leaves in pairs}

    def _states_to_torch(self, states: Mapping[str, State]) -> dict[str, State]:
        converted: dict[str, State] = {}
        for link, of_leaves in self._complete_links(states):
            ours = dict(zip(link.leaves, of_leaves, strict=True))
            converted |= _by_field(ours, self.tensors[link], link, self._slots_to_torch)
        return converted

    def _slots_to_torch(self, link: Link, slots: dict[str, Array]) -> dict[str, Array]:
        if all(slot.shape == self._leaf_shapes[name] for name, slot in slots.items()):
            return self._tensors_from(link, slots)
        if self._translation is None:
            return slots
        with contextlib.suppress(ValueError):  # what torch has no form for is not compared
            ours = {name: {"slot": slot} for name, slot in slots.items()}
            theirs = [state["slot"] for state in states_to_torch(self._translation, ours).values()]
            return dict(zip(self.tensors[link], theirs, strict=True))
        return {}

    def _slots_to_ours(self, link: Link, slots: dict[str, Array]) -> dict[str, Array]:
        if all(slot.shape == self._tensor_shapes[name] for name, slot in slots.items()):
            return self._leaves_from(link, slots)
        given, packing = list(slots.values()), link.packing
        if self._translation is None or not given[0].ndim:
            return dict.fromkeys(link.leaves, given[0])
        with contextlib.suppress(ValueError, IndexError):  # the optimizer then starts it afresh
            layers = [slot_from_torch(packing, layer) for layer in packing.by_layer(given)]
            return dict.fromkeys(link.leaves, packing.stacked(layers))
        return {}


def unchanged_names(shapes: Mapping[str, Shape]) -> TensorPairs:
    tensors = {}
    for name, shape in shapes.items():
        tensors[Link((name,), ((name,),), Packing((), (shape,), (SAME,)))] = [name]
    return TensorPairs(tensors, None)


def parameter_names(
    like: PyTree, mapping: NameMapping | None, torch_shapes: Mapping[str, Shape] | None
) -> TensorPairs:
    """If torch's shapes are known, each leaf must have its tensors, and each tensor its leaf."""
    translation = Translation(like, mapping)
    tensors, problems = _fitting_links(translation, torch_shapes)
    for name in torch_shapes or ():
        if not translation.is_known(name) and not translation.mapping.ignores(name):
            problems.append(f"only in torch: {name!r}")
    refuse("the two sides have different parameters; see interop's mapping", problems)
    return TensorPairs(tensors, translation)


def buffer_names(
    trace: Trace, mapping: NameMapping | None, torch_shapes: Mapping[str, Shape] | None
) -> TensorPairs:
    """Buffers without a counterpart are left out, since each framework has some of its own."""
    # Resolved, the mapping may have entries that serve only the parameters.
    resolved = Translation(placeholders(trace.shapes), mapping).resolved()
    try:
        translation = Translation(placeholders(trace.buffer_shapes), resolved)
    except ValueError:
        return TensorPairs({}, None)
    return TensorPairs(_fitting_links(translation, torch_shapes)[0], translation)


def _fitting_links(
    translation: Translation, shapes: Mapping[str, Shape] | None
) -> tuple[dict[Link, list[str]], list[str]]:
    """The links that fit, each with the names that torch's trace has, and the others' problems."""
    translation.learn(shapes or {})
    links = translation.links_of(translation.without_aliases(translation.links))
    if shapes is None:  # between two JAX runs, a layout that torch might not have does no harm
        return {replace(link, doubt=""): link.first_names for link in links}, []
    recorded_as = {translation.first_name(name): name for name in shapes}
    tensors, problems = {}, []
    for link in links:
        if any(name not in recorded_as for name in link.first_names):
            problems.append(translation.only_ours(link.leaves[0]))
            continue
        names = [recorded_as[name] for name in link.first_names]
        misfits = link.shape_problems(names, [shapes[name] for name in names])
        problems += misfits
        if not misfits:
            tensors[link] = names
    return tensors, problems


def _by_field(
    states: Mapping[str, State],
    targets: Sequence[str],
    link: Link,
    convert: Callable[[Link, dict[str, Array]], dict[str, Array]],
) -> dict[str, State]:
    """The states of one end of a link, as those of the `targets` at its other end."""
    converted: dict[str, State] = {name: {} for name in targets}
    for field in max(states.values(), key=len):
        slots = {name: state[field] for name, state in states.items() if field in state}
        for name, slot in convert(link, slots).items():
            converted[name][field] = slot
    return converted


def _with_zeros(
    arrays: Mapping[str, Array | None], names: Sequence[str], shapes: Mapping[str, Shape]
) -> list[Array]:
    """The named arrays, with zeros for those that are absent. Nothing if all are."""
    given = {name: arrays.get(name) for name in names}
    dtypes = [array.dtype for array in given.values() if array is not None]
    if not dtypes:
        return []
    return [np.zeros(shapes[name], dtypes[0]) if x is None else x for name, x in given.items()]
