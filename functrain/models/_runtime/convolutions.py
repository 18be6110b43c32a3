"""Convolutions. Arrays are (batch, channels, *space), as in torch.

On a CPU they are written as products. XLA's own gradient of a convolution takes up to 400 times as
long as torch's there: with groups, when it is transposed, and inside any `scan`.
"""

# mypy: disable-error-code="no-any-return"
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functrain.models._runtime.attention import linear
from functrain.models._runtime.images import PerAxis, per_axis, windows
from functrain.models._runtime.norms import affine

Sizes: TypeAlias = tuple[int, ...]


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """With the channels last inside, XLA needs no copies between one layer and the next."""
    axes, x = x.ndim - 2, jnp.moveaxis(x, 1, -1).astype(weight.dtype)
    steps, gaps = per_axis(stride, axes), per_axis(dilation, axes)
    if isinstance(padding, str):
        span = np.multiply(gaps, np.subtract(weight.shape[2:], 1)) + 1
        widths = jax.lax.padtype_to_pads(x.shape[1:-1], span, steps, padding)
    else:
        widths = [(width, width) for width in per_axis(padding, axes)]
    if jax.default_backend() == "cpu" and x.size:  # there, XLA's products are far faster
        products = dense_products if groups == 1 else grouped_products
        y = products(jnp.pad(x, [(0, 0), *widths, (0, 0)]), weight, steps, gaps)
    else:
        space = "DHW"[-axes:]
        layouts = (f"N{space}C", f"OI{space}", f"N{space}C")
        y = jax.lax.conv_general_dilated(x, weight, steps, widths, None, gaps, layouts, groups)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def dense_products(x: Array, weight: Array, steps: Sizes, gaps: Sizes) -> Array:
    outputs, _, *window = weight.shape
    if np.prod(x.shape[:-1]) <= 4 * outputs * np.prod(steps) and np.prod(window) <= 9:
        # The images are so small that their patches cost less than transposing the weight.
        patches = jnp.stack(windows(x, 1, window, steps, gaps), -1)
        return linear(patches.reshape(*patches.shape[:-2], -1), weight.reshape(outputs, -1))
    # The rows under the window become more channels, which leaves one axis to slide along.
    rows = jnp.concatenate(windows(x, 1, window[:-1], steps[:-1], gaps[:-1]), -1)
    if steps[-1] > 1 or rows.shape[-1] < outputs:
        kernel = jnp.moveaxis(weight, (1, -1), (-1, 1)).reshape(outputs, -1)
        patches = jnp.concatenate(windows(rows, x.ndim - 2, window[-1:], steps[-1:], gaps[-1:]), -1)
        return linear(patches, kernel)
    # Each column of the window has its own outputs, and those are added with a shift.
    kernel = jnp.moveaxis(weight, (1, -1), (-1, 0)).reshape(-1, rows.shape[-1])
    columns = jnp.split(linear(rows, kernel), window[-1], -1)
    gap, width = gaps[-1], x.shape[-2] - gaps[-1] * (window[-1] - 1)
    shifted = [column[..., n * gap : n * gap + width, :] for n, column in enumerate(columns)]
    return sum(shifted[1:], shifted[0])


def grouped_products(x: Array, weight: Array, steps: Sizes, gaps: Sizes) -> Array:
    """One group at a time, so that few patches are in memory."""

    @jax.checkpoint
    def one_group(pair: tuple[Array, Array]) -> Array:
        patches, kernel = pair
        for n, (size, step, gap) in enumerate(zip(kernel.shape[2:], steps, gaps, strict=True)):
            patches = jnp.stack(windows(patches, 2 + 2 * n, [size], [step], [gap]), 1 + n)
        return jnp.tensordot(kernel, patches, kernel.ndim - 1)

    xs = jnp.moveaxis(x, -1, 0).reshape(-1, weight.shape[1], *x.shape[:-1])
    y = jax.lax.map(one_group, (xs, weight.reshape(len(xs), -1, *weight.shape[1:])))
    return jnp.moveaxis(y.reshape(-1, *y.shape[2:]), 0, -1)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv`, for an image of the result's size."""
    space, span = np.array(x.shape[2:]), np.multiply(dilation, np.subtract(weight.shape[2:], 1)) + 1
    sizes = (space - 1) * stride + span + output_padding - np.multiply(2, padding)
    rows = jnp.zeros_like(x, weight.dtype).sum(range(1, x.ndim), keepdims=True)  # sharded as x is
    image = jnp.broadcast_to(rows, (len(x), weight.shape[1] * groups, *sizes))
    like, back = jax.vjp(lambda y: conv(y, weight, None, stride, padding, dilation, groups), image)
    x = jnp.pad(x, [(0, new - old) for new, old in zip(like.shape, x.shape, strict=True)])
    return affine(back(x.astype(like.dtype))[0], None, bias, x.ndim - 2)
