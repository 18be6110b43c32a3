"""The functions of `torch.nn.init`, as flax initializers: `(key, shape, dtype) -> array`.

Those that depend on a weight's axes take a `layout`, named as in `interop`: `"conv"` is flax's
`(*window, inputs, outputs)`, which covers a Linear's kernel too; `"conv_transpose"` is that of a
transposed convolution, whose fans torch swaps; `"same"` is torch's own, as in equinox or an
embedding table.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks

Layout: TypeAlias = Literal["conv", "conv_transpose", "same"]
Mode: TypeAlias = Literal["fan_in", "fan_out"]
_Draw: TypeAlias = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]

_LINEAR = ("linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = {**dict.fromkeys((*_LINEAR, "sigmoid"), 1.0), "tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}
_CHANNELS = {"conv": (-1, -2), "conv_transpose": (-2, -1), "same": (0, 1)}


class Initializer(Protocol):
    def __call__(
        self, key: jax.Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> jax.Array: ...


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """torch's recommended gain for a nonlinearity. `param` is the slope of `"leaky_relu"`.

    >>> calculate_gain("leaky_relu", 1.0)
    1.0
    """
    checks.one_of("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    slope = 0.01 if param is None else checks.number("param", param)
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + slope**2)))


def constant(val: float) -> Initializer:
    """`constant_`: every element is `val`.

    >>> constant(0.5)(jax.random.key(0), (2,)).tolist()
    [0.5, 0.5]
    """
    return _initializer(lambda key, shape, dtype: jnp.full(shape, val, dtype))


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

    >>> kernel_init = uniform(-0.1, 0.1)
    """
    checks.number("b", b, at_least=checks.number("a", a))
    return _initializer(lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, a, b))


def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """`normal_`: `N(mean, std**2)`. With its defaults, the start of a torch Embedding.

    >>> embedding_init = normal()
    """
    checks.number("std", std, at_least=0)
    return _initializer(lambda key, shape, dtype: mean + std * jax.random.normal(key, shape, dtype))


def trunc_normal(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Initializer:
    """`trunc_normal_`: `N(mean, std**2)` within `[a, b]`. Unlike JAX's, the bounds are absolute.

    >>> kernel_init = trunc_normal(std=0.02)
    """
    checks.number("std", std, above=0)
    checks.number("b", b, above=a, finite=False)
    bounds = (a - mean) / std, (b - mean) / std
    return _initializer(
        lambda key, shape, dtype: (
            mean + std * jax.random.truncated_normal(key, *bounds, shape, dtype)
        )
    )


def xavier_uniform(gain: float = 1.0, *, layout: Layout = "conv") -> Initializer:
    """`xavier_uniform_`: uniform, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`.

    >>> kernel_init = xavier_uniform(calculate_gain("tanh"))
    """
    return _by_fan(uniform(-(3**0.5), 3**0.5), gain, None, layout)


def xavier_normal(gain: float = 1.0, *, layout: Layout = "conv") -> Initializer:
    """`xavier_normal_`: normal, not truncated, with the deviation of `xavier_uniform`.

    >>> kernel_init = xavier_normal()
    """
    return _by_fan(normal(), gain, None, layout)


def kaiming_uniform(
    a: float = 0,
    mode: Mode = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    layout: Layout = "conv",
) -> Initializer:
    """`kaiming_uniform_`: uniform, with deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    >>> kernel_init = kaiming_uniform(nonlinearity="relu")
    """
    checks.one_of("mode", mode, ("fan_in", "fan_out"))
    return _by_fan(uniform(-(3**0.5), 3**0.5), calculate_gain(nonlinearity, a), mode, layout)


def kaiming_normal(
    a: float = 0,
    mode: Mode = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    layout: Layout = "conv",
) -> Initializer:
    """`kaiming_normal_`: normal, not truncated, with the deviation of `kaiming_uniform`.

    >>> kernel_init = kaiming_normal(mode="fan_out", nonlinearity="relu")
    """
    checks.one_of("mode", mode, ("fan_in", "fan_out"))
    return _by_fan(normal(), calculate_gain(nonlinearity, a), mode, layout)


def default_kernel(*, layout: Layout = "conv") -> Initializer:
    """The start of a torch Linear's or Conv's weight: uniform within `1 / sqrt(fan_in)`.

    >>> round(float(default_kernel()(jax.random.key(0), (256, 64)).std()), 3)
    0.036
    """
    return kaiming_uniform(math.sqrt(5), layout=layout)


def default_bias(fan_in: int) -> Initializer:
    """The start of a torch Linear's or Conv's bias: uniform within `1 / sqrt(fan_in)`.

    flax shows a bias's initializer no more than the outputs, so give the inputs times the window.

    >>> bias_init = default_bias(256)
    """
    bound = 1 / math.sqrt(checks.integer("fan_in", fan_in, at_least=1))
    return uniform(-bound, bound)


def orthogonal(gain: float = 1.0, *, layout: Layout = "conv") -> Initializer:
    """`orthogonal_`: `gain` times a random matrix with orthonormal rows or columns.

    >>> kernel_init = orthogonal(calculate_gain("relu"))
    """
    rows_first = jax.nn.initializers.orthogonal(gain, column_axis=0)
    return _in_torch_layout(lambda key, shape, dtype: rows_first(key, shape, dtype), layout)


def eye() -> Initializer:
    """`eye_`: the identity matrix, which need not be square.

    >>> eye()(jax.random.key(0), (1, 2)).tolist()
    [[1.0, 0.0]]
    """
    return _in_torch_layout(
        lambda key, shape, dtype: jnp.eye(shape[0], shape[1], 0, dtype), "same", most=2
    )


def dirac(groups: int = 1, *, layout: Layout = "conv") -> Initializer:
    """`dirac_`: a convolution that passes each group's inputs through.

    >>> dirac()(jax.random.key(0), (3, 1, 1)).ravel().tolist()
    [0.0, 1.0, 0.0]
    """
    groups = checks.integer("groups", groups, at_least=1)

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        if shape[0] % groups:
            raise ValueError(f"groups={groups} must divide the {shape[0]} outputs")
        weight, centre = np.zeros(shape), tuple(size // 2 for size in shape[2:])
        weight.transpose(*range(2, len(shape)), 0, 1)[centre] = np.tile(
            np.eye(shape[0] // groups, shape[1]), (groups, 1)
        )
        return jnp.asarray(weight, dtype)

    return _in_torch_layout(draw, layout, least=3)


def sparse(sparsity: float, std: float = 0.01, *, layout: Layout = "conv") -> Initializer:
    """`sparse_`: `N(0, std**2)`, with the share `sparsity` of each input's weights set to 0.

    >>> int((sparse(0.75)(jax.random.key(0), (1, 8)) == 0).sum())
    6
    """
    checks.number("sparsity", sparsity, at_least=0, at_most=1)
    dense = normal(std=std)

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        order_key, value_key = jax.random.split(key)
        kept = jnp.broadcast_to(
            jnp.arange(shape[0])[:, None] >= math.ceil(sparsity * shape[0]), shape
        )
        kept = jax.random.permutation(order_key, kept, independent=True)
        return jnp.where(kept, dense(value_key, shape, dtype), 0)

    return _in_torch_layout(draw, layout, most=2)


def _initializer(draw: _Draw) -> Initializer:
    def initialize(
        key: jax.Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> jax.Array:
        dtype = jnp.dtype(jnp.float32 if dtype is None else dtype)
        # Half precision has too few values to draw from.
        drawn = draw(key, tuple(shape), dtype if dtype == np.float64 else jnp.float32).astype(dtype)
        return drawn if out_sharding is None else jax.sharding.reshard(drawn, out_sharding)

    return initialize


def _in_torch_layout(draw: _Draw, layout: Layout, least: int = 2, most: int = 5) -> Initializer:
    checks.one_of("layout", layout, _CHANNELS)

    def moved(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        if not least <= len(shape) <= most:
            raise ValueError(f"this initializer needs {least} to {most} axes, got shape {shape}")
        theirs = np.moveaxis(np.broadcast_to(0, shape), _CHANNELS[layout], (0, 1)).shape
        weight = draw(key, theirs, dtype)
        if layout == "conv_transpose":
            weight = jnp.flip(weight, tuple(range(2, weight.ndim)))
        return jnp.moveaxis(weight, (0, 1), _CHANNELS[layout])

    return _initializer(moved)


def _by_fan(unit: Initializer, gain: float, mode: Mode | None, layout: Layout) -> Initializer:
    def draw(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        channels = {"fan_in": shape[1], "fan_out": shape[0], None: (shape[0] + shape[1]) / 2}
        return unit(key, shape, dtype) * (
            gain / math.sqrt(channels[mode] * math.prod(shape[2:]) or 1)
        )

    return _in_torch_layout(draw, layout)
