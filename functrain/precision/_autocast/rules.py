"""The dtype of each operation that holds no program of its own."""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from functrain._core.jaxprs import bind
from functrain.precision._autocast import operations
from functrain.precision._autocast.values import (
    FLOAT32,
    HALF,
    NUMBERS,
    PLAIN,
    Kind,
    Role,
    Value,
    cast,
    type_of,
)


class Rules:
    """Evaluates the equations of one jaxpr."""

    def __init__(self, jaxpr: Jaxpr, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._readers: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
        for equation in jaxpr.eqns:
            for atom in equation.invars:
                if isinstance(atom, Var):
                    self._readers[atom].append(equation)

    def apply(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name == "convert_element_type":
            return _convert(equation, inputs[0], self._dtype)
        # dynamic_slice's other inputs are indices. device_put's would be arrays of their own.
        if name in operations.MOVES and (len(inputs) == 1 or name == "dynamic_slice"):
            return _move(equation, inputs)
        if name in operations.PRODUCTS:
            return self._product(equation, inputs)
        if not any(value.is_half for value in inputs):
            if name == "tanh" and inputs[0].kind is Kind.WIDENED:
                # The end of a GELU's or a Mish's float32 part. Each is one half operation in torch.
                return self._in_half(equation, inputs)
            return as_written(equation, inputs)
        if _is_power(equation, inputs):
            exponent = equation.params.get("y", 2)
            return [Value(_power(inputs[0].array, exponent), Role(Kind.WIDENED))]
        if name in operations.ARITHMETIC:
            return self._arithmetic(equation, inputs)
        if name in operations.FOLLOW_INPUTS and _all_fit_half(equation, inputs):
            return self._in_half(equation, inputs)
        return as_written(equation, inputs)

    def _product(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        if not _is_float32_product(equation) or _is_sum_of_squares(equation, inputs):
            return as_written(equation, inputs)
        left, right, *others = inputs
        # An outer product, such as positions times frequencies, is a plain multiplication.
        if _contracts_nothing(equation) and not (left.is_half and right.is_half):
            return as_written(equation, inputs)
        arrays = [left.in_half(self._dtype), right.in_half(self._dtype)]
        arrays += [value.array for value in others]
        [product] = bind(equation, arrays, preferred_element_type=self._dtype)
        return [Value(product, Role(Kind.PRODUCT, _bias_sizes(equation)))]

    def _arithmetic(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """For two operands, of which at least one is half."""
        name = equation.primitive.name
        left, right = inputs
        if name == "sub" and self._is_read_in_float32(equation.outvars[0]):
            return as_written(equation, inputs)  # a part of a softmax, a norm or a loss
        if name == "div" and left.kind in NUMBERS:
            return as_written(equation, inputs)  # a reciprocal

        if left.is_half and right.is_half:
            if name == "div":  # its derivative squares the divisor
                return self._rounded(as_written(equation, inputs))
            [result] = self._in_half(equation, inputs)
            if name == "add" and left.kind is right.kind is Kind.PRODUCT:
                result.role = left.role  # as in `x @ w + h @ u + bias`
            return [result]

        position = 1 if left.is_half else 0
        half, other, atom = inputs[1 - position], inputs[position], equation.invars[position]
        if name == "add" and self._is_bias(equation, position, other, half):
            return self._add_bias(equation, inputs)
        if other.kind not in NUMBERS or type_of(equation.outvars[0]).ndim == 0:
            return as_written(equation, inputs)
        if name not in ("mul", "div") and type_of(atom).ndim > 0:
            return as_written(equation, inputs)  # `jnp.zeros(shape) + x` starts a running sum
        if other.kind is Kind.EXACT:
            return self._in_half(equation, inputs)
        # As in torch, a number does not widen the result, but it is not rounded itself.
        return self._rounded(as_written(equation, inputs))

    def _is_bias(self, equation: JaxprEqn, position: int, addend: Value, product: Value) -> bool:
        """torch's linear layers and convolutions include their bias, so their output is half."""
        atom = equation.invars[position]
        if addend.kind is not Kind.INPUT or type_of(atom).size not in product.role.bias_sizes:
            return False
        if type_of(atom).size < type_of(equation.outvars[0]).size:
            return True
        # For a single example, a residual has a bias's shape. But the branch reads it too.
        return not isinstance(atom, Var) or len(self._readers[atom]) == 1

    def _add_bias(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """Half to half, by way of float32, in which the bias's gradient is then summed."""
        arrays = [cast(value.in_half(self._dtype), FLOAT32) for value in inputs]
        return self._rounded([Value(array) for array in bind(equation, arrays)])

    def _is_read_in_float32(self, variable: Var) -> bool:
        for reader in self._readers[variable]:
            name = reader.primitive.name
            is_square = name == "mul" and reader.invars[0] is reader.invars[1]
            if is_square or name in operations.FLOAT32:
                return True
        return False

    def _in_half(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        arrays = []
        for atom, value in zip(equation.invars, inputs, strict=True):
            arrays.append(value.in_half(self._dtype) if _is_float32(atom) else value.array)
        outputs = zip(equation.outvars, bind(equation, arrays), strict=True)
        return [Value(array, HALF if _is_float32(atom) else PLAIN) for atom, array in outputs]

    def _rounded(self, results: list[Value]) -> list[Value]:
        return [Value(result.in_half(self._dtype), HALF) for result in results]


def as_written(equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """The equation in its own dtypes, with half inputs cast back to float32."""
    arrays = bind(equation, [value.as_written() for value in inputs])
    role = Role(_kind_of_result(equation, inputs))
    return [Value(array, role) for array in arrays]


def _kind_of_result(equation: JaxprEqn, inputs: list[Value]) -> Kind:
    if all(value.kind in NUMBERS for value in inputs):
        atoms = [*equation.invars, *equation.outvars]
        is_scalar = all(getattr(atom.aval, "shape", None) == () for atom in atoms)
        return Kind.SCALAR if is_scalar else Kind.PLAIN
    name = equation.primitive.name
    if name not in operations.ELEMENTWISE and name not in operations.FLOAT32_ELEMENTWISE:
        return Kind.PLAIN
    arrays = set()
    for atom, value in zip(equation.invars, inputs, strict=True):
        if _is_float32(atom) and value.kind not in NUMBERS:
            arrays.add(value.kind)
    comes_from_half = arrays and arrays <= {Kind.HALF, Kind.PRODUCT, Kind.WIDENED}
    return Kind.WIDENED if comes_from_half else Kind.PLAIN


def _convert(equation: JaxprEqn, value: Value, dtype: np.dtype[Any]) -> list[Value]:
    if not _is_float32(equation.outvars[0]):
        return [Value(array) for array in bind(equation, [value.array])]
    if value.is_half:  # float32 to float32, which changes only a weak type or a sharding
        [array] = bind(equation, [value.array], new_dtype=dtype, weak_type=False)
        return [Value(array, value.role)]
    [array] = bind(equation, [value.array])
    if type_of(equation.invars[0]).dtype == np.bool:
        return [Value(array, Role(Kind.EXACT))]
    return [Value(array, value.role)]


def _move(equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    role = inputs[0].role
    if role.kind is Kind.SCALAR and type_of(equation.outvars[0]).ndim > 0:
        role = Role(Kind.INPUT)
    return [Value(array, role) for array in bind(equation, [value.array for value in inputs])]


@functools.partial(jax.checkpoint, static_argnums=1, prevent_cse=False)
def _power(base: jax.Array, exponent: int) -> jax.Array:
    """In float32, but what the backward pass keeps is the half base."""
    return jax.lax.integer_pow(cast(base, FLOAT32), exponent)


def _is_power(equation: JaxprEqn, inputs: list[Value]) -> bool:
    """`x * x` counts, since a norm's `x.astype(float32)` before it leaves no trace."""
    name = equation.primitive.name
    return name in operations.POWERS or (name == "mul" and inputs[0] is inputs[1])


def _is_float32(atom: Var | Literal) -> bool:
    return bool(getattr(atom.aval, "dtype", None) == FLOAT32)


def _all_fit_half(equation: JaxprEqn, inputs: list[Value]) -> bool:
    for atom, value in zip(equation.invars, inputs, strict=True):
        fits = value.is_half or value.kind in (Kind.CONSTANT, Kind.EXACT)
        if _is_float32(atom) and not fits:
            return False
    return True


def _is_float32_product(equation: JaxprEqn) -> bool:
    """Not one of integers, nor one whose dtypes or algorithm the user has chosen."""
    operands = equation.invars[:2]
    if isinstance(equation.params["precision"], jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return False
    if any(jnp.issubdtype(type_of(atom).dtype, jnp.integer) for atom in operands):
        return False
    return _is_float32(equation.outvars[0]) and any(_is_float32(atom) for atom in operands)


def _contracts_nothing(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    (contracted, _), _ = equation.params["dimension_numbers"]
    return not contracted


def _is_sum_of_squares(equation: JaxprEqn, inputs: list[Value]) -> bool:
    if equation.primitive.name != "dot_general" or inputs[0] is not inputs[1]:
        return False
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    return bool(len(contracted) + len(batched) == type_of(equation.invars[0]).ndim)


def _bias_sizes(equation: JaxprEqn) -> tuple[int, ...]:
    """The number of output features, for either operand as the weight."""
    name = equation.primitive.name
    if name == "conv_general_dilated":
        channel_axis = equation.params["dimension_numbers"].out_spec[1]
        return (type_of(equation.outvars[0]).shape[channel_axis],)
    if name != "dot_general":
        return ()
    contracted, (batched, _) = equation.params["dimension_numbers"]
    if batched:  # attention's scores, to which a mask is added
        return ()
    sizes = []
    for atom, axes in zip(equation.invars, contracted, strict=True):
        free = [size for axis, size in enumerate(type_of(atom).shape) if axis not in axes]
        sizes.append(math.prod(free))
    return tuple(sizes)
