"""A GPT in plain JAX, for comparing autocast with casts that are placed by hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from functrain import make_trainer, optim

VOCABULARY, POSITIONS, WIDTH, HEADS, DEPTH, BATCH = 8192, 512, 512, 8, 6, 16

Weights = dict[str, Any]


def gpt_loss(params: Weights, tokens: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """In float32, every cast here vanishes, and what is left is the model that autocast gets.

    In half precision they are the casts that one would place by hand: products, biases and GELU
    are half, and the residual stream, norms, softmax and loss are float32.
    """

    def linear(layer: Weights, x: jax.Array) -> jax.Array:
        y: jax.Array = x.astype(dtype) @ layer["kernel"].astype(dtype) + layer["bias"].astype(dtype)
        return y

    def norm(layer: Weights, x: jax.Array) -> jax.Array:
        y: jax.Array = jax.nn.standardize(x) * layer["scale"] + layer["bias"]
        return y

    def attention(block: Weights, x: jax.Array) -> jax.Array:
        qkv = linear(block["qkv"], x).reshape(*x.shape[:2], 3, HEADS, -1)
        query, key, value = (qkv[:, :, i] for i in range(3))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores.astype(jnp.float32), -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(dtype), value)
        return linear(block["out"], mixed.reshape(x.shape))

    def layer(x: jax.Array, block: Weights) -> tuple[jax.Array, None]:
        x = x + attention(block, norm(block["norm1"], x))
        hidden = jax.nn.gelu(linear(block["up"], norm(block["norm2"], x)))
        return x + linear(block["down"], hidden), None

    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    if isinstance(params["blocks"], list):
        for block in params["blocks"]:
            x, _ = layer(x, block)
    else:
        x, _ = jax.lax.scan(layer, x, params["blocks"])
    logits = norm(params["norm"], x).astype(dtype) @ params["tokens"].astype(dtype).T
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), tokens[:, 1:]
    )
    return jnp.mean(losses)


def gpt_shapes(scanned: bool) -> Weights:
    def shape(*sizes: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    def linear(inputs: int, outputs: int) -> Weights:
        return {"kernel": shape(inputs, outputs), "bias": shape(outputs)}

    norm = {"scale": shape(WIDTH), "bias": shape(WIDTH)}
    block = {
        "norm1": norm,
        "qkv": linear(WIDTH, 3 * WIDTH),
        "out": linear(WIDTH, WIDTH),
        "norm2": norm,
        "up": linear(WIDTH, 4 * WIDTH),
        "down": linear(4 * WIDTH, WIDTH),
    }
    stacked = jax.tree.map(lambda leaf: shape(DEPTH, *leaf.shape), block)
    return {
        "tokens": shape(VOCABULARY, WIDTH),
        "positions": shape(POSITIONS, WIDTH),
        "blocks": stacked if scanned else [block] * DEPTH,
        "norm": norm,
    }


def gpt_step(dtype: DTypeLike, *, autocast: bool, scanned: bool) -> tuple[Any, ...]:
    """A trainer's step with AdamW, and the shapes of its arguments."""
    if autocast:
        trainer = make_trainer(gpt_loss, optim.adamw(1e-3), dtype, autocast=True)
    else:
        trainer = make_trainer(functools.partial(gpt_loss, dtype=dtype), optim.adamw(1e-3))
    tokens = jax.ShapeDtypeStruct((BATCH, POSITIONS + 1), jnp.int32)
    return trainer.step, jax.eval_shape(trainer.init, gpt_shapes(scanned)), tokens
