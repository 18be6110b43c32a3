"""Sums, extremes, sorting and products of matrices."""

from typing import Any, TypeAlias

from functrain.models._graph import Code, Value, dtype_code, literal
from functrain.models._ops.table import call, helpers, rule, templates
from functrain.models._runtime import matrices, statistics

Axes: TypeAlias = int | tuple[int, ...] | None

templates(
    {
        "_is_all_true": "{x}.all()",
        "_is_any_true": "{x}.any()",
        "matmul": "{x} @ {other}",
        "mm bmm": "{x} @ {mat2}",
        "mv": "{x} @ {vec}",
        "dot": "{x} @ {tensor}",
        "outer": "jnp.outer({x}, {vec2})",
        "linalg_inv": "per_matrix(jnp.linalg.inv, {A})",
        "linalg_svdvals": "per_matrix(jnp.linalg.svdvals, {A})",
        "linalg_matrix_exp": "per_matrix(jax.scipy.linalg.expm, {x})",
    },
    promotes=True,
)
helpers({"linalg_solve_triangular": matrices.solve_triangular, "_cdist_forward": statistics.cdist})
helpers({"histc": statistics.histc})


def _axes(x: Value, dim: Axes) -> Axes:
    if x.ndim == 0 or dim == ():
        return None
    return dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim


def _over(x: Value, dim: Axes, keepdim: bool) -> str:
    """The arguments of one of numpy's reductions."""
    axes = _axes(x, dim)
    arguments = [] if axes is None else [f"{axes}"]
    if keepdim:
        arguments.append("keepdims=True")
    return ", ".join(arguments)


def _reduction(names: str, method: str, promotes: bool = True) -> None:
    @rule(names, promotes=promotes)
    def reduce(x: Value, out: Value, dim: Axes = None, keepdim: bool = False) -> str | None:
        if isinstance(out, tuple) or (dim == () and method in ("any", "all")):
            return None
        code = f"{x}.{method}({_over(x, dim, keepdim)})"
        if out.dtype in ("uint8", "int8", "int16") or (out.dtype == "bool" and promotes):
            return f"{code}.astype({dtype_code(out.dtype)})"
        return code


_reduction("sum", "sum")
_reduction("mean", "mean")
_reduction("prod", "prod")
_reduction("amax max", "max")
_reduction("amin min", "min")
for _name in ("any", "all", "argmax", "argmin"):
    _reduction(_name, _name, promotes=False)


def _extreme(name: str) -> None:
    @rule(name)
    def with_indices(x: Value, dim: int, keepdim: bool) -> tuple[str, str]:
        indices = f"{x}.arg{name}({_over(x, dim, keepdim)})"
        if not x.differentiable or x.ndim == 0:
            return f"{x}.{name}({_over(x, dim, keepdim)})", indices
        # The first of equal elements takes the whole gradient.
        values = f"jnp.take_along_axis({x}, {x}.arg{name}({dim}, keepdims=True), {dim})"
        return values if keepdim else f"{values}.squeeze({dim})", indices


_extreme("max")
_extreme("min")


def _along_one_axis(names: str, function: str, of_a_scalar: str = "{x}") -> None:
    @rule(names, promotes=True)
    def along(x: Value, dim: int, half_to_float: bool = False) -> str:
        return f"{function}({x}, {dim % x.ndim})" if x.ndim else of_a_scalar.format(x=x)


_along_one_axis("cumsum", "jnp.cumsum")
_along_one_axis("cumprod", "jnp.cumprod")
_along_one_axis("logcumsumexp", "jax.lax.cumlogsumexp")
_along_one_axis("softmax _softmax", "softmax", "jnp.exp({x} - {x})")
_along_one_axis("_safe_softmax", "safe_softmax", "safe_softmax({x}[None], 0)[0]")
_along_one_axis("log_softmax _log_softmax", "jax.nn.log_softmax", "{x} - {x}")


@rule("logsumexp", promotes=True)
def _logsumexp(x: Value, dim: Axes, keepdim: bool) -> str:
    return f"jax.nn.logsumexp({x}, {_axes(x, dim)}, keepdims={keepdim})"


@rule("var")
def _var(
    x: Value, dim: Axes = None, keepdim: bool = False, correction: Any = None, unbiased: bool = True
) -> str:
    ddof = int(unbiased) if correction is None else correction
    return f"jnp.var({x}, {_axes(x, dim)}, ddof={ddof}, keepdims={keepdim})"


@rule("std")
def _std(
    x: Value, dim: Axes = None, keepdim: bool = False, correction: Any = None, unbiased: bool = True
) -> str:
    return f"root({_var(x, dim, keepdim, correction, unbiased)})"


@rule("var_mean")
def _var_mean(
    x: Value, dim: Axes = None, keepdim: bool = False, correction: Any = None, unbiased: bool = True
) -> tuple[str, str]:
    return _var(x, dim, keepdim, correction, unbiased), f"{x}.mean({_over(x, dim, keepdim)})"


@rule("std_mean")
def _std_mean(
    x: Value, dim: Axes = None, keepdim: bool = False, correction: Any = None, unbiased: bool = True
) -> tuple[str, str]:
    variance, mean = _var_mean(x, dim, keepdim, correction, unbiased)
    return f"root({variance})", mean


@rule("linalg_vector_norm", promotes=True)
def _vector_norm(x: Value, ord: float, dim: Axes, keepdim: bool) -> str:
    return call(statistics.vector_norm, x, ord=ord, axis=_axes(x, dim), keepdims=keepdim)


@rule("sort")
def _sort(x: Value, dim: int, descending: bool, stable: bool | None = None) -> Any:
    if x.ndim == 0:
        return f"{x}", "jnp.array(0)"
    return call(statistics.sort, x, dim, descending=descending)


@rule("topk")
def _topk(x: Value, k: Any, dim: int, largest: bool, sorted: bool) -> Any:
    if x.ndim == 0:
        return f"{x}", "jnp.array(0)"
    return call(statistics.topk, x, k, axis=dim, largest=largest)


@rule("cummax")
def _cummax(x: Value, dim: int) -> str | None:
    return call(statistics.cummax, x, dim) if x.ndim else None


@rule("einsum", promotes=True)
def _einsum(equation: str, tensors: tuple[Value, ...], path: object) -> str:
    return f"jnp.einsum({literal(equation.replace(' ', ''))}, {', '.join(map(str, tensors))})"


@rule("addmm baddbmm", promotes=True)
def _addmm(
    x: Value,
    beta: Any,
    alpha: Any,
    mat1: Value | None = None,
    mat2: Value | None = None,
    batch1: Value | None = None,
    batch2: Value | None = None,
) -> str:
    product = f"{mat1 or batch1} @ {mat2 or batch2}"
    if alpha != 1:
        product = f"{literal(alpha)} * ({product})"
    if beta == 0:  # even a NaN in `x` is then ignored
        return product
    return f"{product} + {x}" if beta == 1 else f"{product} + {literal(beta)} * {x}"


@rule("addbmm", promotes=True)
def _addbmm(x: Value, batch1: Value, batch2: Value, beta: Any, alpha: Any) -> str:
    product = f"{literal(alpha)} * ({batch1} @ {batch2}).sum(0)"
    return f"{product} + {literal(beta)} * {x}" if beta else product


@rule("bilinear")
def _bilinear(input1: Value, input2: Value, weight: Value, bias: Value | None) -> str:
    product = f"jnp.einsum('...i,oij,...j->...o', {input1}, {weight}, {input2})"
    return product if bias is None else f"{product} + {bias}"


@rule("linalg_det")
def _det(A: Value) -> str | None:
    return None if 0 in A.shape else f"per_matrix(jnp.linalg.det, {A})"


@rule("linalg_slogdet")
def _slogdet(A: Value) -> str | None:
    return None if 0 in A.shape else f"per_matrix(jnp.linalg.slogdet, {A})"


@rule("linalg_solve")
def _solve(A: Value, B: Value, out: Value) -> str:
    if B.ndim == 1 or out.ndim == A.ndim - 1:
        return f"per_matrix(jnp.linalg.solve, {A}, {B}[..., None])[..., 0]"
    return f"per_matrix(jnp.linalg.solve, {A}, {B})"


@rule("linalg_cholesky")
def _cholesky(x: Value, upper: bool) -> str:
    return f"per_matrix(jnp.linalg.cholesky, {x})" + ".mT" * upper


@rule("_pdist_forward")
def _pdist(x: Value, p: float) -> str:
    return f"{call(statistics.cdist, x, x, p)}[np.triu_indices({x.shape[0]}, 1)]"


@rule("kthvalue")
def _kthvalue(x: Value, k: Any, dim: int, keepdim: bool) -> str | None:
    return call(statistics.kth_value, x, k, dim, keepdims=keepdim) if x.ndim else None


@rule("median")
def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> str | None:
    if dim is None:
        return call(statistics.median, x)
    return _kthvalue(x, Code(f"({x.shape[dim]} + 1) // 2"), dim, keepdim) if x.ndim else None


@rule("_grouped_mm")
def _grouped_mm(x: Value, mat2: Value, offs: Value | None) -> str | None:
    if (x.ndim, mat2.ndim) != (2, 3):
        return None
    return call(matrices.grouped_matmul, x, mat2, offs)


@rule("transformers::grouped_mm_fallback")
def _grouped_mm_fallback(x: Value, weight: Value, offs: Value) -> str | None:
    return _grouped_mm(x, weight, offs)


def _fourier(name: str) -> None:
    @rule(f"fft_{name}")
    def along_one(x: Value, n: Any, dim: int, norm: str | None) -> str:
        return f"jnp.fft.{name}({x}, {n}, {dim}, {norm!r})"


for _name in ("fft", "ifft", "rfft", "irfft"):
    _fourier(_name)


def _scaled_fourier(code: str, normalization: int, sizes: str) -> str:
    return f"{code} / float(np.prod({sizes})) ** {normalization / 2}" if normalization else code


@rule("_fft_c2c")
def _fft_c2c(x: Value, dim: tuple[int, ...], normalization: int, forward: bool) -> str:
    name, norm = ("fftn", "backward") if forward else ("ifftn", "forward")
    code = f"jnp.fft.{name}({x}, axes={dim}, norm={norm!r})"
    return _scaled_fourier(code, normalization, f"{[x.shape[axis] for axis in dim]}")


@rule("_fft_r2c")
def _fft_r2c(x: Value, dim: tuple[int, ...], normalization: int, onesided: bool) -> str:
    code = f"jnp.fft.{'rfftn' if onesided else 'fftn'}({x}, axes={dim})"
    return _scaled_fourier(code, normalization, f"{[x.shape[axis] for axis in dim]}")


@rule("_fft_c2r")
def _fft_c2r(
    x: Value, out: Value, dim: tuple[int, ...], normalization: int, last_dim_size: Any
) -> str:
    sizes = f"{[out.shape[axis] for axis in dim]}"
    return _scaled_fourier(f"jnp.fft.irfftn({x}, {sizes}, {dim}, 'forward')", normalization, sizes)
