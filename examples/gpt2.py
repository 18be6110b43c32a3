"""GPT-2 in flax nnx, with the layer names of transformers' `GPT2LMHeadModel`."""

import jax
import optax
from flax import nnx

MAPPING = {
    "transformer": "",
    # c_attn, c_fc and c_proj are Conv1D layers, which torch stores untransposed.
    "transformer.*.c_*": ("*.c_*", "conv1d"),
    "transformer.wte": "wte",
    "lm_head": "wte",
}


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.c_attn(x).reshape(*x.shape[:2], 3, self.heads, -1)
        mixed = jax.nn.dot_product_attention(*(qkv[:, :, i] for i in range(3)), is_causal=True)
        return self.c_proj(mixed.reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=True))


def layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = layer_norm(width, rngs), Attention(width, heads, rngs)
        self.ln_2, self.mlp = layer_norm(width, rngs), MLP(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    """Without dropout. The output layer is the token embedding, so the tie is stored once."""

    def __init__(
        self, vocabulary: int, positions: int, width: int, heads: int, depth: int, rngs: nnx.Rngs
    ) -> None:
        self.wte = nnx.Embed(vocabulary, width, rngs=rngs)
        self.wpe = nnx.Embed(positions, width, rngs=rngs)
        self.h = nnx.List([Block(width, heads, rngs) for _ in range(depth)])
        self.ln_f = layer_norm(width, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe.embedding[: tokens.shape[1]]
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))

    def loss(self, tokens: jax.Array) -> jax.Array:
        logits = self(tokens[:, :-1]).astype("float32")
        loss: jax.Array = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return loss.mean()
