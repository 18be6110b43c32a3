"""Vectors in optimizer state with one entry for each parameter, which a partial load must pair.

Their entries are in the order of the sorted parameter names. A file does not list those names,
but the state's other fields, the slots, are trees like the parameters.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath

from functrain._core.leaves import Leaves, path_name
from functrain._core.stored_types import stored_name
from functrain._core.types import PyTree
from functrain._io.safetensors_file import Array
from functrain.checkpoint._leaf import StoredLeaf
from functrain.checkpoint._match import LeftOut
from functrain.checkpoint._tree_checks import one_level

# For each entry of the template's vector that the file can fill, its position in the file's.
Positions = dict[int, int]


class _Vector(NamedTuple):
    """`state` starts the leaf names of the optimizer state that has the vector as `field`."""

    state: str
    field: str

    def slots(self, leaf_names: Iterable[str]) -> dict[str, list[str]]:
        """The leaf names of the state's slots, by the name of their parameter."""
        slots: dict[str, list[str]] = {}
        for name in leaf_names:
            if not name.startswith(self.state):
                continue
            field, _, parameter = name.removeprefix(self.state).partition(".")
            if self.field == "has_grad":
                is_slot = field == "grad_sum"
            else:
                is_slot = field not in ("count", "step")
            if is_slot:
                slots.setdefault(parameter, []).append(name)
        return slots


def pair_vectors(
    like: PyTree, template: Leaves, stored: Mapping[str, StoredLeaf], left_out: LeftOut
) -> tuple[dict[str, Positions], LeftOut]:
    """The vectors to load entry by entry, and `left_out` with those that cannot be loaded."""
    paired: dict[str, Positions] = {}
    mismatched = dict(left_out.mismatched)
    not_loaded = left_out.missing.keys() | left_out.mismatched.keys()
    for vector in _vectors(like, ()):
        name = vector.state + vector.field
        if name not in template or name not in stored:
            continue
        if stored[name].dtype != str(getattr(template[name], "dtype", None)):
            continue
        wanted, found = vector.slots(template), vector.slots(stored)
        # Without slots there are no names. Two sets of one size differ in both directions.
        if not wanted and not found and not (left_out.missing and left_out.unused):
            continue
        positions = {}
        if template[name].shape == (len(wanted),) and stored[name].shape == (len(found),):
            positions = _positions(wanted, found, not_loaded)
        if positions:
            paired[name] = positions
            mismatched.pop(name, None)
        else:
            reason = "has an entry for each parameter, and the file's cannot be paired by name"
            mismatched.setdefault(name, reason)
    return paired, left_out._replace(mismatched=mismatched)


def merge_vector(template: Array | jax.Array, stored: Array, positions: Positions) -> Array:
    """The template's vector with the file's entries. One without values counts as a fresh one."""
    is_donated = isinstance(template, jax.Array) and template.is_deleted()
    if is_donated or isinstance(template, jax.ShapeDtypeStruct):
        merged = np.zeros(template.shape, template.dtype)
    else:
        merged = np.array(template)
    merged[list(positions)] = stored[list(positions.values())]
    return merged


def _positions(
    wanted: Mapping[str, list[str]], found: Iterable[str], not_loaded: set[str]
) -> Positions:
    stored_at = {parameter: position for position, parameter in enumerate(sorted(found))}
    positions = {}
    for position, parameter in enumerate(sorted(wanted)):
        # A count goes with its slots: fresh moments under an old count would miss bias correction.
        if not not_loaded.issuperset(wanted[parameter]):
            positions[position] = stored_at[parameter]
    return positions


def _vectors(node: PyTree, path: KeyPath[object]) -> Iterator[_Vector]:
    if not jax.tree_util.is_tree_node(type(node)):
        return
    state = f"{path_name(path)}." if path else ""
    class_name = stored_name(type(node))
    if class_name == "AccumulateState":
        yield _Vector(state, "has_grad")
    elif class_name and getattr(node, "_fields", ())[:2] == ("count", "step"):
        yield _Vector(state, "step")
    children, _ = one_level(node)
    for key, child in children:
        yield from _vectors(child, (*path, *key))
