"""Weights, in both directions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functrain._core.arithmetic import dtype_of, working_dtype
from functrain._core.leaves import refuse
from functrain._core.placement import copies_like
from functrain._core.tensors import on_host
from functrain._core.transfer import sharding_of
from functrain._core.types import HostArray, PyTree
from functrain._io.streaming import Deferred, to_host
from functrain._mapping.entries import NameMapping, ResolvedMapping
from functrain._mapping.packing import deferred_leaf
from functrain._mapping.suggestions import suggest_entries
from functrain._mapping.translation import Translation
from functrain.checkpoint import LeftOut
from functrain.interop._matching import Matching, match, target_dtype, tensor_shapes
from functrain.interop._tensors import owned


def import_weights(
    state_dict: Mapping[str, Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
) -> PyTree:
    """`like` with the values of a torch `state_dict`: the counterpart of `load_state_dict`.

    Anything unmatched is an error, which suggests entries for `mapping`. To load only what fits,
    use `import_partial`.

    Args:
        state_dict: torch's tensors, or numpy arrays, by name.
        like: The tree to fill. Each leaf keeps its dtype and sharding, and may be a
            `jax.ShapeDtypeStruct`.
        mapping: From torch's names to ours, where the defaults do not fit. It can rename, give
            layouts, stack layers with `#`, and join or split tensors with `+`.
        ties: The `{alias: source}` map of `tree.tie`. The file may hold any of a tie's names.

    >>> like = {"fc": {"kernel": jnp.zeros((2, 1))}}
    >>> import_weights({"module.fc.weight": np.array([[1.0, 2.0]])}, like)["fc"]["kernel"].tolist()
    [[1.0], [2.0]]
    """
    return import_strictly(state_dict, Translation(like, mapping, ties))


def import_strictly(
    state_dict: Mapping[str, Any], translation: Translation, *, needs_every_leaf: bool = True
) -> PyTree:
    matching = match_strictly(state_dict, translation, needs_every_leaf=needs_every_leaf)
    return filled_tree(translation, values_for_leaves(matching, translation))


def match_strictly(
    state_dict: Mapping[str, Any],
    translation: Translation,
    *,
    needs_every_leaf: bool,
    wide: Collection[str] = (),
) -> Matching:
    matching = match(state_dict, translation, obey_none=False, wide=wide)
    if not needs_every_leaf:
        matching.missing.clear()
    _refuse_leftovers(matching, translation)
    if matching.overruled:
        name, key = next(iter(matching.overruled.items()))
        raise ValueError(
            f"mapping[{key!r}] is None, but {name!r} has a leaf here, which would get no values. "
            "Remove the entry, or use interop.import_partial."
        )
    return matching


def import_partial(
    state_dict: Mapping[str, Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
) -> tuple[PyTree, LeftOut]:
    """Import the tensors that fit `like`, keep its own for the rest, and say what was left out.

    It is for a file of adapters, or a model with a new head. A leaf is loaded whole or not at
    all, also if it is a stack. The report has our names for `missing` and `mismatched` leaves,
    and torch's for `unused` tensors.

    Args:
        state_dict: torch's tensors, or numpy arrays, by name.
        like: The tree to fill, with the values to keep.
        mapping: As for `import_weights`. Here `None` also leaves out tensors that would fit.
        ties: As for `import_weights`.

    >>> saved = {"body.bias": np.ones(2), "head.bias": np.ones(10)}
    >>> like = {"body": {"bias": jnp.zeros(2)}, "head": {"bias": jnp.zeros(3)}}
    >>> params, left_out = import_partial(saved, like)
    >>> params["body"]["bias"].tolist(), list(left_out.mismatched)
    ([1.0, 1.0], ['head.bias'])
    """
    translation = Translation(like, mapping, ties)
    matching = match(state_dict, translation, obey_none=True)
    refuse("the state_dict has these twice, under different wrappers", matching.repeated)
    left_out = LeftOut({}, {}, {})
    for link in matching.missing:
        for name in link.leaves:
            left_out.missing[name] = _described(translation.leaves[name])
    for name, value in matching.unused.items():
        left_out.unused[name] = _described(value)
    for link, problems in matching.mismatched.items():
        for name in link.leaves:  # the report starts each line with the name
            problem = problems[0].removeprefix(f"{name!r}: ").replace(f" for {name!r},", ",")
            left_out.mismatched[name] = problem
    return filled_tree(translation, values_for_leaves(matching, translation)), left_out


def export_weights(
    params: PyTree, mapping: NameMapping | None = None, *, ties: Mapping[str, str] | None = None
) -> dict[str, HostArray]:
    """A `state_dict` of numpy arrays: the inverse of `import_weights`.

    Args:
        params: The weights, and any buffers.
        mapping: As for `import_weights`. If it joins several of torch's tensors into one leaf,
            `resolve_mapping` must have told it their sizes.
        ties: As for `import_weights`. The result has each of a tie's names.

    >>> export_weights({"fc": {"kernel": jnp.zeros((2, 1))}})["fc.weight"].shape
    (1, 2)
    """
    translation = Translation(params, mapping, ties)
    state_dict: dict[str, HostArray] = {}
    for link in translation.links_of(translation.without_aliases(translation.links)):
        tensors = translation.to_torch(_on_host(translation, link.leaves))
        for names in link.tensors:
            state_dict |= dict.fromkeys(names, owned(tensors[names[0]]))
    return state_dict


def import_flat(
    vector: Any, like: PyTree, order: Sequence[str], mapping: NameMapping | None = None
) -> PyTree:
    """`like` with the values of one flat vector of torch's weights.

    Unlike `precision.unflatten`, it translates names and layouts.

    Args:
        vector: The flat master.
        like: The tree to fill. Leaves that are not in `order` stay.
        order: torch's names for the parameters that the vector holds, in its order.
        mapping: As for `export_weights`, since a flat vector tells no sizes.

    >>> import_flat(np.arange(4.0), {"kernel": jnp.zeros((2, 2))}, ["weight"])["kernel"].tolist()
    [[0.0, 2.0], [1.0, 3.0]]
    """
    translation = Translation(like, mapping)
    tensors = translation.split(on_host(vector), translation.torch_order(order, ()), "vector")
    values = translation.from_torch(tensors)
    return filled_tree(
        translation, {n: (value, translation.leaves[n]) for n, value in values.items()}
    )


def export_flat(
    params: PyTree, order: Sequence[str], mapping: NameMapping | None = None
) -> HostArray:
    """The weights as one flat vector in torch's layouts: the inverse of `import_flat`.

    Args:
        params: The weights.
        order: torch's names for the parameters that the vector is to hold, in its order.
        mapping: As for `export_weights`.

    >>> export_flat({"kernel": jnp.array([[0.0, 2.0], [1.0, 3.0]])}, ["weight"]).tolist()
    [0.0, 1.0, 2.0, 3.0]
    """
    translation = Translation(params, mapping)
    names = translation.torch_order(order, ())
    leaves = {leaf for name in names for leaf in translation.leaves_of(name)}
    tensors = translation.to_torch(_on_host(translation, leaves))
    pieces = [tensors[name] for name in names]
    return np.concatenate([piece.astype(working_dtype(piece)).ravel() for piece in pieces])


def resolve_mapping(
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    state_dict: Mapping[str, Any] | None = None,
    ties: Mapping[str, str] | None = None,
) -> ResolvedMapping:
    """The mapping that `like` ends up with, leaf by leaf, to use in place of `mapping`.

    It remembers the types of the modules in `like`, for trees that have lost them, such as an
    `nnx.State`. It also serves a part of `like`, and keeps the effect of `None` entries and ties.
    `|` adds entries to it, and its `names` has our names by torch's.

    Args:
        like: The model, or a tree with its shapes.
        mapping: As for `import_weights`.
        state_dict: torch's weights, of which only the shapes are read. They tell the sizes of the
            parts that `+` joins, which an export, Muon and Adafactor cannot know otherwise.
        ties: As for `import_weights`.

    >>> resolve_mapping({"fc": {"scale": 1.0}}).names
    {'fc.weight': 'fc.scale'}
    >>> like, saved = {"kv": jnp.arange(3.0)}, {"k": np.zeros(1), "v": np.zeros(2)}
    >>> export_weights(like, resolve_mapping(like, {"k + v": "kv"}, state_dict=saved))["v"]
    array([1., 2.], dtype=float32)
    """
    translation = Translation(like, mapping, ties)
    if state_dict is not None:
        shapes = tensor_shapes(state_dict, translation)
        translation.learn(shapes)
        _refuse_unfitting_parts(translation, shapes)
    return translation.resolved()


def _refuse_unfitting_parts(translation: Translation, shapes: Mapping[str, Any]) -> None:
    problems = []
    for link in translation.links_of(translation.links):
        names = link.first_names
        if link.packing.lacks_sizes and all(name in shapes for name in names):
            problems += link.shape_problems(names, [shapes[name] for name in names])
    refuse("the state_dict does not fit the mapping", problems)


def _refuse_leftovers(matching: Matching, translation: Translation) -> None:
    problems = [f"torch has {name!r} twice, under different wrappers" for name in matching.repeated]
    for name, value in matching.unused.items():
        hint = ", a dict: is that the state_dict?" if isinstance(value, Mapping) else ""
        problems.append(f"only in torch: {name!r}{hint}")
    for lines in matching.mismatched.values():
        problems += lines
    missing = [translation.only_ours(name) for link in matching.missing for name in link.leaves]
    try:
        refuse("the state_dict does not fit", _interleaved(problems, missing))
    except ValueError as error:
        advice = _suggestion(matching, translation)
        advice.append("interop.import_partial loads only what fits, as for adapters or a new head.")
        raise ValueError("\n".join([str(error), *advice])) from None


def _suggestion(matching: Matching, translation: Translation) -> list[str]:
    unsettled = [*matching.missing, *matching.mismatched]
    tensors = tensor_shapes(matching.unused, translation) | matching.misfit_shapes
    entries = suggest_entries(translation, unsettled, tensors)
    if not entries:
        return []
    lines = [
        "These entries for mapping would fit, in place of any that name the same leaves. They "
        "follow from shapes and similar names, so check them:",
        "  {",
        *(f"    {torch!r}: {ours!r}," for torch, ours in entries.items()),
        "  }",
    ]
    if any(isinstance(ours, tuple) for ours in entries.values()):
        lines.append("A square matrix fits in any layout, so others of its kind may need one too.")
    return lines


def values_for_leaves(
    matching: Matching, translation: Translation, wide: Collection[str] = ()
) -> dict[str, tuple[Deferred, jax.ShapeDtypeStruct]]:
    """For each leaf that the file fills, its values, and the form in which they are to lie."""
    pairs = {}
    for link, tensors in matching.fitting.items():
        for number, name in enumerate(link.leaves):
            dtype = target_dtype(translation, name, wide)
            values = deferred_leaf(link.packing, tensors, number, dtype)
            sharding = sharding_of(translation.leaves[name])
            pairs[name] = values, jax.ShapeDtypeStruct(values.shape, dtype, sharding=sharding)
    return pairs


def filled_tree(
    translation: Translation,
    pairs: Mapping[str, tuple[Any, Any]],
    activity: str = "loading the weights",
) -> PyTree:
    """The tree with these values. Statistics among them are marked as ready for use."""
    leaves, flags = translation.leaves, translation.linker.statistics.flags
    ready = [flags[name] for name in pairs if name in flags]
    settled = {flag: (translation.settled[flag], leaves[flag]) for flag in ready}
    return leaves.merge(copies_like({**pairs, **settled}, activity))


def _on_host(translation: Translation, names: Iterable[str]) -> dict[str, HostArray]:
    leaves = {name: translation.leaves[name] for name in names}
    return {
        name: np.asarray(to_host(leaf), getattr(leaf, "dtype", dtype_of(leaf)))
        for name, leaf in leaves.items()
    }


def _described(value: Any) -> str:
    if not hasattr(value, "shape"):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')}[{','.join(map(str, value.shape))}]"


def _interleaved(first: list[str], second: list[str]) -> list[str]:
    """Both lists in turns, so that an error which is cut short still shows both sides."""
    shared = min(len(first), len(second))
    pairs = zip(first, second, strict=False)
    return [line for pair in pairs for line in pair] + first[shared:] + second[shared:]
