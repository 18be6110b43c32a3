"""How far an array is from one of torch's: in which order, at which places, and what is allowed."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from functrain._core.types import DType, HostArray, Shape
from functrain.parity._measure import as_numbers, root_mean_square

# Models fill masked scores with -1e4, -1e9, the lowest float or -inf. All mean the same.
_MASKED_BELOW = -9e3
_GAP_TO_MASKED = 30
# The names that transformers and torch.nn use, and whether a true element means padding.
_MASK_NAMES = {"attention_mask": False, "key_padding_mask": True, "padding_mask": True}
_FLOAT32_EPS = float(jnp.finfo(jnp.float32).eps)
_LOOSEST = 0.5


def largest(array: HostArray) -> float:
    return float(np.maximum(array.max(), -array.min()))


class Reference:
    """An array to compare with, without its padding, its NaNs and its masked scores."""

    def __init__(self, array: HostArray, padding: HostArray | None = None) -> None:
        self.array = as_numbers(array)
        self.shape = array.shape
        self.padding = padding
        self.masked = _masked_scores(self.array)
        left_out = ~np.isfinite(self.array)
        for places in (padding, self.masked):
            if places is not None:
                left_out = left_out | places
        self.left_out: HostArray | None = left_out if left_out.any() else None
        counted = self.counted(self.array)
        self.typical, self.peak = root_mean_square(counted), largest(counted)

    def counted(self, array: HostArray) -> HostArray:
        """`array` with zeros at the places that are left out."""
        if self.left_out is None:
            return array
        return np.where(self.left_out, 0, array)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it has at most two values, as masks and the results of zeroed layers do."""
        counted = self.counted(self.array)
        at_an_end = (counted == counted.min()) | (counted == counted.max())
        return bool(at_an_end.all()) and (counted.size > 2 or self.peak == 0)

    def difference(self, found: HostArray) -> HostArray:
        with np.errstate(invalid="ignore", over="ignore"):
            return self.counted(np.asarray(as_numbers(found) - self.array))

    def error(self, found: HostArray) -> float:
        """The relative error in the 2-norm or in the largest element, whichever is greater."""
        if self.masked is not None:
            unmasked = self.masked & ~(as_numbers(found) < _MASKED_BELOW / 10)
            if self.padding is not None:
                unmasked &= ~self.padding
            if unmasked.any():
                return math.inf
        difference = self.difference(found)
        worst = largest(difference)
        if not math.isfinite(worst):
            return math.inf
        if self.peak == 0:
            return float(worst > 0)
        return max(root_mean_square(difference) / self.typical, worst / self.peak)

    def worst_pair(self, found: HostArray) -> tuple[float, float]:
        """torch's value and the other one, at the element that differs most."""
        index = np.argmax(np.abs(self.difference(found)))
        return float(self.array.flat[index]), float(found.flat[index])


def _masked_scores(array: HostArray) -> HostArray | None:
    low = np.asarray(array < _MASKED_BELOW)
    if not low.any():
        return None
    others = np.abs(array[~low & np.isfinite(array)])
    ordinary = float(others.max()) if others.size else 1e6
    low = np.asarray(array < min(_MASKED_BELOW, -_GAP_TO_MASKED * ordinary))
    if not low.any():
        return None
    # A fill is one number, give or take the scores that were added to it.
    fills = array[low & np.isfinite(array)]
    if fills.size and _MASKED_BELOW * 1e4 < fills.min() < 2 * fills.max():
        return None
    return low


@dataclass(frozen=True)
class Arrangement:
    """JAX's array, reshaped to `shape` and transposed by `order`, is in torch's order."""

    shape: Shape
    order: tuple[int, ...]

    @classmethod
    def flat(cls, size: int) -> "Arrangement":
        return cls((size,), (0,))

    @property
    def transposes(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    def to_torch(self, array: HostArray, shape: Shape) -> HostArray:
        return array.reshape(self.shape).transpose(self.order).reshape(shape)

    def to_jax(self, array: HostArray, shape: Shape) -> HostArray:
        transposed = array.reshape([self.shape[axis] for axis in self.order])
        return transposed.transpose(inverse(self.order)).reshape(shape)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.argsort(order))


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


def evident_layouts(torch_shape: Shape, jax_shape: Shape) -> list[Arrangement]:
    """The layouts that the two shapes announce. Any other is a mix-up in an input or an output."""
    theirs, ours = squeezed(torch_shape), squeezed(jax_shape)
    if math.prod(theirs) != math.prod(ours):
        return []
    layouts = []
    if _only_merges_axes(theirs, ours) or _only_merges_axes(ours, theirs):
        layouts.append(Arrangement.flat(math.prod(ours)))
    elif sorted(theirs) == sorted(ours):
        layouts.append(Arrangement(ours, _order_by_lengths(theirs, ours)))

    rank = len(jax_shape)
    is_image = rank >= 4 or (rank == 3 and torch_shape != jax_shape)
    if is_image:
        channels_first = (0, rank - 1, *range(1, rank - 1))
        if tuple(jax_shape[axis] for axis in channels_first) == torch_shape:
            layouts.append(Arrangement(jax_shape, channels_first))
    return layouts


def _only_merges_axes(coarse: Shape, fine: Shape) -> bool:
    cuts = set(itertools.accumulate(fine, operator.mul))
    return cuts.issuperset(itertools.accumulate(coarse, operator.mul))


def _order_by_lengths(theirs: Shape, ours: Shape) -> tuple[int, ...]:
    """Axes of equal length keep their order."""
    order: list[int] = []
    for length in theirs:
        order.append(next(a for a, own in enumerate(ours) if own == length and a not in order))
    return tuple(order)


def padding_from_masks(inputs: Mapping[str, HostArray]) -> tuple[str, HostArray] | None:
    """The name of the model's padding mask and the places that it pads, if there is just one."""
    found = []
    for name, array in inputs.items():
        padded = _padded_places(name, array)
        if padded is not None:
            found.append((name, padded))
    return found[0] if len(found) == 1 else None


def _padded_places(name: str, mask: HostArray) -> HostArray | None:
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        return None
    meanings = [true_pads for end, true_pads in _MASK_NAMES.items() if name.endswith(end)]
    if name == "mask":
        meanings = [False, True]
    for true_pads in meanings:
        padded = np.asarray((mask != 0) == true_pads)
        # Each row is one run of tokens, with padding before or after it.
        runs = (np.diff(padded.astype(int), axis=1, prepend=1) == -1).sum(axis=1)
        if not padded.any() or (runs != 1).any():
            continue
        # A bare "mask" may also be a causal one, or mark places to predict.
        is_square = mask.shape[0] == mask.shape[1]
        is_causal = is_square and (~padded == np.tri(len(mask), dtype=bool)).all()
        if name != "mask" or (not padded.any(axis=1).all() and not is_causal):
            return padded
    return None


def axis_of_positions(padded: HostArray, shape: Shape, if_shorter: Shape | None) -> int | None:
    """`if_shorter` is the shape with fewer positions, which tells them from as many classes."""
    for batch_axis, axis in ((0, 1), (1, 0), (0, 2)):
        if len(shape) <= max(axis, 1) or (shape[batch_axis], shape[axis]) != padded.shape:
            continue
        if if_shorter is None:
            return axis if len(shape) > 2 else None
        if shape[axis] not in if_shorter[axis : axis + 1]:
            return axis
    return None


def spread(padded: HostArray | None, shape: Shape, if_shorter: Shape | None) -> HostArray | None:
    """The padded places of an array, at which two correct models may hold anything."""
    axis = None if padded is None else axis_of_positions(padded, shape, if_shorter)
    if padded is None or axis is None:
        return None
    places = (padded.T, padded, padded[:, None])[axis]
    return np.broadcast_to(places.reshape(places.shape + (1,) * (len(shape) - places.ndim)), shape)


@dataclass(frozen=True)
class Rounding:
    """The torch model is run again with each operation's result nudged, to see how errors grow.

    Attributes:
        name: The dtype's.
        eps: The dtype's.
        nudge: The relative change of an element.
        margin: A tolerance is this many times the effect of the nudges.
        floor: The smallest tolerance.
    """

    name: str
    eps: float
    nudge: float
    margin: float
    floor: float

    def tolerance(self, effect: float) -> float:
        return min(max(self.floor, self.margin * effect), _LOOSEST)


FLOAT32 = Rounding("float32", _FLOAT32_EPS, nudge=6 * _FLOAT32_EPS, margin=4, floor=1e-5)
# Constants such as 1 / sqrt(d), and tables in buffers, were rounded to float32 beforehand.
FLOAT64 = Rounding("float64", 2.0**-52, nudge=_FLOAT32_EPS / 6, margin=4, floor=2e-7)


def coarsest_rounding(dtypes: Iterable[DType]) -> Rounding:
    """The rounding of a computation that uses all of these dtypes."""
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    dtype = max(floats, key=lambda own: float(jnp.finfo(own).eps), default=jnp.dtype("float32"))
    eps = float(jnp.finfo(dtype).eps)
    if eps > _FLOAT32_EPS:
        return Rounding(dtype.name, eps, nudge=eps / 2, margin=2.5, floor=4 * eps)
    return FLOAT32 if eps == _FLOAT32_EPS else FLOAT64
