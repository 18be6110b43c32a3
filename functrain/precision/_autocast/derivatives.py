"""Functions with a custom derivative. The function and its rule each run under autocast.

The rule is never taken apart. Differentiating the equation as it was written gives a float32 jaxpr
of the rule, which is evaluated like any other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters.ad import zeros_like_aval

from functrain._core.jaxprs import bind
from functrain.precision._autocast.evaluator import Evaluator, Handler
from functrain.precision._autocast.values import FLOAT32, Role, Value, type_of


class _CustomCall:
    """One call of such a function. `moving` lists the inputs that are being differentiated."""

    def __init__(self, evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> None:
        self._evaluator, self._equation = evaluator, equation
        self._input_roles = [value.role for value in inputs]
        self._input_types = [atom.aval for atom in equation.invars]
        self._jaxpr, self.output_roles = evaluator.rewrite(
            equation.params["call_jaxpr"], self._input_roles
        )
        self._floating = []
        for index, atom in enumerate(equation.outvars):
            if jnp.issubdtype(type_of(atom).dtype, jnp.inexact):
                self._floating.append(index)

    def primal(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(jaxpr_as_fun(self._jaxpr)(*arrays))

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[list[Any], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def rule(primals: list[jax.Array], tangents: list[jax.Array]) -> list[jax.Array]:
            function = functools.partial(self._as_written, primals, moving)
            _, moved, outputs = jax.jvp(function, [_at(primals, moving)], [tangents], has_aux=True)
            return [*outputs, *moved]

        jaxpr = jax.make_jaxpr(rule)(self._input_types, _at(self._input_types, moving))
        inputs = list(map(Value, primals, self._input_roles))
        inputs += [Value(tangents[i], self._input_roles[i].dtype_only()) for i in moving]
        roles = self.output_roles + _at(self.output_roles, self._floating)
        results = self._in_roles(self._evaluator.run(jaxpr, inputs), roles)

        outputs, moved = results[: len(self.output_roles)], results[len(self.output_roles) :]
        output_tangents = [np.zeros(np.shape(output), jax.dtypes.float0) for output in outputs]
        for index, tangent in zip(self._floating, moved, strict=True):
            output_tangents[index] = tangent
        return outputs, output_tangents

    def forward(self, *arguments: CustomVJPPrimal) -> tuple[list[Any], jax.tree_util.Partial]:
        """The outputs, and the backward pass as a pytree whose leaves are the residuals."""
        moving = [index for index, argument in enumerate(arguments) if argument.perturbed]

        def rule(primals: list[jax.Array]) -> tuple[list[jax.Array], Callable[..., Any]]:
            function = functools.partial(self._as_written, primals, moving)
            _, pullback, outputs = jax.vjp(function, _at(primals, moving), has_aux=True)
            return outputs, pullback

        jaxpr, (_, pullback) = jax.make_jaxpr(rule, return_shape=True)(self._input_types)
        primals = [argument.value for argument in arguments]
        results = self._evaluator.run(jaxpr, list(map(Value, primals, self._input_roles)))
        count = len(self.output_roles)
        outputs, residuals = self._in_roles(results[:count], self.output_roles), results[count:]
        roles = [residual.role for residual in residuals]
        backward = functools.partial(self._backward, jax.tree.structure(pullback), roles, moving)
        return outputs, jax.tree_util.Partial(backward, [value.array for value in residuals])

    def _backward(
        self,
        structure: Any,
        residual_roles: list[Role],
        moving: list[int],
        residuals: list[jax.Array],
        cotangents: list[jax.Array | SymbolicZero],
    ) -> tuple[jax.Array | None, ...]:
        def rule(*arrays: jax.Array) -> Any:
            pullback = jax.tree.unflatten(structure, arrays[: len(residuals)])
            return pullback(list(arrays[len(residuals) :]))

        inputs = list(map(Value, residuals, residual_roles))
        for index in self._floating:
            cotangent = cotangents[index]
            if isinstance(cotangent, SymbolicZero):
                cotangent = zeros_like_aval(cotangent.aval)
            inputs.append(Value(cotangent, self.output_roles[index].dtype_only()))
        jaxpr = jax.make_jaxpr(rule)(*map(_written_type, inputs))
        results = self._in_roles(self._evaluator.run(jaxpr, inputs), _at(self._input_roles, moving))
        by_position = dict(zip(moving, results, strict=True))
        return tuple(by_position.get(index) for index in range(len(self._input_roles)))

    def _as_written(
        self, primals: list[jax.Array], moving: list[int], values: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The floating outputs and all outputs, as a function of the moving inputs' `values`."""
        arguments = list(primals)
        for index, value in zip(moving, values, strict=True):
            arguments[index] = value
        outputs = bind(self._equation, arguments)
        return _at(outputs, self._floating), outputs

    def _in_roles(self, values: list[Value], roles: list[Role]) -> list[Any]:
        pairs = zip(values, roles, strict=True)
        return [value.in_role(role, self._evaluator.dtype) for value, role in pairs]


def _custom_jvp(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    call = _CustomCall(evaluator, equation, inputs)
    function = jax.custom_jvp(call.primal)
    function.defjvp(call.jvp, symbolic_zeros=True)
    return list(map(Value, function(*(value.array for value in inputs)), call.output_roles))


def _custom_vjp(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    call = _CustomCall(evaluator, equation, inputs)
    function = jax.custom_vjp(call.primal)
    function.defvjp(call.forward, lambda backward, cts: backward(cts), symbolic_zeros=True)
    return list(map(Value, function(*(value.array for value in inputs)), call.output_roles))


def _at(items: Sequence[Any], positions: list[int]) -> list[Any]:
    return [items[position] for position in positions]


def _written_type(value: Value) -> Any:
    held = jax.typeof(value.array)
    return held.update(dtype=FLOAT32) if value.is_half else held


HANDLERS: dict[str, Handler] = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
