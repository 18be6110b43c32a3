"""Which elements a sampled trace keeps, and what a rule needs beyond them.

They are chosen in torch's tensor, from its shape alone. A JAX side finds them through its mapping.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from functrain._core.types import Shape
from functrain._mapping.link import Link
from functrain._mapping.packing import Packing
from functrain.interop.classes.optimizers import OPTIMIZERS
from functrain.parity._measure import norm
from functrain.parity._trace import Array, Options, Step

_GOLDEN = (math.sqrt(5) - 1) / 2
_WHOLE_TENSORS = 2
_BUFFER_SIZE = 2**16


@functools.lru_cache(maxsize=256)
def sampled_indices(shape: Shape, count: int) -> Array:
    """At most `count` flat indices in rising order. A smaller count gives a subset of them.

    A matrix and its transpose get the same elements, so that needs no mapping to be known.
    """
    size = math.prod(shape)
    if len(shape) != 2 or shape[0] > shape[1]:
        return np.sort(_scattered(size, count))
    is_square = shape[0] == shape[1]
    columns, rows = np.divmod(_scattered(size, count // 2 if is_square else count), shape[0])
    if is_square:
        rows, columns = np.append(rows, columns), np.append(columns, rows)
    return np.unique(rows * shape[1] + columns)


def _scattered(size: int, count: int) -> Array:
    """Strides of the golden ratio spread evenly over rows, and visit every column in turn."""
    stride = max(1, round(size * _GOLDEN))
    while math.gcd(stride, size) != 1:
        stride += 1
    return np.array([k * stride % size for k in range(max(count, 1))], np.int64)


def elements_to_keep(
    shapes: Mapping[str, Shape], count: int, whole: Iterable[str]
) -> dict[str, Array]:
    """For each tensor that is not kept whole, the indices of its sample."""
    kept_whole = set(whole)
    elements = {}
    for name, shape in shapes.items():
        if math.prod(shape) > count and name not in kept_whole:
            elements[name] = sampled_indices(shape, count)
    return elements


def needs_whole_leaves(options: Mapping[str, object]) -> bool:
    """Whether, in a recorded rule that we have, an element's update depends on other elements."""
    rule = options.get("rule")
    return isinstance(rule, str) and (bool(options.get("caution")) or _is_always_whole(rule))


@functools.cache
def _is_always_whole(rule: str) -> bool:
    return OPTIMIZERS[rule].rule.whole_tensor or OPTIMIZERS[rule].rule.sparse_rows


def a_few_to_keep_whole(shapes: Mapping[str, Shape], count: int) -> list[str]:
    """Among the tensors of one rule that needs whole leaves: the smallest, one of each shape."""

    def rank(name: str) -> tuple[bool, int, list[int], str]:
        return len(shapes[name]) < 2, math.prod(shapes[name]), sorted(shapes[name]), name

    by_shape: dict[Shape, str] = {}
    for name in sorted(shapes, key=rank):
        if math.prod(shapes[name]) > count:
            by_shape.setdefault(tuple(sorted(shapes[name])), name)
    return list(by_shape.values())[:_WHOLE_TENSORS]


def leaf_shapes(link: Link) -> dict[str, Shape]:
    packing = link.packing
    pairs = zip(link.leaves, packing.shapes, strict=True)
    return {name: (*packing.stack, *shape) for name, shape in pairs}


def locate(link: Link, indices: Sequence[Array | None]) -> list[Array]:
    """Where some elements of each of the link's tensors lie in its leaves, laid flat end to end.

    `None` stands for all elements of a tensor.
    """
    packing = link.checked_packing()
    layer_sizes = np.array([math.prod(shape) for shape in packing.shapes])
    starts = (np.cumsum(layer_sizes) - layer_sizes) * math.prod(packing.stack)
    in_a_layer: dict[tuple[int, bool], tuple[Array, Array]] = {}  # all layers are alike
    offsets = []
    for number, wanted in enumerate(indices):
        layer, part = divmod(number, packing.parts)
        key = part, wanted is None
        if key not in in_a_layer:
            in_a_layer[key] = _locate_in_layer(packing, part, wanted)
        leaf, within = in_a_layer[key]
        offsets.append(starts[leaf] + layer * layer_sizes[leaf] + within)
    return offsets


def _locate_in_layer(packing: Packing, part: int, indices: Array | None) -> tuple[Array, Array]:
    """For each element, the number of its leaf, and its flat index in one layer of that leaf."""

    def moved_along(labels: Iterable[Array | int]) -> Array:
        # Broadcast labels take no memory, and most layouts only make views of them.
        arrays = list(map(np.broadcast_to, labels, packing.shapes))
        tensor = packing.layer_to_torch(arrays)[part]
        return np.ravel(tensor) if indices is None else np.asarray(tensor.flat[indices])

    leaf = moved_along(range(len(packing.shapes)))
    within = np.zeros_like(leaf)
    for axis in range(max(map(len, packing.shapes))):
        within = within + moved_along(_offsets_along(shape, axis) for shape in packing.shapes)
    return leaf, within


def _offsets_along(shape: Shape, axis: int) -> Array | int:
    """What each place on `axis` adds to a flat index."""
    if axis >= len(shape):
        return 0
    later = shape[axis + 1 :]
    return np.arange(shape[axis]).reshape(-1, *[1] * len(later)) * math.prod(later)


def elements_of_leaves(link: Link, indices: Sequence[Array | None]) -> dict[str, Array]:
    """For each of the link's leaves that is not kept whole, where its tensors' samples lie."""
    if all(one is None for one in indices):
        return {}
    offsets = np.concatenate(locate(link, indices))
    elements, start = {}, 0
    for name, shape in leaf_shapes(link).items():
        size = math.prod(shape)
        own = offsets[(start <= offsets) & (offsets < start + size)] - start
        if own.size < size:
            elements[name] = np.sort(own) if own.size else np.zeros(1, np.int64)
        start += size
    return elements


def stored_shapes(shapes: Mapping[str, Shape], elements: Mapping[str, Array]) -> dict[str, Shape]:
    """A sampled array is stored as a vector."""
    return {name: elements[name].shape if name in elements else shapes[name] for name in shapes}


def positions_among_kept(
    link: Link, kept: Mapping[str, Array], indices: Sequence[Array | None]
) -> list[Array]:
    """As `locate`, in leaves that hold only the elements `kept`. One that they lack is at -1."""
    if kept.keys().isdisjoint(link.leaves):
        return locate(link, indices)
    of_leaves, start = [], 0
    for name, shape in leaf_shapes(link).items():
        of_leaves.append(start + (kept[name] if name in kept else np.arange(math.prod(shape))))
        start += math.prod(shape)
    offsets, positions = np.concatenate(of_leaves), []
    for wanted in locate(link, indices):
        nearest = np.minimum(np.searchsorted(offsets, wanted), offsets.size - 1)
        positions.append(np.where(offsets[nearest] == wanted, nearest, -1))
    return positions


class SamplePacking(NamedTuple):
    """Does for samples what a link's `Packing` does for whole arrays."""

    positions: list[Array]
    leaf_shapes: list[Shape]
    tensor_shapes: list[Shape]

    def to_torch(self, leaves: Sequence[Array]) -> list[Array]:
        flat = np.concatenate([np.ravel(leaf) for leaf in leaves])
        return list(map(np.reshape, map(flat.take, self.positions), self.tensor_shapes))

    def from_torch(self, tensors: Sequence[Array]) -> list[Array]:
        ends = np.cumsum([math.prod(shape) for shape in self.leaf_shapes])
        flat = np.zeros(ends[-1], tensors[0].dtype)
        for positions, tensor in zip(self.positions, tensors, strict=True):
            flat[positions] = np.ravel(tensor)
        return list(map(np.reshape, np.split(flat, ends[:-1]), self.leaf_shapes))


def buffers_to_keep(shapes: Mapping[str, Shape], count: int | None) -> list[str]:
    """A sampled trace keeps buffers whole, but leaves out large ones, such as tables."""
    if count is None:
        return list(shapes)
    return [name for name, shape in shapes.items() if math.prod(shape) <= max(count, _BUFFER_SIZE)]


def clips_itself(options: Options) -> bool:
    return options.get("rule") == "lamb" and options.get("max_grad_norm") is not None


def clipping_leaves(step: Step) -> list[str]:
    return [name for name, options in step.options.items() if clips_itself(options)]


def recorded_norm(step: Step, name: str) -> float:
    """The norm that the rule of the leaf `name` was given."""
    if "grad_norm" in step.options[name]:
        return float(step.options[name]["grad_norm"])
    norms = []
    for other in clipping_leaves(step):
        norms.append(step.grad_norms.get(other, norm_of_elements(step, [other])))
    return math.hypot(*norms)


def norm_of_elements(step: Step, names: Iterable[str]) -> float:
    """Of those elements of the leaves' gradients that `step` holds."""
    grads = [step.grads.get(name) for name in names]
    return math.hypot(*(norm(grad) for grad in grads if grad is not None))
