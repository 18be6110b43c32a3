"""Operations on each element by itself."""

from typing import Any

from functrain.models._graph import Code, Value, dtype_code, literal
from functrain.models._ops.table import call, cast, helpers, rule, templates
from functrain.models._runtime import elementwise

_SAME_NAME = (
    "acos acosh asin asinh atan atanh ceil cos cosh deg2rad exp exp2 expm1 floor log log10 log1p "
    "log2 rad2deg sign sin sinc sinh sqrt square tan tanh trunc"
)
templates({name: f"jnp.{name}({{x}})" for name in _SAME_NAME.split()}, promotes=True)
templates(
    {
        "neg negative": "-{x}",
        "reciprocal": "1 / {x}",
        "rsqrt": "jax.lax.rsqrt({x})",
        "erf": "jax.lax.erf({x})",
        "erfc": "jax.lax.erfc({x})",
        "erfinv": "jax.lax.erf_inv({x})",
        "lgamma": "jax.lax.lgamma({x})",
        "special_ndtri": "jax.scipy.special.ndtri({x})",
        "special_i0e": "jax.lax.bessel_i0e({x})",
        "special_i1e": "jax.lax.bessel_i1e({x})",
        "i0": "jnp.exp(absolute({x})) * jax.lax.bessel_i0e({x})",
        "special_i1": "jax.scipy.special.i1({x})",
        "true_divide": "{x} / {other}",
        "floor_divide": "{x} // {other}",
        "remainder": "{x} % {other}",
        "fmod": "jnp.fmod({x}, {other})",
        "hypot": "jnp.hypot({x}, {other})",
        "logaddexp": "jnp.logaddexp({x}, {other})",
        "maximum max": "jnp.maximum({x}, {other})",
        "minimum min": "jnp.minimum({x}, {other})",
        "fmax": "jnp.where(({x} >= {other}) | jnp.isnan({other}), {x}, {other})",
        "fmin": "jnp.where(({x} <= {other}) | jnp.isnan({other}), {x}, {other})",
        "gcd": "jnp.gcd({x}, {other})",
        "bitwise_and __and__": "{x} & {other}",
        "bitwise_or __or__": "{x} | {other}",
        "bitwise_xor __xor__": "{x} ^ {other}",
        "bitwise_not": "~{x}",
        "bitwise_left_shift __lshift__": "{x} << {other}",
        "bitwise_right_shift __rshift__": "{x} >> {other}",
        "logical_and": "{x} & {other}",
        "logical_or": "{x} | {other}",
        "logical_xor": "{x} ^ {other}",
        "logical_not": "~{x}",
        "masked_fill": "jnp.where({mask}, {value}, {x})",
        "relu": "jax.nn.relu({x})",
        "relu6": "jax.nn.relu6({x})",
        "sigmoid": "jax.nn.sigmoid({x})",
        "log_sigmoid": "jax.nn.log_sigmoid({x})",
        "silu": "jax.nn.silu({x})",
        "mish": "jax.nn.mish({x})",
        "hardsigmoid": "jax.nn.hard_sigmoid({x})",
        "hardswish": "jax.nn.hard_swish({x})",
        "glu": "jax.nn.glu({x}, {dim})",
        "leaky_relu": "jnp.where({x} > 0, {x}, {negative_slope} * {x})",
        "threshold": "jnp.where({x} <= {threshold}, {value}, {x})",
        "lcm": "jnp.lcm({x}, {other})",
        "igamma": "jax.scipy.special.gammainc({x}, {other})",
        "igammac": "jax.scipy.special.gammaincc({x}, {other})",
        "special_log_ndtr": "jax.scipy.special.log_ndtr({x})",
    },
    promotes=True,
)
templates(
    {
        "complex": "jax.lax.complex(*jnp.broadcast_arrays({real}, {imag}))",
        "isnan": "jnp.isnan({x})",
        "isinf": "jnp.isinf({x})",
        "isfinite": "jnp.isfinite({x})",
        "signbit": "jnp.signbit({x})",
        "real": "jnp.real({x})",
        "imag": "jnp.imag({x})",
        "_conj conj_physical": "jnp.conj({x})",
        "polar": "{abs} * jnp.exp(1j * {angle})",
        "view_as_real": "jnp.stack([{x}.real, {x}.imag], -1)",
        "view_as_complex": "jax.lax.complex({x}[..., 0], {x}[..., 1])",
    }
)
helpers(
    {
        "hardtanh": elementwise.hardtanh,
        "gelu": elementwise.gelu,
        "elu": elementwise.elu,
        "softplus": elementwise.softplus,
        "atan2": elementwise.atan2,
        "xlogy": elementwise.xlogy,
        "special_xlog1py": elementwise.xlog1py,
        "digamma": elementwise.digamma,
    },
    promotes=True,
)


def _scaled(value: Any, alpha: Any) -> str:
    return literal(value) if alpha == 1 else f"{literal(alpha)} * {literal(value)}"


@rule("add", promotes=True)
def _add(x: Any, other: Any, alpha: Any = 1) -> str:
    if other == 0 and isinstance(x, Value):
        return f"{x}"
    return f"{literal(x)} + {_scaled(other, alpha)}"


@rule("mul multiply", promotes=True)
def _mul(x: Any, other: Any) -> str:
    return f"{x}" if other == 1 and isinstance(x, Value) else f"{literal(x)} * {literal(other)}"


@rule("sub subtract", promotes=True)
def _sub(x: Any, other: Any, alpha: Any = 1) -> str:
    return f"{literal(x)} - {_scaled(other, alpha)}"


@rule("rsub", promotes=True)
def _rsub(x: Value, other: Any, alpha: Any = 1) -> str:
    return f"{literal(other)} - {_scaled(x, alpha)}"


@rule("div divide", promotes=True)
def _div(x: Any, other: Any, out: Value, rounding_mode: str | None = None) -> str:
    x, other = literal(x), literal(other)
    if rounding_mode is None:
        return f"{x} / {other}"
    if rounding_mode == "floor":
        return f"{x} // {other}"
    if out.is_float:
        return f"jnp.trunc({x} / {other})"
    return f"({x} - jnp.fmod({x}, {other})) // {other}"


@rule("pow", promotes=True)
def _pow(x: Any, exponent: Any) -> str:
    if isinstance(exponent, Value) and exponent.is_float:
        return call(elementwise.power, x, exponent)
    if isinstance(exponent, float) and exponent.is_integer():
        exponent = int(exponent)  # JAX then multiplies, as torch does
    return f"({literal(x)}) ** {literal(exponent)}"


@rule("round")
def _round(x: Value, decimals: int = 0) -> str:
    return f"jnp.round({x}, {decimals})" if decimals else f"jnp.round({x})"


@rule("clamp clip clamp_min clamp_max", promotes=True)
def _clamp(x: Value, min: Any = None, max: Any = None) -> str:
    if isinstance(min, Value) and min.differentiable and max is not None:
        # Between equal bounds, torch gives the lower one no gradient.
        min = Code(f"jnp.where({min} == {max}, jax.lax.stop_gradient({min}), {min})")
    return call(elementwise.clamp, x, min, max)


@rule("abs")
def _abs(x: Value) -> str:
    return call(elementwise.absolute, x) if x.is_float and x.differentiable else f"jnp.abs({x})"


@rule("where", promotes=True)
def _where(condition: Value, x: Any, other: Any, out: Value) -> str:
    code = f"jnp.where({condition}, {literal(x)}, {literal(other)})"
    if isinstance(x, Value) or isinstance(other, Value):
        return code
    return f"{code}.astype({dtype_code(out.dtype)})"


@rule("nan_to_num")
def _nan_to_num(x: Value, nan: float | None, posinf: float | None, neginf: float | None) -> str:
    limits = f"posinf={literal(posinf)}, neginf={literal(neginf)}"
    return f"jnp.nan_to_num({x}, nan={literal(nan or 0.0)}, {limits})"


def _comparison(name: str, operator: str) -> None:
    @rule(name)
    def compare(x: Value, other: Any) -> str:
        if isinstance(other, Value) and x.is_float and other.ndim == 0 < x.ndim:
            other = cast(other, x.dtype)  # in torch, a single number does not widen an array
        return f"{x} {operator} {literal(other)}"


for _name, _operator in {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}.items():
    _comparison(_name, _operator)


@rule("to _to_copy type_as convert_element_type")
def _to(x: Value, out: Value, other: Value | None = None) -> str:
    # It still matters if the model is called with weights in half precision.
    if x.dtype == out.dtype == "float32" and x.differentiable and other is None:
        return f"{x}.astype(jnp.float32)"
    return f"{cast(x, out.dtype)}"


@rule("detach")
def _detach(x: Value) -> str:
    return f"jax.lax.stop_gradient({x})" if x.differentiable else f"{x}"
