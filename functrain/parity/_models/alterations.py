"""The usual mistakes of a port, as changes that can be made to one of torch's calls."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from functrain._core.extras import require
from functrain.parity._models.torch_recording import ModuleCall
from functrain.parity._models.torch_runs import Function, Tensor, weights_of

_USUAL_EPS = (1e-6, 1e-5, 1e-3, 1e-4, 1e-2, 1e-1, 1e-7, 1e-8, 1e-12, 0.0)
_ACTIVATION_FUNCTIONS = ("gelu", "relu", "relu_", "relu6", "silu", "leaky_relu", "elu", "tanh")
_NORMS = ("layer_norm", "group_norm", "rms_norm", "normalize")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED_CONVOLUTIONS = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


@dataclass(frozen=True)
class Alteration:
    """One mistake.

    Attributes:
        cause: What to tell the user if the altered call gives JAX's numbers.
        attributes: To set on the module.
        rewrites: By a torch function's name, what to call with it and its arguments.
        replacement: What to compute in place of the whole module.
    """

    cause: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    rewrites: Mapping[str, Function] = field(default_factory=dict)
    replacement: Callable[[Tensor], Tensor] | None = None


UNALTERED = Alteration("")


def alterations(call: ModuleCall) -> list[Alteration]:
    """Those that apply to what `call` computes in its own code."""
    found = subtle_alterations(call) + _activations(call, _other_activations())
    norms = [Alteration(_eps(eps), {}, dict.fromkeys(_NORMS, _with(eps=eps))) for eps in _USUAL_EPS]
    for alteration in (*norms, *_kernels(), *_windows(), *_resizing(), *_attention()):
        if call.functions.intersection(alteration.rewrites):
            found.append(alteration)
    if "batch_norm" in call.functions:
        kinds = ["the running statistics", "the batch's statistics"]
        ours, theirs = kinds if call.module.training else kinds[::-1]
        cause = f"JAX normalizes with {ours}, and torch with {theirs}"
        found.append(Alteration(cause, {"training": not call.module.training}))
    return found


def subtle_alterations(call: ModuleCall) -> list[Alteration]:
    """The mistakes whose effect can be as small as that of rounding."""
    found = []
    for name, theirs in vars(call.module).items():
        if name.rpartition("_")[2] in ("eps", "epsilon") and isinstance(theirs, float | None):
            for eps in _USUAL_EPS:
                if eps != theirs:
                    shown = "its dtype's" if theirs is None else f"{theirs:g}"
                    found.append(Alteration(f"{_eps(eps)}, and {shown} in torch", {name: eps}))
    if "gelu" in call.functions or "gelu" in type(call.module).__name__.lower():
        gelu = _functional().gelu
        tanh = "GELU's tanh approximation: pass approximate=False for the exact one"
        exact = "the exact GELU: pass approximate=True for the tanh approximation"
        found += _activations(call, {tanh: partial(gelu, approximate="tanh"), exact: gelu})
    return found


def _eps(eps: float) -> str:
    return f"eps is {eps:g} in JAX" if eps > 1e-7 else f"eps is about {eps:g} in JAX"


def _functional() -> Any:
    return require("torch.nn.functional", "torch")


def _other_activations() -> dict[str, Function]:
    functional = _functional()
    return {
        "ReLU": functional.relu,
        "ReLU6": functional.relu6,
        "SiLU": functional.silu,
        "ELU": functional.elu,
        "tanh": lambda x: x.tanh(),
        "a leaky ReLU of slope 0.01": functional.leaky_relu,
        "a leaky ReLU of slope 0.2": partial(functional.leaky_relu, negative_slope=0.2),
        "GELU": functional.gelu,
        "GELU in its tanh approximation": partial(functional.gelu, approximate="tanh"),
    }


def _activations(call: ModuleCall, activations: Mapping[str, Function]) -> list[Alteration]:
    is_activation = call.is_leaf and call.takes_one_tensor and not weights_of(call.module)
    found = []
    for name, activation in activations.items():
        cause = f"JAX computes {name}"
        if is_activation:
            found.append(Alteration(cause, replacement=activation))
            continue
        for own in call.functions.intersection(_ACTIVATION_FUNCTIONS):
            found.append(Alteration(cause, rewrites={own: _instead(activation)}))
    return found


def _instead(activation: Function) -> Function:
    return lambda function, x, *args, **kwargs: activation(x)


def _with(**changes: Any) -> Function:
    """A rewrite that changes keyword arguments."""
    return lambda function, *args, **kwargs: function(*args, **(kwargs | changes))


def _with_kernel(change: Function, names: tuple[str, ...]) -> dict[str, Function]:
    def rewrite(function: Function, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(x, change(weight), *args, **kwargs)

    return dict.fromkeys(names, rewrite)


def _kernels() -> Iterator[Alteration]:
    convolutions = _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS
    layers = ("linear", *convolutions)
    transposed = _with_kernel(lambda weight: weight.transpose(0, 1), layers)
    transposed["addmm"] = lambda function, bias, x, weight: function(bias, x, weight.T)
    yield Alteration("the kernel is transposed: its inputs and outputs are swapped", {}, transposed)
    flipped = _with_kernel(lambda weight: weight.flip(list(range(2, weight.dim()))), convolutions)
    yield Alteration("the kernel is flipped along its window", rewrites=flipped)
    swapped = _with_kernel(lambda weight: weight.transpose(2, 3), ("conv2d", "conv_transpose2d"))
    yield Alteration("the kernel is transposed: its height and width are swapped", {}, swapped)
    reshaped = _with_kernel(_reshaped_kernel, layers)
    yield Alteration("the kernel was reshaped where it had to be transposed", rewrites=reshaped)
    unbiased = dict.fromkeys(layers, _without_bias)
    yield Alteration("the product is right, so the bias is missing or differs", rewrites=unbiased)


def _reshaped_kernel(weight: Tensor) -> Tensor:
    outputs, inputs, *window = weight.shape
    return weight.reshape(*window, inputs, outputs).movedim((-1, -2), (0, 1))


def _without_bias(function: Function, *args: Any, bias: Tensor = None, **kwargs: Any) -> Tensor:
    return function(*args[:2], None, *args[3:], **kwargs)


def _windows() -> Iterator[Alteration]:
    same: dict[str, Function] = dict.fromkeys(_CONVOLUTIONS, partial(_repadded, True))
    same |= dict.fromkeys(("max_pool1d", "max_pool2d"), _same_max_pool)
    cause = "JAX pads with 'SAME', which is not torch's padding here: give the numbers themselves"
    yield Alteration(cause, rewrites=same)
    unpadded = dict.fromkeys(_CONVOLUTIONS, partial(_repadded, False))
    yield Alteration("JAX does not pad ('VALID'), and torch does", rewrites=unpadded)
    averaged = {"max_pool2d": _average_for_max}
    yield Alteration("JAX pools the average, and torch the maximum", rewrites=averaged)
    for counts in (True, False):
        cause = f"JAX averages as with count_include_pad={counts}"
        yield Alteration(cause, rewrites={"avg_pool2d": partial(_average, counts)})


def _per_axis(value: Any, axes: int) -> list[int]:
    return [value] * axes if isinstance(value, int) else list(value)


def _padded_same(x: Tensor, window: list[int], stride: Any, fill: float) -> Tensor:
    amounts: list[int] = []
    strides = _per_axis(stride, len(window))
    for length, size, step in zip(x.shape[-len(window) :], window, strides, strict=True):
        total = max((math.ceil(length / step) - 1) * step + size - length, 0)
        amounts = [total // 2, total - total // 2, *amounts]
    return _functional().pad(x, amounts, value=fill)


def _repadded(same: bool, function: Function, *given: Any, **kwargs: Any) -> Tensor:
    x, weight, *args = given
    kwargs |= dict(zip(("bias", "stride", "padding", "dilation", "groups"), args, strict=False))
    gaps = _per_axis(kwargs.get("dilation", 1), weight.dim() - 2)
    window = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], gaps, strict=True)]
    padded = _padded_same(x, window, kwargs.get("stride", 1), 0.0) if same else x
    return function(padded, weight, **(kwargs | {"padding": 0}))


def _same_max_pool(function: Function, x: Tensor, size: Any, **kwargs: Any) -> Tensor:
    stride = kwargs["stride"] or size
    return function(_padded_same(x, _per_axis(size, x.dim() - 2), stride, -math.inf), size, stride)


def _average_for_max(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    return _functional().avg_pool2d(*args[:2], kwargs["stride"] or args[1], kwargs["padding"])


def _average(counts_padding: bool, function: Function, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args[:5], **(kwargs | {"count_include_pad": counts_padding}))


def _resizing() -> Iterator[Alteration]:
    centred = {"align_corners": False}
    for change in ({"mode": "nearest-exact"}, centred, centred | {"antialias": True}):
        words = " and ".join(f"{key}={value!r}" for key, value in change.items())
        cause = f"JAX interpolates as torch would with {words}: that is what jax.image.resize does"
        yield Alteration(cause, rewrites={"interpolate": _with(**change)})


def _attention() -> Iterator[Alteration]:
    for cause, rewrite in (
        ("JAX does not scale the attention scores", _with(scale=1.0)),
        ("JAX scales the scores by the model's width, not a head's", _scaled_by_width),
        ("JAX's attention has no mask, and torch's has one", _unmasked),
    ):
        yield Alteration(cause, rewrites={"scaled_dot_product_attention": rewrite})


def _scaled_by_width(function: Function, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    width = query.shape[-3] * query.shape[-1]
    return function(query, *args, **(kwargs | {"scale": width**-0.5}))


def _unmasked(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args[:3], **(kwargs | {"attn_mask": None, "is_causal": False}))


def _batch_norm_by_hand(function: Function, *args: Tensor, **kwargs: Any) -> Tensor:
    if kwargs["training"]:
        return function(*args, **kwargs)
    x, mean, variance = args
    y = (x.movedim(1, -1) - mean) / (variance + kwargs["eps"]).sqrt()
    y = y if kwargs["weight"] is None else y * kwargs["weight"]
    return (y if kwargs["bias"] is None else y + kwargs["bias"]).movedim(-1, 1).to(x.dtype)


# This one is no mistake: it gives the running statistics the gradient that they have in JAX.
WITH_STATISTICS = Alteration("", rewrites={"batch_norm": _batch_norm_by_hand})
NO_PADDING_ROW = Alteration(
    "torch's padding_idx gives that row no gradient, and JAX gives it one",
    rewrites={"embedding": _with(padding_idx=None)},
)
