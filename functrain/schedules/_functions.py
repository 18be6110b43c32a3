"""torch's schedulers that take a Python function."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from functrain._core import checks
from functrain._core.jaxprs import all_equations, bind, inner_jaxprs, type_of, walk
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._factors import scaled
from functrain.schedules._steps import as_float, check_rate


@schedule_factory
def lambda_lr(lr: Scalar, lr_lambda: Schedule, *, total_steps: int | None = None) -> Schedule:
    """`LambdaLR`: `lr * lr_lambda(step)`.

    Args:
        lr: The rate that the function's value multiplies.
        lr_lambda: A function of the step. Without `total_steps`, JAX must be able to trace it, and
            it gets an int32, or a float at the steps where a product of integers would overflow.
        total_steps: With it, `lr_lambda` may be any Python function. It is called for steps 0 to
            `total_steps` now, and the last value holds after that.

    >>> lambda_lr(1.0, lambda step: 0.5 if step < 2 else 1.0, total_steps=9)(jnp.arange(3)).tolist()
    [0.5, 0.5, 1.0]
    """
    lr, factor = check_rate(lr), as_schedule("lr_lambda", lr_lambda, total_steps)
    return lambda step: lr * factor(step)


@schedule_factory
def multiplicative_lr(
    lr: Scalar, lr_lambda: Callable[[int], float], *, total_steps: int
) -> Schedule:
    """`MultiplicativeLR`: `lr * lr_lambda(1) * ... * lr_lambda(step)`.

    Args:
        lr: The rate at step 0.
        lr_lambda: Any Python function, which gives what a step multiplies the rate by.
        total_steps: `lr_lambda` is called up to this step now, and the last rate holds after it.

    >>> multiplicative_lr(1.0, lambda step: 0.5, total_steps=9)(jnp.arange(3)).tolist()
    [1.0, 0.5, 0.25]
    """
    factors = _values("lr_lambda", lr_lambda, 1, total_steps)
    return scaled(lr, _looked_up(np.cumprod([1.0, *factors])))


def as_schedule(name: str, function: Schedule, total_steps: int | None, first: int = 0) -> Schedule:
    """`function` as a table if there is a number of steps, and otherwise as JAX traces it."""
    if total_steps is not None:
        values = _values(name, function, first, total_steps + first)
        return _looked_up(np.array([0.0] * first + values))
    checks.function(name, function)
    try:
        jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), jnp.int32))
        if any(map(_multiplies_integers, all_equations(jaxpr))):
            jax.eval_shape(function, jax.ShapeDtypeStruct((), jnp.float32))
            function = _without_overflow(function)
    except TypeError as error:  # all of JAX's complaints about tracers are TypeErrors
        raise TypeError(
            f"JAX cannot trace {name}, as with an if statement, the math module, or an index that "
            "may overflow. Give total_steps, and its values are tabulated instead."
        ) from error
    return lambda step: as_float(jnp.vectorize(function)(step))


def _without_overflow(function: Schedule) -> Schedule:
    """Python's integers have no end, but in int32 `step ** 2` wraps around at step 46,341."""

    def value_at(step: jax.Array) -> jax.Array:
        overflows = [jnp.array(False)]

        def watch(equation: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
            if _multiplies_integers(equation):
                [product] = bind(equation, [as_float(value) for value in inputs])
                overflows.append(jnp.any(jnp.abs(product) >= 2.0**30))
            for inner in inner_jaxprs(equation):  # whose products cannot be watched
                overflows.append(jnp.array(any(map(_multiplies_integers, all_equations(inner)))))
            return bind(equation, inputs)

        [value] = walk(jax.make_jaxpr(function)(step), [step], watch)
        return jnp.where(jnp.any(jnp.stack(overflows)), function(as_float(step)), value)

    return value_at


def _multiplies_integers(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in ("mul", "integer_pow", "square"):
        return False
    return bool(jnp.issubdtype(type_of(equation.outvars[0]).dtype, jnp.integer))


def _values(name: str, function: Schedule, first: int, last: int) -> list[float]:
    checks.function(name, function)
    values = []
    for step in range(first, checks.integer("total_steps", last) + 1):
        value = float(function(step))
        if not math.isfinite(value):
            raise ValueError(f"{name}({step}) must be finite, got {value}")
        values.append(value)
    return values


def _looked_up(table: np.ndarray) -> Schedule:
    """The schedule whose values are `table`. The last one holds after that."""
    return lambda step: as_float(table)[jnp.clip(step.astype(jnp.int32), 0, len(table) - 1)]
