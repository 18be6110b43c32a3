"""Calls, loops and conditionals: each is bound again, around its program under autocast."""

from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from functrain._core.jaxprs import bind, scan_counts
from functrain.precision._autocast.evaluator import Evaluator, Handler
from functrain.precision._autocast.values import HALF, PLAIN, Role, Value


def _call(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """`jit` and `remat`, which keep their shardings and policies."""
    written = equation.params["jaxpr"]
    rewritten = evaluator.rewrite(written, _roles(inputs))
    jaxpr = rewritten.jaxpr if isinstance(written, ClosedJaxpr) else rewritten.jaxpr.jaxpr
    arrays = bind(equation, [value.array for value in inputs], jaxpr=jaxpr)
    return list(map(Value, arrays, rewritten.roles))


def _cond(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """An output is half if it is in every branch."""
    branches, roles = equation.params["branches"], _roles(inputs[1:])
    natural = [evaluator.rewrite(branch, roles).roles for branch in branches]
    outputs = [_common(column) for column in zip(*natural, strict=True)]
    rewritten = tuple(evaluator.rewrite(branch, roles, outputs).jaxpr for branch in branches)
    arrays = bind(equation, [value.array for value in inputs], branches=rewritten)
    return list(map(Value, arrays, outputs))


def _scan(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    constants, carried = scan_counts(equation)
    roles = _roles(inputs)
    carry = slice(constants, constants + carried)
    body, roles, outputs = _loop_body(evaluator, equation.params["jaxpr"], roles, carry)
    arrays = bind(equation, _in_roles(evaluator, inputs, roles), jaxpr=body)
    return list(map(Value, arrays, outputs))


def _while(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    params = equation.params
    test_roles = _roles(inputs[: params["cond_nconsts"]])
    body_roles = _roles(inputs[params["cond_nconsts"] :])
    carry = slice(params["body_nconsts"], len(body_roles))
    body, body_roles, outputs = _loop_body(evaluator, params["body_jaxpr"], body_roles, carry)
    test = evaluator.rewrite(params["cond_jaxpr"], test_roles + outputs).jaxpr
    operands = _in_roles(evaluator, inputs, test_roles + body_roles)
    arrays = bind(equation, operands, cond_jaxpr=test, body_jaxpr=body)
    return list(map(Value, arrays, outputs))


def _loop_body(
    evaluator: Evaluator, body: ClosedJaxpr | Jaxpr, inputs: list[Role], carry: slice
) -> tuple[ClosedJaxpr, list[Role], list[Role]]:
    """The body, and the roles of its inputs and outputs. Its first outputs are the carry.

    A carry has one dtype: half if it starts so and every pass leaves it so, and otherwise float32.
    """
    inputs = list(inputs)
    inputs[carry] = [role.dtype_only() for role in inputs[carry]]
    while True:
        outputs = evaluator.rewrite(body, inputs).roles
        settled = [_common(pair) for pair in zip(inputs[carry], outputs, strict=False)]
        if settled == inputs[carry]:
            break
        inputs[carry] = settled
    outputs = settled + [role.dtype_only() for role in outputs[len(settled) :]]
    return evaluator.rewrite(body, inputs, outputs).jaxpr, inputs, outputs


def _shard_map(evaluator: Evaluator, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    params = equation.params
    outputs: list[Role] = []

    def on_each_device(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        results = evaluator.run(params["jaxpr"], list(map(Value, arrays, _roles(inputs))))
        outputs[:] = [result.role.dtype_only() for result in results]
        return tuple(result.array for result in results)

    axes_name = "manual_axes" if "manual_axes" in params else "newly_manual_axes"  # by jax version
    mapped = jax.shard_map(
        on_each_device,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params[axes_name],
        check_vma=params["check_vma"],
    )
    arrays = mapped(*(value.array for value in inputs))
    return list(map(Value, arrays, outputs))


def _roles(values: Sequence[Value]) -> list[Role]:
    return [value.role for value in values]


def _common(roles: Sequence[Role]) -> Role:
    return HALF if all(role.is_half for role in roles) else PLAIN


def _in_roles(evaluator: Evaluator, values: list[Value], roles: list[Role]) -> list[jax.Array]:
    return [value.in_role(role, evaluator.dtype) for value, role in zip(values, roles, strict=True)]


HANDLERS: dict[str, Handler] = {
    "cond": _cond,
    "jit": _call,
    "remat2": _call,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
