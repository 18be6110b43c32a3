"""A ResNet with in-place operations and a ReLU called twice, and its NHWC port in flax linen."""

import flax.linen as linen
import torch
from torch import nn

from parity_tests.helpers.ported_models.weights import arrays, randomized

CHANNELS = 4

MISTAKES = {
    "same padding": ("stem", "SAME"),
    "same pooling": ("pool", "SAME"),
    "average pooling": ("pool", "average"),
    "flipped kernel": ("block.conv1", "flipped"),
    "height and width swapped": ("block.conv2", "height and width"),
    "reshaped kernel": ("block.conv1", "reshaped"),
    "batch norm eps": ("block.bn1", "eps is 0.001"),
    "batch statistics": ("block.bn2", "batch's statistics"),
    "leaky relu": ("block.relu", "leaky"),
    "relu before the sum": ("block", None),
    "flatten order": ("flatten", "another order"),
    "no bias": ("fc", "bias"),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1, bias=False) for _ in "12")
        self.bn1, self.bn2 = nn.BatchNorm2d(CHANNELS), nn.BatchNorm2d(CHANNELS)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = nn.Conv2d(3, CHANNELS, 3, 2, 1), nn.MaxPool2d(3, 2, 1)
        self.block, self.flatten, self.fc = Block(), nn.Flatten(), nn.Linear(CHANNELS * 16, 5)

    def forward(self, x):
        return self.fc(self.flatten(self.block(self.pool(self.stem(x)))))


class Port(linen.Module):
    mistake: str | None

    @linen.compact
    def __call__(self, x):
        mistake, one = self.mistake, ((1, 1), (1, 1))
        x = linen.Conv(
            CHANNELS, (3, 3), 2, "SAME" if mistake == "same padding" else one, name="stem"
        )(x)
        pool = linen.avg_pool if mistake == "average pooling" else linen.max_pool
        x = pool(x, (3, 3), (2, 2), "SAME" if mistake == "same pooling" else one)
        y = linen.Conv(CHANNELS, (3, 3), use_bias=False, name="conv1")(x)
        eps = 1e-3 if mistake == "batch norm eps" else 1e-5
        y = linen.BatchNorm(True, epsilon=eps, name="bn1")(y)
        y = linen.leaky_relu(y) if mistake == "leaky relu" else linen.relu(y)
        y = linen.Conv(CHANNELS, (3, 3), use_bias=False, name="conv2")(y)
        y = linen.BatchNorm(mistake != "batch statistics", name="bn2")(y)
        x = x + linen.relu(y) if mistake == "relu before the sum" else linen.relu(x + y)
        return linen.Dense(5, use_bias=mistake != "no bias", name="fc")(x.reshape(len(x), -1))


def build(seed, mistake=None, zero_init=False):
    torch.manual_seed(seed)
    model, x = randomized(ResNet()), torch.randn(2, 3, 16, 16)
    if zero_init:
        nn.init.zeros_(model.block.bn2.weight)
    w = {name.removeprefix("block."): array for name, array in arrays(model).items()}
    params, stats = {}, {}
    for name in ("stem", "conv1", "conv2"):
        params[name] = {"kernel": w[f"{name}.weight"].transpose(2, 3, 1, 0)}
    params["stem"]["bias"] = w["stem.bias"]
    for name in ("bn1", "bn2"):
        params[name] = {"scale": w[f"{name}.weight"], "bias": w[f"{name}.bias"]}
        stats[name] = {"mean": w[f"{name}.running_mean"], "var": w[f"{name}.running_var"]}
    # The port flattens in NHWC order, so the rows of its kernel are in another order than torch's.
    kernel = w["fc.weight"].reshape(5, CHANNELS, 16).transpose(2, 1, 0).reshape(-1, 5)
    params["fc"] = {"kernel": kernel, "bias": w["fc.bias"]}

    if mistake == "flatten order":
        params["fc"]["kernel"] = w["fc.weight"].T
    if mistake == "flipped kernel":
        params["conv1"]["kernel"] = params["conv1"]["kernel"][::-1, ::-1]
    if mistake == "reshaped kernel":
        params["conv1"]["kernel"] = w["conv1.weight"].reshape(3, 3, CHANNELS, CHANNELS)
    if mistake == "height and width swapped":
        params["conv2"]["kernel"] = w["conv2.weight"].T

    def port(variables, x):
        return Port(mistake).apply(variables, x, mutable="batch_stats")

    inputs = {"params": params, "batch_stats": stats}, x.permute(0, 2, 3, 1).numpy()
    return model, (x,), port if mistake == "batch statistics" else Port(mistake), inputs
