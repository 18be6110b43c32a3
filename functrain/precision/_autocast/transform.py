"""`autocast` and `no_autocast`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from functrain._core import checks
from functrain.precision._autocast.interpreter import Interpreter
from functrain.precision._autocast.products import NO_AUTOCAST
from functrain.precision._autocast.tracing import TracedCall

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def autocast(fn: Callable[_Arguments, _Result], dtype: DTypeLike) -> Callable[_Arguments, _Result]:
    """`fn` in mixed precision, like `torch.autocast("cuda", dtype)`. Its weights stay float32.

    Matrix products and convolutions run in `dtype`, forward and backward, and the backward pass
    keeps their operands and results in it. All else runs as it was written, so whatever you cast
    to float32 is computed in float32, and the results have the dtypes that they have without it.

    Take the gradient of the returned function: `jax.grad(autocast(loss_fn, dtype))`.

    Args:
        fn: A function written for float32. It is traced, as by `jax.jit`. Its arguments and
            results can be any pytrees, with leaves that are not arrays too. An nnx module among
            the arguments keeps what the call changes in it, such as BatchNorm's statistics.
        dtype: `jnp.bfloat16` or `jnp.float16`. `jnp.float32` turns autocast off.

    >>> x, w = jnp.full((2, 4), 10.0), jnp.full((4, 4), 10.0)
    >>> autocast(jnp.matmul, jnp.bfloat16)(x + 0.01, w)[0, 0]
    Array(400., dtype=float32)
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
        call = TracedCall(fn, args, kwargs)
        result: _Result = call.finish(interpreter.run(call.jaxpr, []))
        return result

    return in_mixed_precision


def no_autocast(fn: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`fn` as a region that `autocast` leaves as it was written, in float32.

    It is torch's `autocast(enabled=False)` with `.float()` on the inputs. Outside `autocast`, it
    changes nothing.

    Args:
        fn: The part of a model that needs float32, such as the product of a router.

    >>> scores = no_autocast(lambda hidden, kernel: hidden @ kernel)
    >>> autocast(scores, jnp.bfloat16)(jnp.array([[4001.0, 1.0]]), jnp.full((2, 1), 0.5))
    Array([[2001.]], dtype=float32)
    """
    checks.function("fn", fn)

    @functools.wraps(fn, updated=())
    def as_written(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.named_scope(NO_AUTOCAST):
            return fn(*args, **kwargs)

    return as_written
