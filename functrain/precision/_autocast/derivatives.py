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
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from functrain._core.jaxprs import bind, type_of

_Run = Callable[[ClosedJaxpr, Sequence[Any]], list[Any]]
"""Evaluates a jaxpr under autocast."""


def custom_jvp(run: _Run, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    call = _CustomCall(run, equation)
    function = jax.custom_jvp(call.primal)
    function.defjvp(call.jvp, symbolic_zeros=True)
    return function(*inputs)


def custom_vjp(run: _Run, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    call = _CustomCall(run, equation)
    function = jax.custom_vjp(call.primal)
    function.defvjp(call.forward, lambda backward, cts: backward(cts), symbolic_zeros=True)
    return function(*inputs)


class _CustomCall:
    """One call of such a function. `moving` lists the inputs that are being differentiated."""

    def __init__(self, run: _Run, equation: JaxprEqn) -> None:
        self._run, self._equation = run, equation
        self._input_types = [atom.aval for atom in equation.invars]
        self._output_count = len(equation.outvars)
        self._floating = []
        for index, atom in enumerate(equation.outvars):
            if jnp.issubdtype(type_of(atom).dtype, jnp.inexact):
                self._floating.append(index)

    def primal(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._run(self._equation.params["call_jaxpr"], arrays)

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[list[Any], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def rule(primals: list[jax.Array], tangents: list[jax.Array]) -> list[jax.Array]:
            function = functools.partial(self._as_written, primals, moving)
            _, moved, outputs = jax.jvp(function, [_at(primals, moving)], [tangents], has_aux=True)
            return [*outputs, *moved]

        jaxpr = jax.make_jaxpr(rule)(self._input_types, _at(self._input_types, moving))
        results = self._run(jaxpr, [*primals, *_at(tangents, moving)])
        outputs, moved = results[: self._output_count], results[self._output_count :]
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
        results = self._run(jaxpr, [argument.value for argument in arguments])
        outputs, residuals = results[: self._output_count], results[self._output_count :]
        backward = functools.partial(self._backward, jax.tree.structure(pullback), moving)
        return outputs, jax.tree_util.Partial(backward, residuals)

    def _backward(
        self,
        structure: Any,
        moving: list[int],
        residuals: list[jax.Array],
        cotangents: list[jax.Array | SymbolicZero],
    ) -> tuple[jax.Array | None, ...]:
        def rule(*arrays: jax.Array) -> Any:
            pullback = jax.tree.unflatten(structure, arrays[: len(residuals)])
            return pullback(list(arrays[len(residuals) :]))

        inputs = list(residuals)
        for index in self._floating:
            cotangent = cotangents[index]
            if isinstance(cotangent, SymbolicZero):
                cotangent = zeros_like_aval(cotangent.aval)
            inputs.append(cotangent)
        results = self._run(jax.make_jaxpr(rule)(*inputs), inputs)
        by_position = dict(zip(moving, results, strict=True))
        return tuple(by_position.get(index) for index in range(len(self._input_types)))

    def _as_written(
        self, primals: list[jax.Array], moving: list[int], values: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The floating outputs and all outputs, as a function of the moving inputs' `values`."""
        arguments = list(primals)
        for index, value in zip(moving, values, strict=True):
            arguments[index] = value
        outputs = bind(self._equation, arguments)
        return _at(outputs, self._floating), outputs


def _at(items: Sequence[Any], positions: list[int]) -> list[Any]:
    return [items[position] for position in positions]
