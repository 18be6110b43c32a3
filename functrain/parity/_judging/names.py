"""A JAX side under torch's names and layouts, and back, whole or sampled."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from functrain.parity._measure import norm
from functrain.parity._sampling import elements_of_leaves, leaf_shapes, locate
from functrain.parity._trace import Array, State, Step

_Value = TypeVar("_Value")


class Names:
    """Pairs one side's leaves with torch's tensors, one `Link` at a time.

    Attributes:
        tensors: The names of each link's tensors.
        shapes: The shape of each tensor.
        kept: For each leaf that this side has sampled, the indices of its elements.
        sampled: For each tensor that is compared by a sample, the indices of its elements.
    """

    def __init__(
        self, tensors: dict[Link, list[str]], translation: Translation | None = None
    ) -> None:
        self.tensors, self._translation = tensors, translation
        self.shapes: dict[str, Shape] = {}
        for link, names in tensors.items():
            shapes = link.checked_packing().part_shapes() * math.prod(link.packing.stack)
            self.shapes.update(zip(names, shapes, strict=True))
        self.kept: dict[str, Array] = {}
        self.sampled: dict[str, Array] = {}
        self._positions: dict[Link, list[Array]] = {}

    def whole_tensors(self, kept: Mapping[str, Array]) -> set[str]:
        """The tensors of which nothing is missing from leaves that have these elements."""
        whole = set()
        for link, names in self.tensors.items():
            if kept.keys().isdisjoint(link.leaves):
                whole.update(names)
                continue
            offsets = _kept_offsets(link, kept)
            small = [name for name in names if math.prod(self.shapes[name]) <= offsets.size]
            nothing = np.zeros(0, np.int64)
            places = locate(link, [None if name in small else nothing for name in names])
            for name, place in zip(names, places, strict=True):
                if name in small and _positions_in(offsets, place) is not None:
                    whole.add(name)
        return whole

    def leaf_elements(self, sampled: Mapping[str, Array]) -> dict[str, Array]:
        """The elements that hold these samples. A leaf with a large whole tensor stays whole."""
        largest_sample = max((indices.size for indices in sampled.values()), default=0)
        elements: dict[str, Array] = {}
        for link, names in self.tensors.items():
            whole = [math.prod(self.shapes[name]) for name in names if name not in sampled]
            if max(whole, default=0) <= largest_sample:
                elements |= elements_of_leaves(link, [sampled.get(name) for name in names])
        return elements

    def use_samples(self, kept: Mapping[str, Array], sampled: Mapping[str, Array]) -> None:
        """From now on, leaves have the elements `kept`, and tensors have those of `sampled`."""
        self.kept, self.sampled = dict(kept), dict(sampled)
        problems = []
        for link, names in self.tensors.items():
            is_whole = kept.keys().isdisjoint(link.leaves)
            if is_whole and sampled.keys().isdisjoint(names):
                continue
            places = locate(link, [sampled.get(name) for name in names])
            if not is_whole:
                offsets = _kept_offsets(link, kept)
                found = [_positions_in(offsets, place) for place in places]
                places = [positions for positions in found if positions is not None]
            if len(places) < len(names):
                problems.append(f"{link.our_label}, which holds {link.torch_label}")
            self._positions[link] = places
        refuse(
            "the two sides have sampled different elements. Record the JAX side again with "
            "record_jax(..., mapping=interop.resolve_mapping(like, mapping, state_dict=saved))",
            problems,
        )

    def tensors_of(self, leaves: Mapping[str, object]) -> list[str]:
        tensors = []
        for link, names in self.tensors.items():
            if not leaves.keys().isdisjoint(link.leaves):
                tensors += names
        return tensors

    def to_torch(self, step: Step) -> Step:
        grad_norms, weight_norms = step.grad_norms, step.weight_norms
        if self.sampled and not self.kept and not grad_norms:
            # A whole trace beside a sampled one.
            grad_norms = {name: norm(x) for name, x in step.grads.items() if x is not None}
            weight_norms = {name: norm(x) for name, x in step.weights_before.items()}
        return replace(
            step,
            grads=self._grads_to_torch(step.grads),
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
        grads: dict[str, Array | None] = dict.fromkeys(self.leaves_of(step.grads))
        grads |= self._arrays_to_ours({n: x for n, x in step.grads.items() if x is not None})
        norms: dict[str, float] = {}
        for link, names in self.tensors.items():
            total = math.hypot(*(step.grad_norms.get(name, 0.0) for name in names))
            norms |= dict.fromkeys(link.leaves, total / math.sqrt(len(link.leaves)))
        return Step(
            step.number,
            grads=grads,
            weights_before=self._arrays_to_ours(step.weights_before),
            state_before=self._states_to_ours(step.state_before),
            grad_norms=norms,
            skipped=step.skipped,
        )

    def leaves_of(self, tensors: Mapping[str, object]) -> list[str]:
        leaves: list[str] = []
        for link, names in self.tensors.items():
            if not tensors.keys().isdisjoint(names):
                leaves += link.leaves
        return leaves

    def arrays_to_torch(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        tensors: dict[str, Array] = {}
        for link, leaves in self._complete_links(arrays):
            tensors.update(zip(self.tensors[link], self._tensors_from(link, leaves), strict=True))
        return tensors

    def _complete_links(self, values: Mapping[str, _Value]) -> Iterator[tuple[Link, list[_Value]]]:
        for link in self.tensors:
            if all(name in values for name in link.leaves):
                yield link, [values[name] for name in link.leaves]

    def _leaf_shapes(self, link: Link) -> list[Shape]:
        shapes = leaf_shapes(link)
        return [self.kept[name].shape if name in self.kept else shapes[name] for name in shapes]

    def _tensor_shapes(self, link: Link) -> list[Shape]:
        names = self.tensors[link]
        return [self.sampled[n].shape if n in self.sampled else self.shapes[n] for n in names]

    def _tensors_from(self, link: Link, leaves: Sequence[Array]) -> list[Array]:
        if link not in self._positions:
            return [np.asarray(tensor) for tensor in link.packing.to_torch(leaves)]
        flat = np.concatenate([np.ravel(leaf) for leaf in leaves])
        pairs = zip(self._positions[link], self._tensor_shapes(link), strict=True)
        return [flat[positions].reshape(shape) for positions, shape in pairs]

    def _leaves_from(self, link: Link, tensors: Sequence[Array]) -> list[Array]:
        if link not in self._positions:
            return link.packing.from_torch(tensors)
        shapes = self._leaf_shapes(link)
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        flat = np.zeros(ends[-1], tensors[0].dtype)
        for positions, tensor in zip(self._positions[link], tensors, strict=True):
            flat[positions] = np.ravel(tensor)
        return list(map(np.reshape, np.split(flat, ends[:-1]), shapes))

    def _arrays_to_ours(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        leaves: dict[str, Array] = {}
        for link, names in self.tensors.items():
            tensors = _with_zeros([arrays.get(name) for name in names], self._tensor_shapes(link))
            if tensors:
                leaves.update(zip(link.leaves, self._leaves_from(link, tensors), strict=True))
        return leaves

    def _grads_to_torch(self, grads: Mapping[str, Array | None]) -> dict[str, Array | None]:
        tensors: dict[str, Array | None] = {}
        for link, given in self._complete_links(grads):
            tensors |= dict.fromkeys(self.tensors[link])
            leaves = _with_zeros(given, self._leaf_shapes(link))
            if leaves:
                tensors.update(
                    zip(self.tensors[link], self._tensors_from(link, leaves), strict=True)
                )
        return tensors

    def _shared_out(self, values: Mapping[str, _Value]) -> dict[str, _Value]:
        """Each tensor gets its leaf's value, unless it has several leaves, and theirs differ."""
        tensors: dict[str, _Value] = {}
        for link, found in self._complete_links(values):
            if all(value == found[0] for value in found):
                tensors |= dict.fromkeys(self.tensors[link], found[0])
        return tensors

    def _norms_to_torch(self, norms: Mapping[str, float]) -> dict[str, float]:
        """The norm of all that a link holds, under the name of its first tensor."""
        pairs = self._complete_links(norms)
        return {self.tensors[link][0]: math.hypot(*found) for link, found in pairs}

    def pooled(self, norms: Mapping[str, float]) -> dict[str, float]:
        """torch's own norms, put together as this side's are."""
        pooled = {}
        for names in self.tensors.values():
            if all(name in norms for name in names):
                pooled[names[0]] = math.hypot(*(norms[name] for name in names))
        return pooled

    def _states_to_torch(self, states: Mapping[str, State]) -> dict[str, State]:
        converted: dict[str, State] = {}
        for link, ours in self._complete_links(states):
            names = self.tensors[link]
            converted |= {name: {} for name in names}
            for field in ours[0]:
                if all(field in state for state in ours):
                    slots = self._slots_to_torch(link, field, [state[field] for state in ours])
                    for name, slot in zip(names, slots, strict=False):
                        converted[name][field] = slot
        return converted

    def _slots_to_torch(self, link: Link, field: str, slots: Sequence[Array]) -> list[Array]:
        """One slot for each tensor, or none if it cannot be shared out."""
        if not slots[0].ndim:
            return [slots[0]] * len(self.tensors[link])
        if [slot.shape for slot in slots] == self._leaf_shapes(link):
            return self._tensors_from(link, slots)
        if self._translation is None:
            return list(slots)
        ours = {name: {field: slot} for name, slot in zip(link.leaves, slots, strict=True)}
        theirs = _unless_refused(states_to_torch, self._translation, ours) or {}
        return [state[field] for state in theirs.values()]

    def _states_to_ours(self, states: Mapping[str, State]) -> dict[str, State]:
        converted: dict[str, State] = {}
        for link, names in self.tensors.items():
            theirs = [states.get(name, {}) for name in names]
            if states.keys().isdisjoint(names):
                continue
            converted |= {name: {} for name in link.leaves}
            for field in max(theirs, key=len):
                slots = self._slots_to_ours(link, [state.get(field) for state in theirs])
                for name, slot in zip(link.leaves, slots, strict=False):
                    converted[name][field] = slot
        return converted

    def _slots_to_ours(self, link: Link, given: Sequence[Array | None]) -> list[Array]:
        """One slot for each leaf, or none if they cannot be put together."""
        present = [slot for slot in given if slot is not None]
        if not present[0].ndim:
            return [present[0]] * len(link.leaves)
        slots = _with_zeros(given, self._tensor_shapes(link))
        if [slot.shape for slot in slots] == self._tensor_shapes(link):
            return self._leaves_from(link, slots)
        if self._translation is None:
            return present
        packing = link.packing
        layers = [_unless_refused(slot_from_torch, packing, one) for one in packing.by_layer(slots)]
        if len(present) < len(given) or any(layer is None for layer in layers):
            return []
        return [packing.stacked(layers)] * len(link.leaves)


def unchanged_names(shapes: Mapping[str, Shape]) -> Names:
    tensors = {}
    for name, shape in shapes.items():
        tensors[Link((name,), ((name,),), Packing((), (shape,), (SAME,)))] = [name]
    return Names(tensors)


def parameter_names(
    like: PyTree, mapping: NameMapping | None, torch_shapes: Mapping[str, Shape] | None
) -> Names:
    """If torch's shapes are known, each leaf must have its tensors, and each tensor its leaf."""
    translation = Translation(like, mapping)
    tensors, problems = _paired(translation, torch_shapes)
    for name in torch_shapes or ():
        if not translation.is_known(name) and not translation.mapping.ignores(name):
            problems.append(f"only in torch: {name!r}")
    refuse("the two sides have different parameters; see interop's mapping", problems)
    return Names(tensors, translation)


def buffer_names(
    like: PyTree, mapping: NameMapping | None, torch_shapes: Mapping[str, Shape] | None
) -> Names:
    """Buffers without a counterpart are left out, since each framework has some of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mapping: ")  # of the entries for the parameters
        translation = _unless_refused(Translation, like, mapping)
    if translation is None:
        return Names({})
    return Names(_paired(translation, torch_shapes)[0], translation)


def _paired(
    translation: Translation, shapes: Mapping[str, Shape] | None
) -> tuple[dict[Link, list[str]], list[str]]:
    """The links that fit, each with the names that torch's trace has, and the others' problems."""
    translation.learn(shapes or {})
    tensors, problems = {}, []
    for link in translation.links_of(translation.without_aliases(translation.links)):
        if shapes is None:
            # Between two JAX runs, a layout that torch might not have does no harm.
            tensors[replace(link, doubt="")] = link.first_names
            continue
        names = []
        for tied in link.tensors:
            names += [name for name in tied if name in shapes][:1]
        if len(names) < len(link.tensors):
            problems.append(translation.only_ours(link.leaves[0]))
            continue
        misfits = link.shape_problems(names, [shapes[name] for name in names])
        problems += misfits
        if not misfits:
            tensors[link] = names
    return tensors, problems


def _kept_offsets(link: Link, kept: Mapping[str, Array]) -> Array:
    """Where the kept elements lie in the link's leaves, laid flat end to end."""
    offsets, start = [], 0
    for name, shape in leaf_shapes(link).items():
        size = math.prod(shape)
        offsets.append(start + (kept[name] if name in kept else np.arange(size)))
        start += size
    return np.concatenate(offsets)


def _positions_in(offsets: Array, wanted: Array) -> Array | None:
    positions = np.minimum(np.searchsorted(offsets, wanted), offsets.size - 1)
    return positions if np.array_equal(offsets[positions], wanted) else None


def _with_zeros(arrays: Sequence[Array | None], shapes: Sequence[Shape]) -> list[Array]:
    """Zeros in place of each `None`, or no arrays at all if there is nothing else."""
    dtypes = [array.dtype for array in arrays if array is not None]
    if not dtypes:
        return []
    pairs = zip(arrays, shapes, strict=True)
    return [np.zeros(shape, dtypes[0]) if array is None else array for array, shape in pairs]


def _unless_refused(function: Callable[..., _Value], *arguments: object) -> _Value | None:
    try:
        return function(*arguments)
    except ValueError:
        return None
