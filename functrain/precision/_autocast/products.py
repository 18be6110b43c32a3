"""Which products run in half precision, and the casts around them."""

import collections
import enum
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from functrain._core.jaxprs import all_equations, bind, inner_jaxprs, type_of

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})

NO_AUTOCAST = "functrain_no_autocast"
"""The name scope that marks a region. It costs nothing, and every transformation keeps it."""


class _ComputedFrom(enum.IntEnum):
    """What an array is computed from. A result has the highest origin of its inputs."""

    NUMBERS = enum.auto()
    TABLE = enum.auto()
    """Positions and comparisons, as are one-hot labels and the weights of an interpolation."""
    DATA = enum.auto()


class HalfProducts:
    """Evaluates the products of one jaxpr. Their operands and results stay float32 outside."""

    def __init__(self, jaxpr: Jaxpr, dtype: np.dtype[Any], plain_casts: bool) -> None:
        """`plain_casts` is for a custom rule, whose tangents cannot pass through another rule."""
        self._dtype, self._plain_casts = dtype, plain_casts
        origins = _origins(jaxpr, [_ComputedFrom.DATA] * len(jaxpr.invars))
        self._results: set[Var] = set()
        self._readers: collections.Counter[Var] = collections.Counter()
        for equation in jaxpr.eqns:
            if _runs_in_half(equation, origins):
                self._results.update(equation.outvars)
                self._readers.update(x for x in equation.invars[:2] if isinstance(x, Var))
        self._spare_casts: dict[Var, list[jax.Array]] = {}

    def evaluate(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """The outputs of any equation that holds no product inside it."""
        if self._results.intersection(equation.outvars):
            return self._product(equation, inputs)
        if equation.primitive.name == "name" and self._is_product(equation.invars[0]):
            # A checkpoint's policy may keep it by that name.
            [half] = bind(equation, [jax.lax.convert_element_type(inputs[0], self._dtype)])
            return [jax.lax.convert_element_type(half, jnp.float32)]
        if self._dtype == np.float16 and not self._plain_casts and equation.primitive.name == "add":
            left, right = equation.invars
            if self._is_bias(right, left):
                return bind(equation, [inputs[0], _overflowing(inputs[1])])
            if self._is_bias(left, right):
                return bind(equation, [_overflowing(inputs[0]), inputs[1]])
        return bind(equation, inputs)

    def _is_product(self, atom: Var | Literal) -> bool:
        return isinstance(atom, Var) and atom in self._results

    def _is_bias(self, addend: Var | Literal, other: Var | Literal) -> bool:
        is_broadcast = type_of(addend).size < type_of(other).size
        return self._is_product(other) and isinstance(addend, Var) and is_broadcast

    def _product(self, equation: JaxprEqn, inputs: list[Any]) -> list[jax.Array]:
        operands = list(inputs)
        for position, atom in enumerate(equation.invars[:2]):
            if not self._plain_casts and isinstance(atom, Var) and self._readers[atom] > 1:
                operands[position] = self._shared_cast(atom, inputs[position])
            else:
                operands[position] = _to_half(inputs[position], self._dtype)
        [product] = bind(equation, operands, preferred_element_type=self._dtype)
        return [jax.lax.convert_element_type(product, jnp.float32)]

    def _shared_cast(self, variable: Var, array: jax.Array) -> jax.Array:
        if variable not in self._spare_casts:
            self._spare_casts[variable] = _half_copies(array, self._dtype, self._readers[variable])
        return self._spare_casts[variable].pop()


def is_exempt(equation: JaxprEqn) -> bool:
    return NO_AUTOCAST in str(equation.source_info.name_stack)


def holds_a_product(equation: JaxprEqn) -> bool:
    for jaxpr in inner_jaxprs(equation):
        if any(inner.primitive.name in PRODUCTS for inner in all_equations(jaxpr)):
            return True
    return False


def highest_is_default() -> bool:
    """Then every product carries that precision, and it tells nothing about a single one."""
    return jax.default_matmul_precision.value in ("highest", "float32")


def _to_half(array: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    half = jax.lax.convert_element_type(array, dtype)
    if dtype == np.float16:
        # Or a GPU's compiler keeps the gradient in float32, where it does not overflow, and the
        # loss scale no longer follows torch's.
        half = jax.lax.optimization_barrier(half)
    return half


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _half_copies(array: jax.Array, dtype: np.dtype[Any], count: int) -> list[jax.Array]:
    """One array for the backward pass to keep, whose `count` gradients add up in float32."""
    return [jax.lax.convert_element_type(array, dtype)] * count


@_half_copies.defjvp
def _half_copies_jvp(
    dtype: np.dtype[Any], count: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    half = jax.lax.convert_element_type(primals[0], dtype)
    return [half] * count, [_to_half(tangents[0], dtype) for _ in range(count)]


@jax.custom_jvp
def _overflowing(bias: jax.Array) -> jax.Array:
    """Unchanged, but its gradient is not finite beyond the range of float16.

    In torch, a bias's gradient is float16, and is often the first to lower the loss scale.
    """
    return bias


@_overflowing.defjvp
def _overflowing_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Transposed, this is `gradient + 0 * float16(gradient)`, which rounds nothing.
    [tangent] = tangents
    return primals[0], tangent + _to_half(0 * tangent, np.dtype(np.float16)).astype(tangent.dtype)


def _runs_in_half(equation: JaxprEqn, origins: dict[Var, _ComputedFrom]) -> bool:
    """Whether torch would have a matrix product or a convolution here.

    JAX also writes as products what torch has other operations for, which autocast leaves alone.
    """
    if equation.primitive.name not in PRODUCTS or is_exempt(equation):
        return False
    if not _is_float32(equation) or _names_its_precision(equation):
        return False
    if any(_origin(atom, origins) is _ComputedFrom.TABLE for atom in equation.invars[:2]):
        return False  # a lookup, a masked sum or an interpolation
    return equation.primitive.name != "dot_general" or _multiplies_a_matrix(equation)


def _is_float32(equation: JaxprEqn) -> bool:
    operands = [type_of(atom).dtype for atom in equation.invars[:2]]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in operands):
        return False
    return type_of(equation.outvars[0]).dtype == np.float32 and np.float32 in operands


def _names_its_precision(equation: JaxprEqn) -> bool:
    precision = equation.params["precision"]
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return True
    is_highest = precision is not None and jax.lax.Precision.HIGHEST in precision
    return is_highest and not highest_is_default()


def _multiplies_a_matrix(equation: JaxprEqn) -> bool:
    """Not an outer product, such as positions times frequencies, nor one of two vectors."""
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    left, right = map(type_of, equation.invars)
    if math.prod(left.shape[axis] for axis in contracted) == 1:
        return False
    return max(len(left.shape), len(right.shape)) > len(contracted) + len(batched)


def _origins(jaxpr: Jaxpr, of_inputs: list[_ComputedFrom]) -> dict[Var, _ComputedFrom]:
    origins = dict(zip(jaxpr.invars, of_inputs, strict=True))
    for equation in jaxpr.eqns:
        of_operands = [_origin(atom, origins) for atom in equation.invars]
        if equation.primitive.name == "jit":
            inner = inner_jaxprs(equation)[0].jaxpr
            inside = _origins(inner, of_operands)
            of_results = [_origin(atom, inside) for atom in inner.outvars]
        elif equation.primitive.name == "iota":
            of_results = [_ComputedFrom.TABLE]
        elif equation.effects or not of_operands or inner_jaxprs(equation):
            continue
        else:
            of_results = [max(of_operands)] * len(equation.outvars)
        origins.update(zip(equation.outvars, of_results, strict=True))
    return origins


def _origin(atom: Var | Literal, origins: dict[Var, _ComputedFrom]) -> _ComputedFrom:
    if isinstance(atom, Literal):
        return _ComputedFrom.NUMBERS
    if getattr(atom.aval, "dtype", None) == np.bool:
        return _ComputedFrom.TABLE
    return origins.get(atom, _ComputedFrom.DATA)
