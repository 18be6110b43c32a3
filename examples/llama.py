"""A Llama as people write it in JAX: layers stacked for `scan`, with packed projections."""

from typing import Any

import jax
import jax.numpy as jnp

# torch's layers 0, 1, ... are the first axis of our leaves, and `+` packs their outputs.
MAPPING = {
    "model": "",
    "model.layers.#": "layers",
    "model.layers.#.self_attn.q_proj + model.layers.#.self_attn.k_proj"
    " + model.layers.#.self_attn.v_proj": "layers.self_attn.qkv",
    "model.layers.#.mlp.gate_proj + model.layers.#.mlp.up_proj": "layers.mlp.gate_up",
}


def template(config: Any) -> dict[str, Any]:
    """The shapes of the parameters, for a transformers `LlamaConfig` with a tied head."""
    width, inner = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads + 2 * config.num_key_value_heads

    def shaped(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def stacked(field: str, *shape: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {field: shaped(config.num_hidden_layers, *shape)}

    layers = {
        "input_layernorm": stacked("scale", width),
        "self_attn": {
            "qkv": stacked("kernel", width, heads * config.head_dim),
            "o_proj": stacked("kernel", config.num_attention_heads * config.head_dim, width),
        },
        "post_attention_layernorm": stacked("scale", width),
        "mlp": {
            "gate_up": stacked("kernel", width, 2 * inner),
            "down_proj": stacked("kernel", inner, width),
        },
    }
    embedding = {"embedding": shaped(config.vocab_size, width)}
    return {"embed_tokens": embedding, "layers": layers, "norm": {"scale": shaped(width)}}


def loss(config: Any, params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy of each next token, for `tokens` of shape (batch, length)."""
    heads, shared, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    frequencies = config.rope_parameters["rope_theta"] ** -(jnp.arange(0, size, 2) / size)
    angles = jnp.tile(jnp.outer(jnp.arange(tokens.shape[1]), frequencies), 2)[:, None]

    def norm(x: jax.Array, layer: dict[str, jax.Array]) -> jax.Array:
        mean_square = jnp.mean(x * x, -1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * layer["scale"]

    def rotated(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return x * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)

    def block(x: jax.Array, layer: dict[str, Any]) -> tuple[jax.Array, None]:
        attention, mlp = layer["self_attn"], layer["mlp"]
        packed = norm(x, layer["input_layernorm"]) @ attention["qkv"]["kernel"]
        q, k, v = jnp.split(packed.reshape(*tokens.shape, -1, size), [heads, heads + shared], 2)
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += mixed.reshape(*tokens.shape, -1) @ attention["o_proj"]["kernel"]
        packed = norm(x, layer["post_attention_layernorm"]) @ mlp["gate_up"]["kernel"]
        gate, up = jnp.split(packed, 2, -1)
        return x + (jax.nn.silu(gate) * up) @ mlp["down_proj"]["kernel"], None

    embedding = params["embed_tokens"]["embedding"]
    x, _ = jax.lax.scan(block, embedding[tokens], params["layers"])
    log_odds = jax.nn.log_softmax(norm(x[:, :-1], params["norm"]) @ embedding.T)
    return -jnp.take_along_axis(log_odds, tokens[:, 1:, None], -1).mean()
