"""The functions of `torch.nn.init`, as flax initializers: `(key, shape, dtype) -> array`.

Those that depend on a weight's axes take a `layout`, named as in `interop`: `"conv"` is flax's
`(*window, inputs, outputs)`, which covers a Linear's kernel too; `"conv_transpose"` is that of a
transposed convolution, whose fans torch swaps; `"same"` is torch's own, as in equinox or an
embedding table.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain.init._drawing import (
    Initializer,
    Layout,
    Shape,
    drawing_dtype,
    in_torch_layout,
    initializer,
    kept_within,
)
from functrain.init._truncated import truncated_normal

Mode: TypeAlias = Literal["fan_in", "fan_out"]

_GAINS = {
    "linear": 1.0,
    "conv1d": 1.0,
    "conv2d": 1.0,
    "conv3d": 1.0,
    "conv_transpose1d": 1.0,
    "conv_transpose2d": 1.0,
    "conv_transpose3d": 1.0,
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 0.75,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """torch's recommended gain for a nonlinearity.

    Args:
        nonlinearity: `"linear"`, a convolution such as `"conv2d"`, `"sigmoid"`, `"tanh"`, `"relu"`,
            `"leaky_relu"` or `"selu"`.
        param: The negative slope of `"leaky_relu"`, by default 0.01.

    >>> calculate_gain("leaky_relu", 1.0)
    1.0
    """
    checks.one_of("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    slope = 0.01 if param is None else checks.number("param", param)
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + slope**2)))


def constant(val: float) -> Initializer:
    """`constant_`: every element is `val`.

    Args:
        val: The value.

    >>> constant(0.5)(jax.random.key(0), (2,)).tolist()
    [0.5, 0.5]
    """
    return initializer(lambda key, shape, dtype: jnp.full(shape, val, dtype))


def zeros() -> Initializer:
    """`zeros_`.

    >>> bias_init = zeros()
    """
    return constant(0)


def ones() -> Initializer:
    """`ones_`.

    >>> scale_init = ones()
    """
    return constant(1)


def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """`uniform_`: uniform between `a` and `b`.

    Args:
        a: The lower bound.
        b: The upper bound.

    >>> kernel_init = uniform(-0.1, 0.1)
    """
    checks.number("b", b, at_least=checks.number("a", a))
    return _uniform(a, b)


def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """`normal_`: `N(mean, std**2)`. With its defaults, the start of a torch Embedding.

    Args:
        mean: The mean.
        std: The standard deviation.

    >>> embedding_init = normal()
    """
    checks.number("std", std, at_least=0)

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        return mean + std * jax.random.normal(key, shape, drawing_dtype(dtype))

    return initializer(draw)


def trunc_normal(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Initializer:
    """`trunc_normal_`: `N(mean, std**2)` within `[a, b]`. Unlike JAX's, the bounds are absolute.

    Args:
        mean: The mean before truncation.
        std: The standard deviation before truncation.
        a: The lower bound, which may be `-inf`. It is a value, not a number of deviations.
        b: The upper bound, which may be `inf`.

    >>> kernel_init = trunc_normal(std=0.02)
    """
    mean, std = checks.number("mean", mean), checks.number("std", std, above=0)
    a = checks.number("a", a, finite=False)
    b = checks.number("b", b, at_least=a, finite=False)

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        values = truncated_normal(key, shape, drawing_dtype(dtype), mean, std, a, b)
        return kept_within(values, a, b, dtype)

    return initializer(draw)


def xavier_uniform(gain: float = 1.0, *, layout: Layout = "conv") -> Initializer:
    """`xavier_uniform_`: uniform, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    Args:
        gain: What the deviation is multiplied by, as `calculate_gain` gives it.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> kernel_init = xavier_uniform(calculate_gain("tanh"))
    """
    return _by_fan(_uniform_with_std, gain, "fan_avg", layout)


def xavier_normal(gain: float = 1.0, *, layout: Layout = "conv") -> Initializer:
    """`xavier_normal_`: normal, not truncated, with the deviation of `xavier_uniform`.

    Args:
        gain: What the deviation is multiplied by, as `calculate_gain` gives it.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> kernel_init = xavier_normal()
    """
    return _by_fan(_normal_with_std, gain, "fan_avg", layout)


def kaiming_uniform(
    a: float = 0,
    mode: Mode = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    layout: Layout = "conv",
) -> Initializer:
    """`kaiming_uniform_`: uniform, with deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    Args:
        a: The negative slope of the leaky ReLU that follows the layer.
        mode: `"fan_in"` keeps the variance of the forward pass, and `"fan_out"` of the backward.
        nonlinearity: The name of the function that follows the layer, as for `calculate_gain`.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> kernel_init = kaiming_uniform(nonlinearity="relu")
    """
    checks.one_of("mode", mode, ("fan_in", "fan_out"))
    return _by_fan(_uniform_with_std, calculate_gain(nonlinearity, a), mode, layout)


def kaiming_normal(
    a: float = 0,
    mode: Mode = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    layout: Layout = "conv",
) -> Initializer:
    """`kaiming_normal_`: normal, not truncated, with the deviation of `kaiming_uniform`.

    Args:
        a: The negative slope of the leaky ReLU that follows the layer.
        mode: `"fan_in"` keeps the variance of the forward pass, and `"fan_out"` of the backward.
        nonlinearity: The name of the function that follows the layer, as for `calculate_gain`.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> kernel_init = kaiming_normal(mode="fan_out", nonlinearity="relu")
    """
    checks.one_of("mode", mode, ("fan_in", "fan_out"))
    return _by_fan(_normal_with_std, calculate_gain(nonlinearity, a), mode, layout)


def default_kernel(*, layout: Layout = "conv") -> Initializer:
    """The start of a torch Linear's or Conv's weight: uniform within `1 / sqrt(fan_in)`.

    Args:
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> round(float(default_kernel()(jax.random.key(0), (256, 64)).std()), 3)
    0.036
    """
    return kaiming_uniform(math.sqrt(5), layout=layout)


def default_bias(fan_in: int) -> Initializer:
    """The start of a torch Linear's or Conv's bias: uniform within `1 / sqrt(fan_in)`.

    Args:
        fan_in: The layer's inputs times the size of its window. flax shows a bias's initializer
            only the outputs.

    >>> bias_init = default_bias(256)
    """
    bound = 1 / math.sqrt(checks.integer("fan_in", fan_in, at_least=1))
    return uniform(-bound, bound)


def orthogonal(gain: float = 1.0, *, layout: Layout = "conv") -> Initializer:
    """`orthogonal_`: `gain` times a random matrix with orthonormal rows or columns.

    Args:
        gain: The length of each row or column.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> kernel_init = orthogonal(calculate_gain("relu"))
    """
    rows_first = jax.nn.initializers.orthogonal(gain, column_axis=0)

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        return rows_first(key, shape, drawing_dtype(dtype))

    return in_torch_layout(draw, layout)


def eye() -> Initializer:
    """`eye_`: the identity matrix, which need not be square.

    >>> eye()(jax.random.key(0), (1, 2)).tolist()
    [[1.0, 0.0]]
    """

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        return jnp.eye(shape[0], shape[1], dtype=dtype)

    return in_torch_layout(draw, "same", most=2)


def dirac(groups: int = 1, *, layout: Layout = "conv") -> Initializer:
    """`dirac_`: a convolution that passes each group's inputs through.

    Args:
        groups: The number of groups in the convolution. It must divide the outputs.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> dirac()(jax.random.key(0), (3, 1, 1)).ravel().tolist()
    [0.0, 1.0, 0.0]
    """
    groups = checks.integer("groups", groups, at_least=1)

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        outputs, inputs, *window = shape
        if outputs % groups:
            raise ValueError(f"groups={groups} must divide the {outputs} outputs")
        identities = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
        centre = tuple(size // 2 for size in window)
        weight = np.zeros((*window, outputs, inputs), np.float32)
        weight[centre] = identities
        return jnp.asarray(np.moveaxis(weight, (-2, -1), (0, 1)), dtype)

    return in_torch_layout(draw, layout, least=3)


def sparse(sparsity: float, std: float = 0.01, *, layout: Layout = "conv") -> Initializer:
    """`sparse_`: `N(0, std**2)`, with the share `sparsity` of each input's weights set to 0.

    Args:
        sparsity: The share of zeros, from 0 to 1.
        std: The standard deviation of the other weights.
        layout: The order of the axes: flax's `"conv"` or `"conv_transpose"`, or torch's `"same"`.

    >>> int((sparse(0.75)(jax.random.key(0), (1, 8)) == 0).sum())
    6
    """
    checks.number("sparsity", sparsity, at_least=0, at_most=1)
    dense = normal(std=std)

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        order_key, value_key = jax.random.split(key)
        outputs = shape[0]
        column = jnp.arange(outputs) >= math.ceil(sparsity * outputs)
        in_order = jnp.broadcast_to(column[:, None], shape)
        is_kept = jax.random.permutation(order_key, in_order, independent=True)
        return jnp.where(is_kept, dense(value_key, shape, dtype), 0)

    return in_torch_layout(draw, layout, most=2)


def _uniform(low: float, high: float) -> Initializer:
    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        values = jax.random.uniform(key, shape, drawing_dtype(dtype), low, high)
        return kept_within(values, low, high, dtype)

    return initializer(draw)


def _uniform_with_std(std: float) -> Initializer:
    bound = math.sqrt(3) * std
    return _uniform(-bound, bound)


def _normal_with_std(std: float) -> Initializer:
    return normal(std=std)


def _by_fan(
    with_std: Callable[[float], Initializer],
    gain: float,
    mode: Mode | Literal["fan_avg"],
    layout: Layout,
) -> Initializer:
    """The distribution `with_std`, at the deviation `gain / sqrt(fan)`."""
    gain = checks.number("gain", gain)

    def draw(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        outputs, inputs, *window = shape
        channels = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
        fan = channels[mode] * math.prod(window)
        std = abs(gain) / math.sqrt(fan or 1)  # an empty weight may have a fan of 0
        return with_std(std)(key, shape, dtype)

    return in_torch_layout(draw, layout)
