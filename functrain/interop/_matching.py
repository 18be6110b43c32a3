"""Which tensors of a `state_dict` fill which leaves, and what is left over on each side."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import dtype_of, working_dtype
from functrain._core.selectors import listed
from functrain._core.tensors import on_host
from functrain._core.transfer import release
from functrain._core.types import DType, HostArray, Shape
from functrain._io.streaming import Deferred, unless_deferred
from functrain._mapping.link import Link
from functrain._mapping.translation import Translation
from functrain.interop._tensors import memory_of

Tensor: TypeAlias = HostArray | Deferred

_VALUES_AT_ONCE = 1 << 20


@dataclass
class Matching:
    fitting: dict[Link, list[Tensor]] = field(default_factory=dict)
    """The tensors of each link that the file can fill."""
    missing: list[Link] = field(default_factory=list)
    mismatched: dict[Link, list[str]] = field(default_factory=dict)
    misfit_shapes: dict[str, Shape] = field(default_factory=dict)
    """The tensors that the mismatched links found."""
    unused: dict[str, Any] = field(default_factory=dict)
    """The entries of the file that no leaf takes, under the names that they have there."""
    repeated: list[str] = field(default_factory=list)
    """The names that the file has twice, under different wrappers."""
    overruled: dict[str, str] = field(default_factory=dict)
    """The tensors that a leaf takes although the mapping says `None`, with that entry's key."""


def match(
    state_dict: Mapping[str, Any],
    translation: Translation,
    *,
    obey_none: bool,
    wide: Collection[str] = (),
) -> Matching:
    """With `obey_none`, a `None` in the mapping also drops the tensors that a leaf would take.

    The leaves in `wide` are to be filled in at least float32, whatever their dtype is now.
    """
    check_state_dict(state_dict)
    matching = Matching()
    found: dict[str, Tensor] = {}
    for written, value in state_dict.items():
        name = translation.unwrapped(str(written))
        ignoring = translation.mapping.ignoring(name)
        if name in found:
            matching.repeated.append(name)
        elif translation.is_known(name):
            # An entry that covers every name can only mean those that no leaf takes.
            keys = [key for key in ignoring if key.strip("*.")]
            if keys:
                matching.overruled[name] = keys[0]
            if not (keys and obey_none):
                found[name] = unless_deferred(on_host, value)
        elif not (ignoring or name.endswith("num_batches_tracked")):
            matching.unused[written] = value
    translation.learn({name: tensor.shape for name, tensor in found.items()})
    for link in translation.links_of(translation.links):
        _match_link(link, found, translation, matching, wide)
    return matching


def target_dtype(translation: Translation, name: str, wide: Collection[str]) -> DType:
    leaf = translation.leaves[name]
    return working_dtype(leaf) if name in wide else dtype_of(leaf)


def check_state_dict(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict of tensors, got {type(state_dict).__name__}")


def tensor_shapes(state_dict: Mapping[str, Any], translation: Translation) -> dict[str, Shape]:
    """The shape of each entry that has one, under its name without wrappers."""
    check_state_dict(state_dict)
    shapes = {}
    for written, value in state_dict.items():
        if hasattr(value, "shape"):
            shapes[translation.unwrapped(str(written))] = tuple(value.shape)
    return shapes


def _match_link(
    link: Link,
    found: Mapping[str, Tensor],
    translation: Translation,
    matching: Matching,
    wide: Collection[str],
) -> None:
    names, absent, problems = [], [], []
    for all_names in link.tensors:
        held = [name for name in all_names if name in found]
        if not held:
            absent.append(all_names[0])
            continue
        names.append(held[0])
        for other in held[1:]:
            if not _are_equal(found[held[0]], found[other]):
                problems.append(f"{held[0]!r} and {other!r} are tied, but their values differ")
    if not names:
        matching.missing.append(link)
        return
    if absent:
        lacking = listed([repr(name) for name in absent], most=1)
        problems.append(
            f"{link.our_label} is made of {link.torch_label}, but torch lacks {lacking}"
        )
    tensors = [found[name] for name in names]
    problems = problems or link.shape_problems(names, [tensor.shape for tensor in tensors])
    for dtype in {target_dtype(translation, leaf, wide) for leaf in link.leaves}:
        for name in names:
            if not problems and not _values_fit(found[name], dtype):
                problems.append(f"{name!r}: its {found[name].dtype} values do not fit in {dtype}")
    if problems:
        matching.mismatched[link] = problems
        matching.misfit_shapes |= {name: found[name].shape for name in names}
    else:
        matching.fitting[link] = tensors


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if memory_of(first) == memory_of(second):  # as torch.save stores a tie
        return True
    return first.shape == second.shape and all(
        np.array_equal(one, other, equal_nan=True)
        for one, other in zip(_pieces(first), _pieces(second), strict=True)
    )


def _values_fit(tensor: Tensor, dtype: DType) -> bool:
    if not (jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(tensor.dtype, jnp.floating)):
        if tensor.dtype.kind not in "biuf":
            return False
        return all(np.array_equal(piece.astype(dtype), piece) for piece in _pieces(tensor))
    if jnp.finfo(dtype).maxexp >= jnp.finfo(tensor.dtype).maxexp:
        return True
    with np.errstate(over="ignore"):
        return all(
            np.array_equal(np.isfinite(piece.astype(dtype)), np.isfinite(piece))
            for piece in _pieces(tensor)
        )


def _pieces(tensor: Tensor) -> Iterator[HostArray]:
    """A few rows at a time, so that a check of the values holds little memory."""
    values = np.asarray(tensor)
    if not values.ndim:
        yield values
        return
    count = max(1, _VALUES_AT_ONCE * len(values) // max(1, values.size))
    for start in range(0, len(values), count):
        yield values[start : start + count]
    release(values)
