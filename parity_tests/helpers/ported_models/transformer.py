"""A Llama-like decoder, and its port as plain functions."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from parity_tests.helpers.ported_models.weights import arrays, randomized

WORDS, WIDTH, HEADS, DEPTH, BATCH, LENGTH = 20, 16, 2, 3, 3, 6
HEAD = WIDTH // HEADS

# Those of a layer are planted in layer 1 of 3.
MISTAKES = {
    "interleaved rotary": ("layers.1.attn", None),
    "rotary base": ("layers.1.attn", None),
    "no rotary on k": ("layers.1.attn", None),
    "no scale": ("layers.1.attn", "does not scale"),
    "scale by width": ("layers.1.attn", "model's width"),
    "no causal mask": ("layers.1.attn", "no mask"),
    "heads split by reshape": ("layers.1.attn", None),
    "heads merged by reshape": ("layers.1.attn", "another order"),
    "transposed v": ("layers.1.attn.v", "transposed"),
    "norm eps": ("layers.1.norm1", "eps is 0.001"),
    "gelu for silu": ("layers.1.mlp", "GELU"),
    "gate and up swapped": ("layers.1.mlp", None),
    "no residual": ("layers.1", None),
    "norm skipped": ("layers.1", "another input"),
    "scaled embedding": ("embed", None),
    "softmax at the end": ("", "returns something else"),
    "stopped mlp": ("layers.1", "JAX has a stop_gradient"),
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, cos, sin):
        def heads(y):
            return y.view(*x.shape[:2], HEADS, HEAD).transpose(1, 2)

        def rotated(y):
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        q, k, v = rotated(heads(self.q(x))), rotated(heads(self.k(x))), heads(self.v(x))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.RMSNorm(WIDTH, 1e-5), Attention()
        self.norm2, self.mlp = nn.RMSNorm(WIDTH, 1e-5), MLP()

    def forward(self, x, cos, sin):
        x = x + self.attn(self.norm1(x), cos, sin)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        angles = torch.arange(LENGTH)[:, None] * 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.cat([angles, angles], -1)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, angles.cos(), angles.sin())
        return self.head(self.norm(x))


def rms_norm(x, scale, eps=1e-5):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale


def rotated(x, mistake):
    base = 1e2 if mistake == "rotary base" else 1e4
    angles = np.arange(LENGTH)[:, None] * base ** (-np.arange(0, HEAD, 2) / HEAD)
    cos, sin = (f(angles).astype("float32")[:, None] for f in (np.cos, np.sin))
    if mistake == "interleaved rotary":
        a, b = x[..., ::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attention(w, x, mistake):
    def project(name):
        kernel = w[f"attn.{name}.weight"]
        y = x @ (kernel if mistake == f"transposed {name}" else kernel.T) + w[f"attn.{name}.bias"]
        if mistake == "heads split by reshape":
            return y.reshape(BATCH, HEADS, LENGTH, HEAD).swapaxes(1, 2)
        return y.reshape(BATCH, LENGTH, HEADS, HEAD)

    q, k, v = rotated(project("q"), mistake), project("k"), project("v")
    if mistake != "no rotary on k":
        k = rotated(k, mistake)
    scale = {"no scale": 1.0, "scale by width": WIDTH**-0.5}.get(mistake, HEAD**-0.5)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * scale, k)
    if mistake != "no causal mask":
        scores = jnp.where(np.tri(LENGTH, dtype=bool), scores, -1e9)
    mixed = jnp.einsum("bhqk,bkhd->bhqd", jax.nn.softmax(scores), v)
    if mistake != "heads merged by reshape":
        mixed = mixed.swapaxes(1, 2)
    return mixed.reshape(x.shape) @ w["attn.o.weight"].T + w["attn.o.bias"]


def mlp(w, x, mistake):
    gate, up = x @ w["mlp.gate.weight"].T, x @ w["mlp.up.weight"].T
    if mistake == "gate and up swapped":
        gate, up = up, gate
    activation = jax.nn.gelu if mistake == "gelu for silu" else jax.nn.silu
    return (activation(gate) * up) @ w["mlp.down.weight"].T


def layer(w, x, mistake):
    eps = {"norm eps": 1e-3, "small norm eps": 1e-6}.get(mistake, 1e-5)
    x = x + attention(w, rms_norm(x, w["norm1.weight"], eps), mistake)
    normed = rms_norm(x, w["norm2.weight"])
    branch = mlp(w, x if mistake == "norm skipped" else normed, mistake)
    if mistake == "stopped mlp":
        branch = jax.lax.stop_gradient(branch)
    return branch if mistake == "no residual" else x + branch


def build(seed, mistake=None, scanned=False, embedding_scale=1.0):
    torch.manual_seed(seed)
    model, tokens = randomized(Decoder()), torch.randint(WORDS, (BATCH, LENGTH))
    model.embed.weight.data *= embedding_scale
    params = arrays(model)
    layers = [arrays(own) for own in model.layers]
    if scanned:
        layers = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    params = {"embed": params["embed.weight"], "layers": layers, "norm": params["norm.weight"]}

    def scanned_layer(x, row):
        index, w = row
        x = jax.lax.cond(index == 1, lambda: layer(w, x, mistake), lambda: layer(w, x, None))
        return x, None

    def decoder(params, tokens):
        table = params["embed"]
        x = (table * 4 if mistake == "scaled embedding" else table)[tokens]
        if scanned:
            rows = np.arange(DEPTH), params["layers"]
            x, _ = jax.lax.scan(jax.checkpoint(scanned_layer), x, rows)
        else:
            for index, w in enumerate(params["layers"]):
                x = layer(w, x, mistake if index == 1 else None)
        logits = rms_norm(x, params["norm"]) @ table.T
        return jax.nn.softmax(logits) if mistake == "softmax at the end" else logits

    return model, (tokens,), jax.jit(decoder), (params, tokens.numpy())
