"""Weights and their averages, in both directions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from functrain._base.types import HostArray, PyTree
from functrain._frameworks.tensors import on_host
from functrain._mapping.entries import NameMapping
from functrain._mapping.layouts import Layout
from functrain._mapping.translation import Translation
from functrain._numerics.arithmetic import dtype_of, working_dtype
from functrain._numerics.placement import copied_like
from functrain._trees.leaves import refuse, shown
from functrain.interop._tensors import owned


def import_weights(
    state_dict: Mapping[str, Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
) -> PyTree:
    """`like` with the values of a torch `state_dict`: the counterpart of `load_state_dict`.

    Each leaf keeps its dtype and sharding. Names and layouts follow from module types, leaf names
    and `mapping`, never from shapes. With `ties`, the `{alias: source}` map of `tree.tie`, the
    file may hold any of a tied weight's names. Anything unmatched is an error.

    >>> like = {"fc": {"kernel": jnp.zeros((2, 1))}}
    >>> import_weights({"module.fc.weight": np.array([[1.0, 2.0]])}, like)["fc"]["kernel"].tolist()
    [[1.0], [2.0]]
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict of tensors, got {type(state_dict).__name__}")
    translation = Translation(like, mapping, ties)
    found, problems = {}, []
    for written, value in state_dict.items():
        name = translation.unwrapped(str(written))
        if name in found:
            problems.append(f"torch has {name!r} twice, under different wrappers")
        elif translation.is_known(name):
            found[name] = on_host(value)
        elif not (translation.mapping.ignores(name) or name.endswith("num_batches_tracked")):
            hint = ", a dict: is that the state_dict?" if isinstance(value, Mapping) else ""
            problems.append(f"only in torch: {written!r}{hint}")
    values, missing = {}, []
    for name, link in translation.links.items():
        copies = {torch: found[torch] for torch in link.names if torch in found}
        if not copies:
            missing.append(translation.only_ours(name))
        elif problem := _misfit(translation, name, copies):
            problems.append(problem)
        else:
            values[name] = link.layout.from_torch(next(iter(copies.values())))
    refuse("the state_dict does not fit; see interop's mapping", _interleaved(problems, missing))
    return _filled(translation, values | translation.settled)


def export_weights(
    params: PyTree, mapping: NameMapping | None = None, *, ties: Mapping[str, str] | None = None
) -> dict[str, HostArray]:
    """A `state_dict` of numpy arrays: the inverse of `import_weights`.

    >>> export_weights({"fc": {"kernel": jnp.zeros((2, 1))}})["fc.weight"].shape
    (1, 2)
    """
    translation = Translation(params, mapping, ties)
    state_dict: dict[str, HostArray] = {}
    for name, link in translation.links.items():
        if name not in (ties or {}):
            state_dict |= dict.fromkeys(link.names, owned(_in_torch_layout(translation, name)))
    return state_dict


def import_ema(
    state_dict: Mapping[str, Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
) -> PyTree:
    """`import_weights` for an average: a copy of the model, or torch's `AveragedModel`.

    >>> import_ema({"n_averaged": 3, "module.bias": np.ones(1)}, {"bias": jnp.zeros(1)})
    {'bias': Array([1.], dtype=float32)}
    """
    return import_weights(state_dict, like, {"n_averaged": None, **(mapping or {})}, ties=ties)


def export_ema(
    average: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
    n_averaged: int | None = None,
) -> dict[str, HostArray]:
    """`export_weights` for an average. With `n_averaged`, it is an `AveragedModel`'s `state_dict`.

    >>> list(export_ema({"bias": jnp.zeros(1)}, n_averaged=3))
    ['n_averaged', 'module.bias']
    """
    weights = export_weights(average, mapping, ties=ties)
    if n_averaged is None:
        return weights
    wrapped = {f"module.{name}": value for name, value in weights.items()}
    return {"n_averaged": np.array(n_averaged, np.int64), **wrapped}


def import_flat(
    vector: Any, like: PyTree, order: Sequence[str], mapping: NameMapping | None = None
) -> PyTree:
    """`like` with the values of AniGen's flat master, which holds torch's parameters `order`.

    Unlike `precision.unflatten`, it translates names and layouts. Leaves not in `order` stay.

    >>> import_flat(np.arange(4.0), {"kernel": jnp.zeros((2, 2))}, ["weight"])["kernel"].tolist()
    [[0.0, 2.0], [1.0, 3.0]]
    """
    translation = Translation(like, mapping)
    pieces = translation.split(on_host(vector), translation.torch_order(order, ()), "vector")
    values = {}
    for name, piece in zip(translation.ordered(order, ()), pieces.values(), strict=True):
        values[name] = translation.links[name].layout.from_torch(piece)
    return _filled(translation, values)


def export_flat(
    params: PyTree, order: Sequence[str], mapping: NameMapping | None = None
) -> HostArray:
    """AniGen's flat master for torch's parameters `order`: the inverse of `import_flat`.

    >>> export_flat({"kernel": jnp.array([[0.0, 2.0], [1.0, 3.0]])}, ["weight"]).tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    translation = Translation(params, mapping)
    pieces = (_in_torch_layout(translation, name) for name in translation.ordered(order, ()))
    return np.concatenate([piece.astype(working_dtype(piece)).ravel() for piece in pieces])


def resolve_mapping(
    like: PyTree, mapping: NameMapping | None = None
) -> dict[str, tuple[str, Layout]]:
    """The mapping that `like` ends up with, leaf by leaf.

    Take it from a module to use on trees that have lost the module's types, such as `nnx.State`.

    >>> {torch: ours for torch, (ours, _) in resolve_mapping({"fc": {"scale": 1.0}}).items()}
    {'fc.weight': 'fc.scale'}
    """
    links = Translation(like, mapping).links
    return {torch: (ours, link.layout) for ours, link in links.items() for torch in link.names}


def _in_torch_layout(translation: Translation, name: str) -> HostArray:
    leaf = translation.leaves[name]
    values = np.asarray(leaf, getattr(leaf, "dtype", dtype_of(leaf)))
    return np.asarray(translation.links[name].layout.to_torch(values))


def _filled(translation: Translation, values: Mapping[str, Any]) -> PyTree:
    leaves = translation.leaves
    return leaves.merge({name: copied_like(value, leaves[name]) for name, value in values.items()})


def _misfit(translation: Translation, name: str, copies: Mapping[str, HostArray]) -> str | None:
    (first, value), *others = copies.items()
    for other, copy in others:
        if not np.array_equal(value, copy, equal_nan=True):
            return f"{first!r} and {other!r} are tied, but their values differ"
    if value.shape != (expected := translation.torch_shape(name)):
        return f"{first!r}: expected shape {expected} for {shown(name)}, found {value.shape}"
    dtype = dtype_of(translation.leaves[name])
    if jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(value.dtype, jnp.floating):
        if jnp.finfo(dtype).maxexp >= jnp.finfo(value.dtype).maxexp:
            return None
        with np.errstate(over="ignore"):
            fits = np.array_equal(np.isfinite(value.astype(dtype)), np.isfinite(value))
    else:
        fits = value.dtype.kind in "biuf" and np.array_equal(value.astype(dtype), value)
    return None if fits else f"{first!r}: its {value.dtype} values do not fit in {dtype}"


def _interleaved(first: list[str], second: list[str]) -> list[str]:
    """Both lists in turns, so that an error which is cut short still shows both sides."""
    shared = min(len(first), len(second))
    pairs = zip(first, second, strict=False)
    return [line for pair in pairs for line in pair] + first[shared:] + second[shared:]
