"""Operations that make arrays, or move their elements."""

from typing import Any

from functrain.models._graph import Size, Value, dtype_code, literal
from functrain.models._ops.table import call, cast, helpers, rule, templates
from functrain.models._runtime import arrays

Sizes = tuple[int | Size, ...]

templates(
    {
        "alias clone contiguous lift_fresh_copy resolve_conj resolve_neg positive": "{x}",
        "t numpy_T": "{x}.T",
        "mT": "{x}.mT",
        "view_as reshape_as": "{x}.reshape({other}.shape)",
        "expand_as": "jnp.broadcast_to({x}, {other}.shape)",
        "repeat": "jnp.tile({x}, {repeats})",
        "tril": "jnp.tril({x}, {diagonal})",
        "triu": "jnp.triu({x}, {diagonal})",
        "diagonal": "jnp.diagonal({x}, {offset}, {dim1}, {dim2})",
        "unbind": "jnp.unstack({x}, axis={dim})",
    }
)
templates({"stack": "jnp.stack({tensors}, {dim})"}, promotes=True)
helpers({"unfold": arrays.unfold})


def _listed(sizes: tuple[Any, ...]) -> str:
    return ", ".join(map(literal, sizes)) or "()"


@rule("view reshape _unsafe_view")
def _reshape(x: Value, out: Value, size: Sizes | None = None, shape: Sizes = ()) -> str | None:
    if x.dtype != out.dtype:
        return f"{x}.view({dtype_code(out.dtype)})" if "64" not in x.dtype + out.dtype else None
    if x.shape == out.shape:
        return f"{x}"
    sizes = out.shape if 0 in out.shape or not (size or shape) else size or shape
    return f"{x}.reshape({_listed(sizes)})"


@rule("flatten")
def _flatten(x: Value, out: Value, start_dim: int, end_dim: int) -> str:
    start = start_dim % max(x.ndim, 1)
    return _reshape(x, out, (*out.shape[:start], -1, *out.shape[start + 1 :])) or ""


@rule("unflatten")
def _unflatten(x: Value, out: Value, dim: int, sizes: Sizes) -> str:
    return f"{x}.reshape({_listed(out.shape)})"


@rule("squeeze")
def _squeeze(x: Value, out: Value, dim: int | tuple[int, ...] | None = None) -> str:
    if x.ndim == out.ndim:
        return f"{x}"
    asked = range(x.ndim) if dim is None else (dim,) if isinstance(dim, int) else dim
    axes = tuple(axis for axis in asked if x.shape[axis] == 1)
    if len(axes) != x.ndim - out.ndim:  # a free size that the trace has found to be 1
        return f"{x}.reshape({_listed(out.shape)})"
    return f"{x}.squeeze({axes[0] if len(axes) == 1 else axes})"


@rule("transpose swapaxes")
def _transpose(x: Value, dim0: int, dim1: int) -> str:
    return f"{x}.swapaxes({dim0}, {dim1})" if x.ndim > 1 else f"{x}"


@rule("permute")
def _permute(x: Value, dims: tuple[int, ...]) -> str:
    return f"{x}.transpose({_listed(dims)})" if x.ndim > 1 else f"{x}"


@rule("flip")
def _flip(x: Value, dims: tuple[int, ...]) -> str:
    return f"jnp.flip({x}, {dims})" if x.ndim else f"{x}"


@rule("roll")
def _roll(x: Value, shifts: Sizes, dims: tuple[int, ...]) -> str:
    return f"jnp.roll({x}, {shifts}, {dims or None})"


@rule("expand broadcast_to")
def _expand(x: Value, out: Value, size: Sizes) -> str:
    return f"{x}" if x.shape == out.shape else f"jnp.broadcast_to({x}, {out.shape})"


@rule("copy")
def _copy(x: Value, src: Any) -> str:
    if not isinstance(src, Value):
        return f"jnp.full_like({x}, {literal(src)})"
    src = cast(src, x.dtype)
    return f"{src}" if src.shape == x.shape else f"jnp.broadcast_to({src}, {x.shape})"


@rule("cat concat concatenate", promotes=True)
def _cat(tensors: tuple[Value, ...], dim: int) -> str:
    parts = [part for part in tensors if part.shape != (0,)] or [tensors[0]]
    return f"{parts[0]}" if len(parts) == 1 else f"jnp.concatenate({parts}, {dim})"


@rule("split split_with_sizes chunk unsafe_split unsafe_chunk")
def _split(
    x: Value,
    out: tuple[Value, ...],
    dim: int,
    split_size: object = None,
    split_sizes: object = None,
    chunks: object = None,
) -> str:
    sizes = tuple(part.shape[dim] for part in out)
    if len(set(sizes)) == 1:
        return f"jnp.split({x}, {len(sizes)}, {dim})"
    return f"jax.lax.split({x}, {sizes}, {dim % x.ndim})"


@rule("repeat_interleave")
def _repeat_interleave(x: Value, repeats: Any, dim: int | None, output_size: Any) -> str | None:
    if not isinstance(repeats, Value):
        return f"jnp.repeat({x}, {repeats}, {dim})"
    if output_size is None:
        return None
    return f"jnp.repeat({x}, {repeats}, {dim}, total_repeat_length={output_size})"


@rule("pad constant_pad_nd")
def _pad(x: Value, pad: Sizes, mode: str = "constant", value: float | None = None) -> str:
    if value is not None and not x.is_float:
        value = int(value)
    return call(arrays.padded, x, pad, mode=mode, value=value or 0) if any(pad) else f"{x}"


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflection_pad(x: Value, padding: Sizes) -> str:
    return _pad(x, padding, "reflect")


@rule("replication_pad1d replication_pad2d replication_pad3d")
def _replication_pad(x: Value, padding: Sizes) -> str:
    return _pad(x, padding, "replicate")


@rule(
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted"
)
def _zeros(
    out: Value, x: Any = None, size: Any = None, stride: Any = None, physical_layout: Any = None
) -> str:
    return f"jnp.zeros({out.shape}, {dtype_code(out.dtype)})"


@rule("ones ones_like new_ones")
def _ones(out: Value, x: Any = None, size: Any = None) -> str:
    return f"jnp.ones({out.shape}, {dtype_code(out.dtype)})"


@rule("full full_like new_full")
def _full(out: Value, fill_value: Any, x: Any = None, size: Any = None) -> str:
    return f"jnp.full({out.shape}, {literal(fill_value)}, {dtype_code(out.dtype)})"


@rule("fill")
def _fill(x: Value, value: Any) -> str:
    return _full(x, value)


@rule("scalar_tensor")
def _scalar_tensor(s: Any, out: Value) -> str:
    return f"jnp.array({literal(s)}, {dtype_code(out.dtype)})"


@rule("arange")
def _arange(out: Value, end: Any, start: Any = 0, step: Any = 1) -> str:
    dtype = "" if out.dtype == "int64" else f", dtype={dtype_code(out.dtype)}"
    if isinstance(start, float) or isinstance(end, float) or isinstance(step, float):
        steps = f"np.arange({out.shape[0]})"  # in float64, as torch computes it
        return f"jnp.asarray({start} + {step} * {steps}, {dtype_code(out.dtype)})"
    if step != 1:
        return f"jnp.arange({start}, {end}, {step}{dtype})"
    return f"jnp.arange({end}{dtype})" if start == 0 else f"jnp.arange({start}, {end}{dtype})"


@rule("linspace")
def _linspace(out: Value, start: Any, end: Any, steps: Any) -> str | None:
    if isinstance(start, Value) or isinstance(end, Value) or not out.is_float:
        return None
    return f"jnp.asarray(np.linspace({start}, {end}, {steps}), {dtype_code(out.dtype)})"


@rule("eye")
def _eye(out: Value, n: Any, m: Any = None) -> str:
    return f"jnp.eye({_listed(out.shape)}, dtype={dtype_code(out.dtype)})"


@rule("one_hot")
def _one_hot(x: Value, num_classes: int) -> str:
    return f"jax.nn.one_hot({x}, {num_classes}, dtype=int)"
