"""A walk over a jaxpr's equations, for transformations that handle each equation their own way."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

_Value = TypeVar("_Value")


def _unchanged(constant: Any) -> Any:
    return constant


def walk(
    jaxpr: ClosedJaxpr | Jaxpr,
    arguments: Sequence[_Value],
    handle: Callable[[JaxprEqn, list[_Value]], Sequence[_Value]],
    constant: Callable[[Any], _Value] = _unchanged,
) -> list[_Value]:
    """The outputs of `jaxpr`. A value is dropped after its last use, so memory stays small.

    Args:
        jaxpr: What to evaluate.
        arguments: One value for each of its inputs: an array, or whatever `handle` works on.
        handle: Takes an equation and its inputs' values, and returns its outputs' values. It runs
            at the equation's source line and in its name scope. `bind` evaluates it as written.
        constant: Makes a value from a literal, or from a constant that the jaxpr closes over.

    >>> jaxpr = jax.make_jaxpr(lambda x: 2 * x + 1)(3.0)
    >>> float(walk(jaxpr, [3.0], bind)[0])
    7.0
    """
    closed = as_closed(jaxpr)
    program = closed.jaxpr
    values: dict[Var, _Value] = dict(zip(program.invars, arguments, strict=True))
    for variable, value in zip(program.constvars, closed.consts, strict=True):
        values[variable] = constant(value)

    def read(atom: Var | Literal) -> _Value:
        if isinstance(atom, Literal):
            return constant(atom.val)
        return values[atom]

    for equation, dead in zip(program.eqns, _dead_after(program), strict=True):
        with where_written(equation):
            outputs = handle(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
        for variable in dead:
            del values[variable]
    return [read(atom) for atom in program.outvars]


def bind(equation: JaxprEqn, inputs: Sequence[Any], **changed_params: Any) -> list[Any]:
    """The outputs of `equation` for these inputs, as it was written but for `changed_params`."""
    primitive = equation.primitive
    params = primitive.get_bind_params({**equation.params, **changed_params})
    result = primitive.bind(*inputs, **params)
    return list(result) if primitive.multiple_results else [result]


def inner_jaxprs(equation: JaxprEqn) -> list[ClosedJaxpr]:
    """The jaxprs in an equation's parameters, such as a loop's body or a `cond`'s branches."""
    found = []
    for param in equation.params.values():
        candidates = param if isinstance(param, tuple | list) else [param]
        for candidate in candidates:
            if isinstance(candidate, ClosedJaxpr | Jaxpr):
                found.append(as_closed(candidate))
    return found


def all_equations(jaxpr: ClosedJaxpr | Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation in order, each followed by those inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def as_closed(jaxpr: ClosedJaxpr | Jaxpr) -> ClosedJaxpr:
    """Some primitives, such as `remat` and `shard_map`, hold a jaxpr with no list of constants."""
    if isinstance(jaxpr, ClosedJaxpr):
        return jaxpr
    return ClosedJaxpr(jaxpr, ())


def type_of(atom: Var | Literal) -> ShapedArray:
    """The shape and dtype of an equation's input or output that is an array."""
    return cast(ShapedArray, atom.aval)


def _dead_after(jaxpr: Jaxpr) -> list[set[Var]]:
    """For each equation, the variables that nothing after it reads."""
    needed = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    dead = []
    for equation in reversed(jaxpr.eqns):
        read = {atom for atom in equation.invars if isinstance(atom, Var)}
        dead.append(read.union(equation.outvars) - needed)
        needed |= read
    return dead[::-1]


@contextlib.contextmanager
def where_written(equation: JaxprEqn) -> Iterator[None]:
    """So that errors and profiles name the user's line and scope, not this walk."""
    source = equation.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=name_stack),
        equation.ctx.manager,
    ):
        yield
