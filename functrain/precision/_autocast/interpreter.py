"""Evaluating a jaxpr under autocast, and making a new jaxpr of that."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from functrain._core.jaxprs import all_equations, as_closed, inner_jaxprs, walk
from functrain.precision._autocast import control_flow, derivatives, operations
from functrain.precision._autocast.evaluator import Evaluator, Rewritten
from functrain.precision._autocast.rules import Rules, as_written
from functrain.precision._autocast.values import Role, Value, given

_HANDLERS = control_flow.HANDLERS | derivatives.HANDLERS

# JAX knows a program again by the identity of its jaxpr. So a jitted block is rewritten,
# differentiated and compiled once, however often it is called.
_REWRITTEN: weakref.WeakKeyDictionary[ClosedJaxpr | Jaxpr, dict[Any, Rewritten]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Interpreter(Evaluator):
    dtype: np.dtype[Any]

    def run(self, jaxpr: ClosedJaxpr | Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        closed = as_closed(jaxpr)
        rules = Rules(closed.jaxpr, self.dtype)

        def handle(equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
            if operations.NO_AUTOCAST in str(equation.source_info.name_stack):
                return [Value(result.array) for result in as_written(equation, inputs)]
            handler = _HANDLERS.get(equation.primitive.name)
            if handler is None:
                return rules.apply(equation, inputs)
            if any(value.is_half for value in inputs) or _holds_a_product(equation):
                return handler(self, equation, inputs)
            return as_written(equation, inputs)

        return walk(closed, inputs, handle, lambda constant: given(constant, self.dtype))

    def rewrite(
        self,
        jaxpr: ClosedJaxpr | Jaxpr,
        inputs: Sequence[Role],
        outputs: Sequence[Role] | None = None,
    ) -> Rewritten:
        known = _REWRITTEN.setdefault(jaxpr, {})
        key = (self.dtype, tuple(inputs), None if outputs is None else tuple(outputs))
        if key not in known:
            known[key] = self._traced(as_closed(jaxpr), inputs, outputs)
        return known[key]

    def _traced(
        self, jaxpr: ClosedJaxpr, inputs: Sequence[Role], outputs: Sequence[Role] | None
    ) -> Rewritten:
        if outputs is not None:
            natural = self.rewrite(jaxpr, inputs)
            if [role.is_half for role in natural.roles] == [role.is_half for role in outputs]:
                return Rewritten(natural.jaxpr, list(outputs))
        roles: list[Role] = []

        def evaluate(*arrays: jax.Array) -> list[jax.Array]:
            results = self.run(jaxpr, list(map(Value, arrays, inputs)))
            roles.extend(outputs or [result.role for result in results])
            pairs = zip(results, roles, strict=True)
            return [result.in_role(role, self.dtype) for result, role in pairs]

        types = []
        for written, role in zip(jaxpr.in_avals, inputs, strict=True):
            types.append(
                written.update(dtype=self.dtype, weak_type=False) if role.is_half else written
            )
        return Rewritten(jax.make_jaxpr(evaluate)(*types), roles)


def _holds_a_product(equation: JaxprEqn) -> bool:
    """Without one, nothing inside can become half."""
    for jaxpr in inner_jaxprs(equation):
        if any(inner.primitive.name in operations.PRODUCTS for inner in all_equations(jaxpr)):
            return True
    return False
