"""Which of a file's leaves fit a template, by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from functrain._core.leaves import quoted
from functrain.checkpoint._leaf import StoredLeaf, describe, hides_arrays, narrows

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
