"""Which of a file's leaves fit a template, by name."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from functrain._core.leaves import Leaves, path_name, quoted
from functrain._core.stored_types import stored_name
from functrain._core.types import PyTree
from functrain._io.safetensors_file import Array
from functrain.checkpoint._leaf import StoredLeaf, describe, hides_arrays, narrows
from functrain.checkpoint._tree_checks import one_level

_NUMBERS = {"bool": jnp.bool_, "int": jnp.integer, "float": jnp.floating}


class LeftOut(NamedTuple):
    """What `load_partial` did not load, by leaf name. False if there is nothing.

    Attributes:
        missing: Leaves of the template that the file lacks, with what was expected.
        unused: Leaves of the file that the template lacks, with what was found.
        mismatched: Leaves whose shape or dtype differs, with both, and an optimizer's counts
            that cannot be paired with their parameters.

    >>> print(LeftOut({"ema.w": "float32[2]"}, {}, {}))
    'ema.w': expected float32[2], missing from the file
    """

    missing: dict[str, str]
    unused: dict[str, str]
    mismatched: dict[str, str]

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        lines = []
        for name, expected in self.missing.items():
            lines.append(f"{quoted(name)}: expected {expected}, missing from the file")
        for name, found in self.unused.items():
            lines.append(f"{quoted(name)}: found {found}, missing from the template")
        for name, difference in self.mismatched.items():
            lines.append(f"{quoted(name)}: {difference}")
        return "\n".join(lines) or "nothing was left out"


def compare(saved: Mapping[str, StoredLeaf], template: Mapping[str, Any]) -> LeftOut:
    left_out = LeftOut({}, {}, {})
    # Functions are the template's own business: the file has nothing to give or to lose.
    for name, value in template.items():
        wanted = describe(name, value)
        if hides_arrays(value, wanted):
            left_out.missing[name] = f"the arrays inside a {type(value).__name__}"
        elif name in saved:
            difference = _mismatch(wanted, saved[name])
            if difference:
                left_out.mismatched[name] = difference
        elif wanted.kind != "code":
            left_out.missing[name] = str(wanted)
    for name, leaf in saved.items():
        if name not in template and leaf.kind != "code":
            left_out.unused[name] = str(leaf)
    return left_out


def _mismatch(wanted: StoredLeaf, saved: StoredLeaf) -> str | None:
    if wanted.is_array and saved.is_array:
        fits = (wanted.dtype, wanted.shape) == (saved.dtype, saved.shape)
        if fits and wanted.kind == "jax" and narrows(wanted.dtype):
            return f"{saved} needs jax_enable_x64, or a numpy array in the template"
    else:
        fits = wanted.kind == saved.kind or _traced(wanted, saved) or _traced(saved, wanted)
    return None if fits else f"expected {wanted}, found {saved}"


def _traced(number: StoredLeaf, array: StoredLeaf) -> bool:
    """Whether jit makes such an array of such a number, as of flax's `TrainState.step = 0`."""
    if number.kind not in _NUMBERS or array.kind != "jax" or array.shape:
        return False
    return bool(jnp.issubdtype(jnp.dtype(array.dtype), _NUMBERS[number.kind]))


# For each entry of the template's vector that the file can fill, its position in the file's.
Positions = dict[int, int]


class _Vector(NamedTuple):
    """A field of an optimizer's state or of a window that has one entry for each parameter.

    The entries are in the order of the sorted parameter names. A file does not list those names,
    but the state's other fields, the slots, are trees like the parameters.
    """

    state: str  # How the state's leaf names start.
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
    is_ours = stored_name(type(node)) is not None
    fields = getattr(node, "_fields", ()) if is_ours else ()
    if "has_grad" in fields:
        yield _Vector(state, "has_grad")
    elif fields[:2] == ("count", "step"):
        yield _Vector(state, "step")
    children, _ = one_level(node)
    for key, child in children:
        yield from _vectors(child, (*path, *key))
