"""`autocast` and `no_autocast`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.typing import DTypeLike

from functrain._base import checks
from functrain._base.types import PyTree
from functrain.precision._autocast.interpreter import NO_AUTOCAST, Interpreter

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def autocast(fn: Callable[_Arguments, _Result], dtype: DTypeLike) -> Callable[_Arguments, _Result]:
    """`fn` in mixed precision, like `torch.autocast("cuda", dtype)`. Its weights stay float32.

    Products and convolutions run in `dtype`, forward and backward. Sums, powers, `exp` and `log`
    run in float32, and so do the norms, softmaxes and losses that are made of them. Other
    operations follow their inputs. As in torch, a result has the dtype of its last operation.

    Take the gradient of the returned function: `jax.grad(autocast(loss_fn, dtype))`.

    Args:
        fn: A function written for float32. It is traced, as by `jax.jit`. Its arguments and
            results can be any pytrees, with leaves that are not arrays too.
        dtype: `jnp.bfloat16` or `jnp.float16`. `jnp.float32` turns autocast off.

    >>> x, w = jnp.full((2, 4), 10.0), jnp.full((4, 4), 10.0)
    >>> autocast(lambda x, w: jax.nn.relu(x @ w), jnp.float16)(x, w).dtype
    dtype('float16')
    >>> autocast(lambda x, w: jnp.mean((x @ w) ** 2), jnp.float16)(x, w)
    Array(160000., dtype=float32)
    """
    checks.function("fn", fn)
    half = checks.floating_dtype("dtype", dtype)
    if half == jnp.float32:
        return fn
    if half not in (jnp.bfloat16, jnp.float16):
        raise ValueError(f"autocast's dtype must be bfloat16, float16 or float32, got {half}")
    interpreter = Interpreter(half)

    @functools.wraps(fn, updated=())
    def in_mixed_precision(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        jaxpr, rebuild = trace(fn, args, kwargs)
        result: _Result = rebuild([value.array for value in interpreter.run(jaxpr, [])])
        return result

    return in_mixed_precision


def no_autocast(fn: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`fn` as a region that `autocast` leaves as it was written, in float32.

    It is torch's `autocast(enabled=False)` with `.float()` on the inputs. Outside `autocast`, it
    changes nothing.

    Args:
        fn: The part of a model that needs float32, such as a router or rotary angles.

    >>> angles = no_autocast(lambda positions, frequencies: positions @ frequencies)
    >>> autocast(angles, jnp.bfloat16)(jnp.array([[4001.0]]), jnp.array([[0.5]]))
    Array([[2000.5]], dtype=float32)
    """
    checks.function("fn", fn)

    @functools.wraps(fn, updated=())
    def as_written(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.named_scope(NO_AUTOCAST):
            return fn(*args, **kwargs)

    return as_written


def trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ClosedJaxpr, Callable[[list[jax.Array]], PyTree]]:
    """A jaxpr of one call, and a function from that jaxpr's outputs to the call's result.

    The jaxpr has no inputs. It closes over the arguments, so that none needs to be an array.
    """
    results = []

    def call() -> list[jax.Array]:
        # New containers, as under `jit`, since nnx layers write into the boxes that they are given.
        own_args, own_kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs))
        leaves, structure = jax.tree.flatten(fn(*own_args, **own_kwargs))
        results.append((leaves, structure))
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(call)()
    leaves, structure = results.pop()
    computed = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]

    def rebuild(arrays: list[jax.Array]) -> PyTree:
        for index, array in zip(computed, arrays, strict=True):
            leaves[index] = array if isinstance(array, jax.Array) else jnp.asarray(array)
        return jax.tree.unflatten(structure, leaves)

    return jaxpr, rebuild
