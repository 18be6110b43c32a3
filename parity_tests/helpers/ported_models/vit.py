"""A ViT with packed q, k and v and layer scales, and its port in flax nnx, which splits them."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

from parity_tests.helpers.ported_models.weights import arrays, randomized

WIDTH, HEADS, BATCH, PATCHES = 16, 2, 3, 6

# Those of a block are planted in the second of two.
MISTAKES = {
    "tanh gelu": ("blocks.1.mlp.1", "tanh"),
    "layer norm eps": ("blocks.1.norm2", "eps is 1e-06"),
    "patches by column": ("patches", "another order"),
    "no positions": ("", None),
    "no attention scale": ("blocks.1.attn", None),
    "k and v swapped": ("blocks.1.attn", None),
    "other weights": ("blocks.1.mlp.2", "no JAX array holds"),
    "dropout": ("blocks.1.drop", "dropout"),
    "first token for mean": ("", None),
}


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Conv2d(3, WIDTH, 2, 2)

    def forward(self, x):
        return self.proj(x).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
        weights = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, layer_scale):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.drop = nn.Dropout(0.2)
        self.gamma = nn.Parameter(layer_scale * (1 + torch.rand(WIDTH)))

    def forward(self, x):
        x = x + self.gamma * self.attn(self.norm1(x))
        return x + self.gamma * self.drop(self.mlp(self.norm2(x)))


class ViT(nn.Module):
    def __init__(self, layer_scale):
        super().__init__()
        self.patches, self.positions = Patches(), nn.Parameter(0.1 * torch.randn(PATCHES, WIDTH))
        self.blocks = nn.Sequential(Block(layer_scale), Block(layer_scale))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        pooled = self.blocks(self.patches(x) + self.positions).mean(1)
        return {"logits": self.head(pooled), "pooled": pooled}


def loaded(layer, **values):
    for name, value in values.items():
        setattr(layer, name, nnx.Param(jnp.asarray(value)))
    return layer


def unset(key, shape, dtype):
    return np.zeros(shape, dtype)


UNSET = {"kernel_init": unset, "bias_init": unset}


def linear(weight, bias, rngs):
    return loaded(nnx.Linear(*weight.T.shape, **UNSET, rngs=rngs), kernel=weight.T, bias=bias)


class BlockPort(nnx.Module):
    def __init__(self, w, mistake, rngs):
        def norm(name, eps):
            layer = nnx.LayerNorm(WIDTH, epsilon=eps, rngs=rngs)
            return loaded(layer, scale=w[f"{name}.weight"], bias=w[f"{name}.bias"])

        self.mistake = mistake
        self.norm1 = norm("norm1", 1e-5)
        self.norm2 = norm("norm2", 1e-6 if mistake == "layer norm eps" else 1e-5)
        packed = zip(
            np.split(w["attn.qkv.weight"], 3), np.split(w["attn.qkv.bias"], 3), strict=True
        )
        self.q, self.k, self.v = (linear(weight, bias, rngs) for weight, bias in packed)
        self.proj = linear(w["attn.proj.weight"], w["attn.proj.bias"], rngs)
        self.fc1 = linear(w["mlp.0.weight"], w["mlp.0.bias"], rngs)
        source = "mlp.0" if mistake == "other weights" else "mlp.2"
        self.fc2 = linear(w[f"{source}.weight"], w["mlp.2.bias"], rngs)
        self.drop = nnx.Dropout(0.2, deterministic=mistake != "dropout", rngs=rngs)
        self.gamma = nnx.Param(jnp.asarray(w["gamma"]))

    def __call__(self, x):
        y = self.norm1(x)
        q, k, v = (own(y).reshape(*x.shape[:2], HEADS, -1) for own in (self.q, self.k, self.v))
        if self.mistake == "k and v swapped":
            k, v = v, k
        scale = 1.0 if self.mistake == "no attention scale" else None
        mixed = jax.nn.dot_product_attention(q, k, v, scale=scale)
        x = x + self.gamma * self.proj(mixed.reshape(x.shape))
        hidden = nnx.gelu(self.fc1(self.norm2(x)), approximate=self.mistake == "tanh gelu")
        return x + self.gamma * self.drop(self.fc2(hidden))


class Port(nnx.Module):
    def __init__(self, model, mistake):
        w, rngs = arrays(model), nnx.Rngs(0)
        self.mistake = mistake
        kernel = w["patches.proj.weight"].transpose(2, 3, 1, 0)
        conv = nnx.Conv(3, WIDTH, (2, 2), 2, **UNSET, rngs=rngs)
        self.proj = loaded(conv, kernel=kernel, bias=w["patches.proj.bias"])
        self.positions = nnx.Param(jnp.asarray(w["positions"]))
        self.first = BlockPort(arrays(model.blocks[0]), None, rngs)
        self.second = BlockPort(arrays(model.blocks[1]), mistake, rngs)
        self.head = linear(w["head.weight"], w["head.bias"], rngs)

    def __call__(self, x):
        x = self.proj(x)
        if self.mistake == "patches by column":
            x = x.swapaxes(1, 2)
        x = x.reshape(len(x), -1, WIDTH)
        if self.mistake != "no positions":
            x = x + self.positions
        x = self.second(self.first(x))
        pooled = x[:, 0] if self.mistake == "first token for mean" else x.mean(1)
        return {"logits": self.head(pooled), "pooled": pooled}


def build(seed, mistake=None, layer_scale=0.5):
    torch.manual_seed(seed)
    model, x = randomized(ViT(layer_scale)), torch.randn(BATCH, 3, 4, 6)
    return model, (x,), Port(model, mistake), (x.permute(0, 2, 3, 1).numpy(),)
