"""Float32 between the products, at the memory of half precision.

The cheap operations that lead from one product to the next form a stretch, which runs under
`jax.checkpoint`. So the backward pass keeps the half result that the stretch starts from, and
computes the float32 values again when it gets there.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from functrain._core.jaxprs import bind, inner_jaxprs, type_of, where_written


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR = _names(
    "add add_any broadcast_in_dim concatenate convert_element_type copy dynamic_slice "
    "dynamic_update_slice gather iota neg pad pvary reduce_sum reduce_window_sum reshape rev slice "
    "split squeeze stack stop_gradient sub tile transpose unstack"
)
"""Their derivatives need no floating-point value."""

_CHEAP = _LINEAR | _names(
    "abs acos acosh and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh cumsum div eq erf "
    "erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max "
    "min mul ne not or pow reduce_and reduce_max reduce_min reduce_or reduce_window_max "
    "reduce_window_min rem round rsqrt select_n sign sin sinh sqrt square tan tanh"
)

_CALLS = _names("custom_jvp_call jit")

_RUNNING_SUM = "functrain_running_sum"

_Stretch = list[JaxprEqn]


def evaluate(jaxpr: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """The outputs of `jaxpr`, with each of its stretches under `jax.checkpoint`."""
    program = jaxpr.jaxpr
    values = dict(zip(program.invars, arguments, strict=True))
    values.update(zip(program.constvars, jaxpr.consts, strict=True))
    stretches = _stretches(program)
    unread = collections.Counter(_variables(program.outvars))
    for stretch in stretches:
        unread.update(_inputs(stretch))

    for stretch in stretches:
        inputs = {variable: values[variable] for variable in _inputs(stretch)}
        outputs = [variable for step in stretch for variable in step.outvars if unread[variable]]
        values.update(zip(outputs, _run(stretch, inputs, outputs), strict=True))
        for variable in inputs:
            unread[variable] -= 1
            if not unread[variable]:
                del values[variable]
    return [_read(values, atom) for atom in program.outvars]


def _stretches(jaxpr: Jaxpr) -> list[_Stretch]:
    """The equations in groups, in an order that can be run. One that is not cheap is alone.

    A cheap equation waits until its result is needed. So in `silu(x @ w) * (x @ v)`, the SiLU
    joins the multiplication, although a product is written between them.
    """
    waiting: dict[Var, int] = {}

    def leading_to(variables: list[Var]) -> _Stretch:
        positions = []
        while variables:
            position = waiting.get(variables.pop())
            if position is not None:
                positions.append(position)
                variables += _variables(jaxpr.eqns[position].invars)
                for output in jaxpr.eqns[position].outvars:
                    waiting.pop(output, None)
        return [jaxpr.eqns[position] for position in sorted(positions)]

    stretches = []
    for position, equation in enumerate(jaxpr.eqns):
        if _is_made_of(equation, _CHEAP):
            waiting.update(dict.fromkeys(equation.outvars, position))
        else:
            stretches += [leading_to([variable]) for variable in _variables(equation.invars)]
            stretches.append([equation])
    stretches.append(leading_to(_variables(jaxpr.outvars)))
    return [stretch for stretch in stretches if stretch]


def _run(stretch: _Stretch, inputs: dict[Var, Any], outputs: list[Var]) -> list[Any]:
    is_cheap = _is_made_of(stretch[0], _CHEAP)
    recomputes = is_cheap and not all(_is_made_of(equation, _LINEAR) for equation in stretch)

    def run(*arrays: Any) -> list[Any]:
        values = dict(zip(inputs, arrays, strict=True))
        for equation in stretch:
            with where_written(equation):
                results = bind(equation, [_read(values, atom) for atom in equation.invars])
                if recomputes and _adds_to_an_input(equation, inputs):
                    results = checkpoint_name(results, _RUNNING_SUM)
            values.update(zip(equation.outvars, results, strict=True))
        return [values[variable] for variable in outputs]

    if recomputes:
        return list(jax.checkpoint(run, policy=_is_kept)(*inputs.values()))
    return run(*inputs.values())


def _adds_to_an_input(equation: JaxprEqn, inputs: dict[Var, Any]) -> bool:
    """As a residual stream does. The sum takes less memory than its two terms."""
    if equation.primitive.name != "add":
        return False
    shape = type_of(equation.outvars[0]).shape
    return any(x in inputs and type_of(x).shape == shape for x in _variables(equation.invars))


def _is_kept(primitive: Any, *_: Any, **params: Any) -> bool:
    """Running sums, and the statistics of norms and softmaxes, which are small."""
    if primitive.name == "name":
        return bool(params["name"] == _RUNNING_SUM)
    return primitive.name in ("reduce_max", "reduce_sum")


def _is_made_of(equation: JaxprEqn, names: frozenset[str]) -> bool:
    if equation.primitive.name not in _CALLS:
        return equation.primitive.name in names
    return all(_is_made_of(inner, names) for inner in inner_jaxprs(equation)[0].eqns)


def _inputs(stretch: _Stretch) -> list[Var]:
    own = {variable for equation in stretch for variable in equation.outvars}
    read = [variable for equation in stretch for variable in _variables(equation.invars)]
    return [variable for variable in dict.fromkeys(read) if variable not in own]


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _read(values: dict[Var, Any], atom: Var | Literal) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]
