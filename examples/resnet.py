"""timm's ResNet of basic blocks in nnx, under timm's names, so it needs no mapping."""

from collections.abc import Sequence

import jax
from flax import nnx


class BatchNorm(nnx.Module):
    """torch's, whose running variance is unbiased. That of `nnx.BatchNorm` is not."""

    def __init__(self, channels: int) -> None:
        ones, zeros = jax.numpy.ones(channels), jax.numpy.zeros(channels)
        self.scale, self.bias = nnx.Param(ones), nnx.Param(zeros)
        self.mean, self.var = nnx.BatchStat(zeros), nnx.BatchStat(ones)

    def __call__(self, x: jax.Array) -> jax.Array:
        mean, variance, count = x.mean((0, 1, 2)), x.var((0, 1, 2)), x.size // x.shape[-1]
        self.mean[...] += 0.1 * (mean - self.mean[...])
        self.var[...] += 0.1 * (variance * count / (count - 1) - self.var[...])
        normal: jax.Array = (x - mean) * jax.lax.rsqrt(variance + 1e-5)
        return normal * self.scale[...] + self.bias[...]


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    padding = size // 2
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rngs), BatchNorm(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), BatchNorm(outputs)
        layers = [conv(inputs, outputs, 1, stride, rngs), BatchNorm(outputs)] if stride > 1 else []
        self.downsample = nnx.List(layers)

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.bn2(self.conv2(jax.nn.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        result: jax.Array = jax.nn.relu(x + branch)
        return result


class ResNet(nnx.Module):
    def __init__(self, widths: Sequence[int], depth: int, classes: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), BatchNorm(64)
        inputs = 64
        for number, width in enumerate(widths, 1):
            blocks = [Block(width if index else inputs, width, rngs) for index in range(depth)]
            setattr(self, f"layer{number}", nnx.List(blocks))
            inputs = width
        self.fc = nnx.Linear(inputs, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jax.nn.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for number in range(1, 5):
            for block in getattr(self, f"layer{number}"):
                x = block(x)
        return self.fc(x.mean((1, 2)))
