"""A table of which operations a function runs in which dtype."""

import collections
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from functrain._core import checks
from functrain._core.jaxprs import inner_jaxprs
from functrain._core.tables import aligned
from functrain.precision._autocast.tracing import TracedCall

_MOVES = (
    "all_gather all_to_all broadcast_in_dim copy device_put dynamic_slice mesh_cast name ppermute "
    "pvary reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile "
    "transpose unstack"
)
_WITHOUT_ARITHMETIC = {*_MOVES.split(), "convert_element_type", "optimization_barrier"}


def describe(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """A table of the floating operations of `fn(*args, **kwargs)`, with the dtype of each.

    A row counts the operations of one kind and dtype that come from one line of source, in the
    order in which they first run. Casts, reshapes and slices are left out. Nothing is computed.

    Args:
        fn: Any function, such as the result of `autocast`, its gradient, or a trainer's `step`.
        *args: Its arguments.
        **kwargs: Its keywords.

    >>> from functrain.precision import autocast
    >>> def loss(x, w):
    ...     return jnp.tanh(x @ w).sum()
    >>> print(describe(autocast(loss, jnp.bfloat16), jnp.ones((2, 4)), jnp.ones((4, 4))))
    operation    dtype     count  where
    dot_general  bfloat16      1  ... (loss)
    tanh         float32       1  ... (loss)
    reduce_sum   float32       1  ... (loss)
    """
    checks.function("fn", fn)
    counts = collections.Counter(_operations(TracedCall(fn, args, kwargs).jaxpr))
    rows = [["operation", "dtype", "count", "where"]]
    for (name, dtypes, line), count in counts.items():
        rows.append([name, dtypes, str(count), line])
    return "\n".join(aligned(rows, right=[2]))


def _operations(jaxpr: ClosedJaxpr, caller: str = "") -> Iterator[tuple[str, str, str]]:
    """Each operation's name, dtypes and line. One inside JAX's own functions has its caller's."""
    for equation in jaxpr.eqns:
        name, dtypes = equation.primitive.name, _floating_dtypes(equation)
        line = _source_line(equation) or caller
        # A scatter or a reduction holds a jaxpr too, but only to say how it combines two numbers.
        programs = [] if name.startswith(("scatter", "reduce")) else inner_jaxprs(equation)
        for program in programs:
            yield from _operations(program, line)
        if dtypes and not programs and name not in _WITHOUT_ARITHMETIC:
            yield name, dtypes, line


def _floating_dtypes(equation: JaxprEqn) -> str:
    """Each once, the inputs' first. There are two if a product sums in a wider dtype."""
    names = []
    for atom in [*equation.invars, *equation.outvars]:
        dtype = getattr(atom.aval, "dtype", None)
        if dtype is not None and jnp.issubdtype(dtype, jnp.inexact) and dtype.name not in names:
            names.append(dtype.name)
    return ", ".join(names)


def _source_line(equation: JaxprEqn) -> str:
    """`model.py:12:8 (Block.__call__)`, without the file's folder."""
    return os.path.basename(source_info_util.summarize(equation.source_info))
