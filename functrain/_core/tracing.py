"""Functions that compile once, whether they are called under `jit` or without it.

Without `jit`, JAX compiles each new closure that it is given, and keeps the result for good. So a
call that nothing traces runs as plain Python here.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from functrain._core.types import PyTree

_Result = TypeVar("_Result")


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def once_per_shape(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """A function of one leaf that is traced once for each shape, not once for each leaf."""
    jitted = jax.jit(function)

    def call(*arguments: PyTree) -> _Result:
        if not is_traced(arguments):
            return function(*arguments)
        result: _Result = jitted(*arguments)
        return result

    return call


def apply_if(due: jax.Array, function: Callable[[_Result], _Result], value: _Result) -> _Result:
    """`function(value)` if `due`, and otherwise `value`."""
    if not is_traced(due):
        return function(value) if due else value
    result: _Result = jax.lax.cond(due, function, lambda same: same, value)
    return result


def while_loop(
    goes_on: Callable[[_Result], jax.Array], function: Callable[[_Result], _Result], value: _Result
) -> _Result:
    """`jax.lax.while_loop`."""
    while not is_traced(value):
        flag = goes_on(value)
        if is_traced(flag):
            break
        if not flag:
            return value
        value = function(value)
    return jax.lax.while_loop(goes_on, function, value)


def scan(
    function: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, rows: PyTree
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`, over at least one row."""
    if is_traced((carry, rows)):
        return jax.lax.scan(function, carry, rows)
    columns, structure = jax.tree.flatten(rows)
    outputs = []
    for index in range(len(columns[0])):
        row = jax.tree.unflatten(structure, [column[index] for column in columns])
        carry, output = function(carry, row)
        outputs.append(output)
    return carry, jax.tree.map(lambda *values: jnp.stack(values), *outputs)
