"""Which of a file's leaves fit a template, by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from functrain._core.leaves import shown
from functrain.checkpoint._leaf import Leaf, describe, narrows

_NUMBERS = {"bool": jnp.bool_, "int": jnp.integer, "float": jnp.floating}


class LeftOut(NamedTuple):
    """What `load_partial` did not load, by leaf name. False if there is nothing.

    Attributes:
        missing: Leaves of the template that the file lacks, with what was expected.
        unused: Leaves of the file that the template lacks, with what was found.
        mismatched: Leaves whose shape or dtype differs, with both.

    >>> print(LeftOut({"ema.w": "float32[2]"}, {}, {}))
    'ema.w': expected float32[2], missing from the file
    """

    missing: dict[str, str]
    unused: dict[str, str]
    mismatched: dict[str, str]

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        lines = [
            *(f"{shown(n)}: expected {x}, missing from the file" for n, x in self.missing.items()),
            *(f"{shown(n)}: found {x}, missing from the template" for n, x in self.unused.items()),
            *(f"{shown(n)}: {x}" for n, x in self.mismatched.items()),
        ]
        return "\n".join(lines) or "nothing was left out"


def compare(saved: Mapping[str, Leaf], template: Mapping[str, Any]) -> LeftOut:
    wanted = {name: describe(name, value) for name, value in template.items()}
    # Functions are the template's own business: the file has nothing to give or to lose.
    return LeftOut(
        {n: str(leaf) for n, leaf in wanted.items() if n not in saved and leaf.kind != "code"},
        {n: str(leaf) for n, leaf in saved.items() if n not in wanted and leaf.kind != "code"},
        {n: why for n in wanted if n in saved and (why := _mismatch(wanted[n], saved[n]))},
    )


def _mismatch(wanted: Leaf, saved: Leaf) -> str | None:
    if wanted.is_array and saved.is_array:
        fits = (wanted.dtype, wanted.shape) == (saved.dtype, saved.shape)
        if fits and wanted.kind == "jax" and narrows(wanted.dtype):
            return f"{saved} needs jax_enable_x64, or a numpy array in the template"
    else:
        fits = wanted.kind == saved.kind or _traced(wanted, saved) or _traced(saved, wanted)
    return None if fits else f"expected {wanted}, found {saved}"


def _traced(number: Leaf, array: Leaf) -> bool:
    """Whether jit makes such an array of such a number, as of flax's `TrainState.step = 0`."""
    if number.kind not in _NUMBERS or array.kind != "jax" or array.shape:
        return False
    return bool(jnp.issubdtype(jnp.dtype(array.dtype), _NUMBERS[number.kind]))
