"""Evaluating a jaxpr under autocast, down into its calls, loops and conditionals."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from functrain._core.jaxprs import as_closed, bind, walk
from functrain.precision._autocast import derivatives, products, recompute

_PROGRAMS = {
    "cond": ["branches"],
    "jit": ["jaxpr"],
    "remat2": ["jaxpr"],
    "scan": ["jaxpr"],
    "while": ["cond_jaxpr", "body_jaxpr"],
}
"""The parameters in which an operation holds its programs."""

# JAX knows a program again by the identity of its jaxpr. So a jitted block is rewritten,
# differentiated and compiled once, however often it is called.
_REWRITTEN: weakref.WeakKeyDictionary[ClosedJaxpr | Jaxpr, dict[Any, ClosedJaxpr]] = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Every input and output keeps its dtype, so a rewritten program fits where the old one was."""

    dtype: np.dtype[Any]
    in_checkpoint: bool = False
    in_custom_rule: bool = False

    def run(self, jaxpr: ClosedJaxpr | Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        closed = as_closed(jaxpr)
        if self.in_checkpoint or self.in_custom_rule:  # the user says what the backward pass keeps
            return self._with_half_products(closed, *inputs)
        mixed = jax.make_jaxpr(functools.partial(self._with_half_products, closed))(*inputs)
        return recompute.evaluate(mixed, inputs)

    def _with_half_products(self, jaxpr: ClosedJaxpr, *inputs: Any) -> list[Any]:
        half_products = products.HalfProducts(jaxpr.jaxpr, self.dtype, self.in_custom_rule)

        def handle(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
            if products.holds_a_product(equation) and not products.is_exempt(equation):
                return self._reach_inside(equation, inputs)
            return half_products.evaluate(equation, inputs)

        return walk(jaxpr, inputs, handle)

    def _reach_inside(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        of_rule = dataclasses.replace(self, in_custom_rule=True)
        if name == "custom_jvp_call":
            return derivatives.custom_jvp(of_rule.run, equation, inputs)
        if name == "custom_vjp_call":
            return derivatives.custom_vjp(of_rule.run, equation, inputs)
        if name == "shard_map":
            return self._shard_map(equation.params, inputs)
        inner = dataclasses.replace(self, in_checkpoint=True) if name == "remat2" else self
        changes = {key: inner._rewritten(equation.params[key]) for key in _PROGRAMS.get(name, [])}
        return bind(equation, inputs, **changes)

    def _rewritten(self, program: ClosedJaxpr | Jaxpr | tuple[ClosedJaxpr, ...]) -> object:
        if isinstance(program, tuple):
            return tuple(map(self._rewritten, program))
        known = _REWRITTEN.setdefault(program, {})
        key = (self, products.highest_is_default())
        if key not in known:
            trace = jax.make_jaxpr(lambda *inputs: self.run(program, inputs))
            known[key] = trace(*as_closed(program).in_avals)
        return known[key] if isinstance(program, ClosedJaxpr) else known[key].jaxpr

    def _shard_map(self, params: dict[str, Any], inputs: list[Any]) -> list[Any]:
        def on_each_device(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(self.run(params["jaxpr"], arrays))

        axes = "manual_axes" if "manual_axes" in params else "newly_manual_axes"  # by jax version
        mapped = jax.shard_map(
            on_each_device,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params[axes],
            check_vma=params["check_vma"],
        )
        return list(mapped(*inputs))
