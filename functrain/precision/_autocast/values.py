"""A value of the float32 program, with what autocast knows about it."""

import enum
import math
import typing
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

FLOAT32 = np.dtype(np.float32)


class Kind(enum.Enum):
    PLAIN = enum.auto()
    """In the dtype that it was written in, as are all kinds but the next two."""
    HALF = enum.auto()
    """Written as float32, and held in half precision."""
    PRODUCT = enum.auto()
    """Half, and the output of a product that has not had its bias yet."""
    WIDENED = enum.auto()
    """Float32, and computed element by element from half values."""
    INPUT = enum.auto()
    """An array that the function was given, such as a weight, at most reshaped or sliced."""
    SCALAR = enum.auto()
    """A number that is not known while tracing, and comes from no array."""
    CONSTANT = enum.auto()
    """Filled with one known number within half precision's range."""
    EXACT = enum.auto()
    """Half precision holds it exactly: a constant such as 0.5, or a mask of ones and zeros."""


NUMBERS = (Kind.SCALAR, Kind.CONSTANT, Kind.EXACT)


class Role(NamedTuple):
    """All that the rules ask about a value. Equal roles give the same program."""

    kind: Kind = Kind.PLAIN
    bias_sizes: tuple[int, ...] = ()
    """For a `PRODUCT`, how many elements its bias could have."""

    @property
    def is_half(self) -> bool:
        return self.kind in (Kind.HALF, Kind.PRODUCT)

    def dtype_only(self) -> "Role":
        return HALF if self.is_half else PLAIN


PLAIN, HALF = Role(Kind.PLAIN), Role(Kind.HALF)


@dataclass(eq=False)
class Value:
    array: Any
    role: Role = PLAIN
    _rounded: jax.Array | None = None

    @property
    def kind(self) -> Kind:
        return self.role.kind

    @property
    def is_half(self) -> bool:
        return self.role.is_half

    def as_written(self) -> Any:
        return cast(self.array, FLOAT32) if self.is_half else self.array

    def in_half(self, dtype: np.dtype[Any]) -> Any:
        if self.is_half:
            return self.array
        if self.kind is Kind.INPUT:
            # Each use casts for itself, so that a shared weight's gradients add up in float32.
            half = cast(self.array, dtype)
            if dtype == np.float16:
                # Or a GPU's compiler keeps the gradient in float32, where it does not overflow,
                # and the loss scale no longer follows torch's.
                return jax.lax.optimization_barrier(half)
            return half
        if self._rounded is None:  # and an activation is saved once, however many products read it
            self._rounded = cast(self.array, dtype)
        return self._rounded

    def in_role(self, role: Role, dtype: np.dtype[Any]) -> Any:
        return self.in_half(dtype) if role.is_half else self.as_written()


def type_of(atom: Var | Literal) -> ShapedArray:
    """The type that an array had in the float32 program."""
    return typing.cast(ShapedArray, atom.aval)


def cast(array: Any, dtype: np.dtype[Any]) -> jax.Array:
    return jax.lax.convert_element_type(array, dtype)


def given(array: Any, dtype: np.dtype[Any]) -> Value:
    """A literal, or an array that the function closes over."""
    if np.ndim(array) > 0:
        return Value(array, Role(Kind.INPUT))
    if isinstance(array, jax.core.Tracer) or not _is_real(array):
        return Value(array, Role(Kind.SCALAR))
    return Value(array, Role(_kind_of_number(float(array), dtype)))


def _is_real(number: Any) -> bool:
    if not isinstance(number, int | float | np.generic | np.ndarray | jax.Array):
        return hasattr(number, "__float__")  # JAX's own wrapper of a literal
    written = jax.typeof(number).dtype
    return any(jnp.issubdtype(written, kind) for kind in (jnp.floating, jnp.integer))


def _kind_of_number(number: float, dtype: np.dtype[Any]) -> Kind:
    if number == 0 or not math.isfinite(number):
        return Kind.EXACT
    limits = jnp.finfo(dtype)
    if not float(limits.smallest_normal) <= abs(number) <= float(limits.max):
        return Kind.PLAIN  # a mask of -1e9 or an epsilon of 1e-12 keeps its operation in float32
    return Kind.EXACT if float(dtype.type(number)) == number else Kind.CONSTANT
