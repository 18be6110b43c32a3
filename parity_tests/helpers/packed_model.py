"""A torch model, and JAX trees that hold its weights stacked, joined and split."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

LAYERS, WIDTH, HEADS = 11, 4, 2  # layer 10 sorts before layer 2 as text
SIZES = {"q": 6, "k": 2, "v": 4}  # a third of their sum would fit as well
MAPPING = {
    "h.#": "blocks",
    "h.#.q + h.#.k + h.#.v": "blocks.qkv",
    "h.#.packed": "blocks.attn.query + blocks.attn.key + blocks.attn.value",
}


def torch_model(layers=LAYERS):
    torch.manual_seed(0)

    def block():
        outputs = {**SIZES, "packed": 3 * WIDTH}
        parts = {name: torch.nn.Linear(WIDTH, size) for name, size in outputs.items()}
        parts["attn"] = torch.nn.ModuleDict({"out": torch.nn.Linear(WIDTH, WIDTH)})
        return torch.nn.ModuleDict(parts)

    blocks = torch.nn.ModuleList([block() for _ in range(layers)])
    return torch.nn.ModuleDict({"h": blocks, "head": torch.nn.Linear(WIDTH, 3)})


def template(layers=LAYERS):
    def dense(inputs, outputs, stack=(layers,)):
        shapes = {"kernel": (*stack, *inputs, *outputs), "bias": (*stack, *outputs)}
        return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    heads = (HEADS, WIDTH // HEADS)
    attention = {name: dense((WIDTH,), heads) for name in ("query", "key", "value")}
    attention["out"] = dense(heads, (WIDTH,))
    blocks = {"qkv": dense((WIDTH,), (sum(SIZES.values()),)), "attn": attention}
    return {"blocks": blocks, "head": dense((WIDTH,), (3,), stack=())}


def set_gradients(model, seed):
    """Random gradients, of another size for each tensor. Returns them by name."""
    generator = np.random.default_rng(seed)
    for param in model.parameters():
        values = generator.normal(size=param.shape) * generator.uniform(0.1, 3)
        param.grad = torch.tensor(values, dtype=torch.float32)
    return {name: param.grad for name, param in model.named_parameters()}


def order(model):
    return [name for name, _ in model.named_parameters()]
