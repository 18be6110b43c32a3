"""Draws. Each takes the next of `keys`, in the form that `models.draws` can list."""

from typing import Any

from functrain.models._graph import Value, dtype_code, literal
from functrain.models._ops.table import call, rule
from functrain.models._runtime import randomness


@rule("dropout")
def _dropout(x: Value, p: float, train: bool | None) -> str:
    return call(randomness.dropout, x, p, train) if p else f"{x}"


@rule("native_dropout")
def _native_dropout(x: Value, p: float, train: bool | None) -> str | tuple[str, str]:
    if train is False:
        return f"{x}", f"jnp.ones({x.shape}, bool)"
    mask, scale = f"keep_mask(next(keys), {p}, {x.shape})", 1 / (1 - p) if p < 1 else 0
    return f"(lambda keep: (jnp.where(keep, {x} * {scale}, 0), keep))({mask})"


@rule("bernoulli")
def _bernoulli(x: Value, p: Any = None) -> str:
    chance = x if p is None else literal(p)
    return f"jax.random.bernoulli(next(keys), {chance}, {x.shape}).astype({dtype_code(x.dtype)})"


def _standard(kind: str, out: Value) -> str:
    return f"jax.random.{kind}(next(keys), {out.shape}, {dtype_code(out.dtype)})"


@rule("rand rand_like")
def _rand(out: Value, x: Any = None, size: Any = None) -> str:
    return _standard("uniform", out)


@rule("randn randn_like")
def _randn(out: Value, x: Any = None, size: Any = None) -> str:
    return _standard("normal", out)


@rule("uniform")
def _uniform(x: Value, start: float, to: float) -> str:
    return f"jax.random.uniform(next(keys), {x.shape}, {dtype_code(x.dtype)}, {start}, {to})"


@rule("normal normal_functional")
def _normal(out: Value, mean: Any, std: Any, x: Any = None, size: Any = None) -> str:
    if (mean, std) == (0, 1):
        return _standard("normal", out)
    return f"jax.lax.stop_gradient({mean} + {std} * {_standard('normal', out)})"


@rule("exponential")
def _exponential(x: Value, lambd: float) -> str:
    return f"{_standard('exponential', x)} / {lambd}"


@rule("randint randint_like")
def _randint(out: Value, high: Any, low: Any = 0, x: Any = None, size: Any = None) -> str:
    draw = f"jax.random.randint(next(keys), {out.shape}, {low}, {high})"
    return draw if out.dtype == "int64" else f"{draw}.astype({dtype_code(out.dtype)})"


@rule("randperm")
def _randperm(out: Value, n: Any) -> str:
    return f"jax.random.permutation(next(keys), {n}).astype({dtype_code(out.dtype)})"
