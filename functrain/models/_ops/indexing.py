"""Operations that read or write some elements of an array."""

from typing import Any

from functrain.models._graph import Value, literal
from functrain.models._ops.table import call, cast, helpers, rule, templates
from functrain.models._runtime import arrays

_NO_END = 2**62  # torch writes the largest int64 for an open slice

templates(
    {
        "take": "jnp.take({x}, {index})",
        "isin": "jnp.isin({elements}, {test_elements})",
    }
)
helpers(
    {
        "gather": arrays.gather,
        "masked_scatter": arrays.masked_scatter,
    }
)


def _along(ndim: int, dim: int, index: str) -> str:
    """A subscript with `index` at the axis `dim`."""
    dim %= ndim
    if dim == ndim - 1 and dim > 1:
        return f"[..., {index}]"
    return f"[{':, ' * dim}{index}]"


def _range(start: Any, end: Any, step: Any) -> str:
    is_open = end is None or (isinstance(end, int) and end >= _NO_END)
    bounds = f"{start or ''}:{'' if is_open else end}"
    return bounds if step == 1 else f"{bounds}:{step}"


@rule("slice")
def _slice(x: Value, dim: int, start: Any, end: Any, step: Any) -> str:
    index = _range(start, end, step)
    if index == ":" or (not start and end == x.shape[dim] and step == 1):
        return f"{x}"
    return f"{x}{_along(x.ndim, dim, index)}"


@rule("select")
def _select(x: Value, dim: int, index: Any) -> str:
    return f"{x}{_along(x.ndim, dim, index)}"


@rule("unsqueeze")
def _unsqueeze(x: Value, dim: int) -> str:
    if x.ndim > 1 and 1 not in x.shape:
        return f"{x}{_along(x.ndim + 1, dim, 'None')}"
    return f"{x}[{':, ' * (dim % (x.ndim + 1))}None]"  # which joins with the one before it


@rule("slice_scatter", promotes=True)
def _slice_scatter(x: Value, src: Value, dim: int, start: Any, end: Any, step: Any) -> str:
    return f"{x}.at{_along(x.ndim, dim, _range(start, end, step))}.set({src})"


@rule("select_scatter", promotes=True)
def _select_scatter(x: Value, src: Value, dim: int, index: Any) -> str:
    return f"{x}.at{_along(x.ndim, dim, index)}.set({src})"


def _subscript(indices: tuple[Value | None, ...]) -> str:
    return f"[{', '.join(':' if index is None else f'{index}' for index in indices)}]"


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in ("bool", "uint8")


@rule("index _unsafe_index")
def _index(x: Value, indices: tuple[Value | None, ...]) -> str:
    if x.is_float:  # where torch would raise, this gives NaN and not the nearest element
        return f"{x}.at{_subscript(indices)}.get(mode='fill')"
    return f"{x}{_subscript(indices)}"


@rule("index_select")
def _index_select(x: Value, dim: int, index: Value) -> str:
    if x.ndim == 0:
        return f"{x}"
    return f"jnp.take({x}, {index}{'' if index.ndim else '[None]'}, {dim})"


@rule("index_put _unsafe_index_put", promotes=True)
def _index_put(
    x: Value, indices: tuple[Value | None, ...], values: Value, accumulate: bool
) -> str | None:
    if not any(map(_is_mask, indices)):
        return f"{x}.at{_subscript(indices)}.{'add' if accumulate else 'set'}({values})"
    *skipped, mask = indices
    if any(skipped) or mask is None:
        return None
    after = x.ndim - len(skipped) - mask.ndim
    if any(size != 1 for size in values.shape[: max(values.ndim - after, 0)]):
        return None  # a value for each selected element
    chosen = f"{cast(mask, 'bool')}" + (f"[...{', None' * after}]" if after else "")
    new = f"{values}.reshape({values.shape[values.ndim - after :]})"
    if values.ndim <= after:
        new = f"{values}"
    return f"jnp.where({chosen}, {f'{x} + {new}' if accumulate else new}, {x})"


@rule("index_add", promotes=True)
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: Any) -> str | None:
    if x.ndim == 0 or index.ndim == 0:
        return None
    added = f"{source}" if alpha == 1 else f"{literal(alpha)} * {source}"
    return f"{x}.at{_along(x.ndim, dim, f'{index}')}.add({added})"


@rule("scatter", promotes=True)
def _scatter(
    x: Value, dim: int, index: Value, src: Any = None, value: Any = None, reduce: str = "set"
) -> str | None:
    if reduce == "multiply" and x.differentiable:
        return None  # JAX has no derivative for it
    how = {"set": None, "add": "sum", "multiply": "prod"}[reduce]
    return call(arrays.scatter, x, dim, index, value if src is None else src, reduce=how)


@rule("scatter_add", promotes=True)
def _scatter_add(x: Value, dim: int, index: Value, src: Value) -> str:
    return call(arrays.scatter, x, dim, index, src, reduce="sum")


@rule("scatter_reduce", promotes=True)
def _scatter_reduce(
    x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool
) -> str | None:
    if reduce == "prod" and (x.differentiable or src.differentiable):
        return None  # JAX has no derivative for it
    return call(arrays.scatter_reduce, x, dim, index, src, reduce, include_self)


@rule("embedding")
def _embedding(weight: Value, indices: Value, padding_idx: int, sparse: bool) -> str:
    row = None if padding_idx == -1 else padding_idx
    return call(arrays.embedding, indices, weight, padding_idx=row)


@rule("searchsorted")
def _searchsorted(sorted_sequence: Value, x: Any, right: bool, side: Any, out_int32: bool) -> str:
    return call(arrays.searchsorted, sorted_sequence, x, right=right or side == "right")


@rule("bucketize")
def _bucketize(x: Any, boundaries: Value, right: bool, out_int32: bool) -> str:
    return call(arrays.searchsorted, boundaries, x, right=right)


@rule("embedding_bag")
def _embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> tuple[str, ...] | None:
    if scale_grad_by_freq:
        return None
    options = {"include_last_offset": include_last_offset, "padding_idx": padding_idx}
    how = ("sum", "mean", "max")[mode]
    bags = call(arrays.embedding_bag, weight, indices, offsets, how, per_sample_weights, **options)
    return bags, "None", "None", "None"  # the rest is for torch's backward pass


@rule("as_strided")
def _as_strided(x: Value, size: Any, stride: Any, storage_offset: Any) -> str:
    """The recorder has made sure that `x` is its whole storage, in order."""
    return call(arrays.as_strided, x, size, stride, offset=storage_offset or 0)
