"""The common layers, each as one call."""

from typing import Any, TypeAlias

from functrain.models._graph import Code, Value
from functrain.models._ops.table import KEYS, call, helpers, rule
from functrain.models._runtime import attention, convolutions, images, losses, norms, recurrent

Window: TypeAlias = tuple[int, ...]
_REDUCTIONS = ("none", "mean", "sum")

helpers({"linear": attention.linear, "group_norm": norms.group_norm})


def _one(sizes: Any) -> Any:
    """One number, if it is the same for every axis."""
    if isinstance(sizes, tuple) and len(set(sizes)) == 1:
        return sizes[0]
    return sizes


@rule("conv1d conv2d conv3d convolution")
def _conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Window,
    padding: Window | str,
    dilation: Window,
    groups: int,
    transposed: bool = False,
    output_padding: Window = (0,),
) -> str | None:
    if x.ndim != weight.ndim or "complex" in x.dtype:
        return None
    options = {"stride": _one(stride), "padding": _one(padding), "dilation": _one(dilation)}
    if transposed:
        options["output_padding"] = _one(output_padding)
    helper = convolutions.conv_transpose if transposed else convolutions.conv
    return call(helper, x, weight, bias, groups=groups, **options)


def _pools(axes: int) -> None:
    def window(kernel_size: Window, stride: Window, padding: Window) -> dict[str, Any]:
        size = kernel_size * axes if len(kernel_size) == 1 else kernel_size
        return {"size": size, "stride": _one(stride or size), "padding": _one(padding)}

    @rule(f"max_pool{axes}d max_pool{axes}d_with_indices")
    def max_pool(
        x: Value,
        out: Any,
        kernel_size: Window,
        stride: Window,
        padding: Window,
        dilation: Window,
        ceil_mode: bool,
    ) -> str | tuple[str, str]:
        options = window(kernel_size, stride, padding)
        options.update(dilation=_one(dilation), ceil_mode=ceil_mode)
        values = call(images.max_pool, x, **options)
        if isinstance(out, tuple):
            return values, call(images.max_pool_indices, x, **options)
        return values

    @rule(f"avg_pool{axes}d")
    def avg_pool(
        x: Value,
        kernel_size: Window,
        stride: Window,
        padding: Window,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> str:
        options = window(kernel_size, stride, padding)
        options.update(ceil_mode=ceil_mode, count_include_pad=count_include_pad)
        return call(images.avg_pool, x, divisor=divisor_override, **options)

    @rule(f"adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d")
    def adaptive_avg_pool(x: Value, out: Value, output_size: Window) -> str:
        if _one(output_size) == 1:
            return f"{x}.mean({tuple(range(-axes, 0))}, keepdims=True)"
        return call(images.adaptive_avg_pool, x, out.shape[-axes:])

    @rule(f"adaptive_max_pool{axes}d")
    def adaptive_max_pool(x: Value, out: tuple[Value, Value], output_size: Window) -> str:
        return call(images.adaptive_max_pool, x, out[0].shape[-axes:])

    @rule(f"max_unpool{axes}d")
    def max_unpool(
        x: Value, indices: Value, output_size: Window, stride: Any = None, padding: Any = None
    ) -> str:
        return call(images.max_unpool, x, indices, output_size)


for _axes in (1, 2, 3):
    _pools(_axes)


def _resizing(names: str, mode: str) -> None:
    @rule(names)
    def resize(
        x: Value,
        out: Value,
        output_size: Any,
        scale_factors: tuple[float, ...] | None,
        align_corners: bool = False,
    ) -> str:
        options = {"scales": scale_factors, "align_corners": align_corners}
        return call(images.interpolate, x, out.shape[2:], mode, **options)


_resizing("upsample_nearest1d upsample_nearest2d upsample_nearest3d", "nearest")
_resizing(" ".join(f"_upsample_nearest_exact{axes}d" for axes in (1, 2, 3)), "nearest-exact")
_resizing("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear")
_resizing("upsample_bicubic2d", "cubic")
_resizing("_upsample_bilinear2d_aa", "linear-antialias")
_resizing("_upsample_bicubic2d_aa", "cubic-antialias")


@rule("layer_norm")
def _layer_norm(x: Value, normalized_shape: Window, weight: Any, bias: Any, eps: float) -> str:
    return call(norms.layer_norm, x, weight, bias, eps=eps, axes=len(normalized_shape))


@rule("rms_norm")
def _rms_norm(x: Value, normalized_shape: Window, weight: Any, eps: float | None) -> str:
    return call(norms.rms_norm, x, weight, eps=eps, axes=len(normalized_shape))


@rule("batch_norm")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> str | None:
    """The recorder moves the running statistics."""
    if x.ndim < 2:
        return None
    if training:
        return call(norms.batch_norm, x, weight, bias, eps=eps)
    return call(norms.batch_norm, x, weight, bias, running_mean, running_var, eps=eps)


@rule("scaled_dot_product_attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> str:
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale}
    if dropout_p:
        options.update(rate=dropout_p, keys=KEYS)
    return call(attention.attention, query, key, value, attn_mask, **options)


@rule("cross_entropy_loss")
def _cross_entropy(
    x: Value, target: Value, weight: Any, reduction: int, ignore_index: int, label_smoothing: float
) -> str:
    options = {"reduction": _REDUCTIONS[reduction], "label_smoothing": label_smoothing}
    if target.is_float:
        return call(losses.soft_cross_entropy, x, target, weight, **options)
    return call(losses.cross_entropy, x, target, weight, ignore_index=ignore_index, **options)


@rule("nll_loss_nd nll_loss nll_loss2d")
def _nll_loss(x: Value, target: Value, weight: Any, reduction: int, ignore_index: int) -> str:
    options = {"reduction": _REDUCTIONS[reduction], "ignore_index": ignore_index}
    return call(losses.nll_loss, x, target, weight, **options)


@rule("mse_loss", promotes=True)
def _mse_loss(x: Value, target: Value, reduction: int) -> str:
    return f"jnp.square({x} - {target})" + ("", ".mean()", ".sum()")[reduction]


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Value, target: Value, weight: Any, reduction: int) -> str:
    return call(losses.binary_cross_entropy, x, target, weight, reduction=_REDUCTIONS[reduction])


@rule("ctc_loss")
def _ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> str | None:
    if log_probs.ndim != 3:
        return None
    options = {"blank": blank, "reduction": _REDUCTIONS[reduction], "zero_infinity": zero_infinity}
    return call(losses.ctc_loss, log_probs, targets, input_lengths, target_lengths, **options)


def _recurrent(name: str) -> None:
    @rule(name)
    def layers(
        x: Value,
        hx: Any,
        params: tuple[Value, ...],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> str:
        count = len(params) // (num_layers * (1 + bidirectional))
        weights = [params[start : start + count] for start in range(0, len(params), count)]
        options: dict[str, Any] = {"bidirectional": bidirectional, "batch_first": batch_first}
        if dropout and train and num_layers > 1:
            options.update(rate=dropout, keys=KEYS)
        state = hx if isinstance(hx, tuple) else (hx,)
        cell = Code(f"{name}_cell")
        return call(recurrent.recurrent, cell, x, state, weights, biases=has_biases, **options)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _recurrent(_name)
