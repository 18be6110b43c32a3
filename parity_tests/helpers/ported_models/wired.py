"""A few layers that a function wires up, and the pieces of their ports."""

import jax
import numpy as np
import torch
from torch import nn

from functrain.parity import compare_models
from parity_tests.helpers.ported_models.weights import arrays, randomized

# One shape for nearly every case, so that each operation is compiled once.
BATCH, LENGTH, WIDTH = 3, 6, 16
X = np.random.default_rng(0).standard_normal((BATCH, LENGTH, WIDTH), np.float32)
KEPT = np.arange(LENGTH) < np.array([[6], [4], [3]])


class Net(nn.Module):
    """Three linear layers and any further modules, wired by a function."""

    def __init__(self, wiring, **modules):
        super().__init__()
        torch.manual_seed(0)
        self.wiring = wiring
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        for name, module in modules.items():
            self.add_module(name, module)
        randomized(self)

    def forward(self, x, attention_mask=None):
        return (
            self.wiring(self, x) if attention_mask is None else self.wiring(self, x, attention_mask)
        )


def dense(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def layer_norm(w, x, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return centred * scale * w["norm.weight"] + w["norm.bias"]


def compared(model, port, x=X, ours=None, **options):
    inputs = arrays(model), x if ours is None else ours
    return compare_models(model, (torch.tensor(x),), port, inputs, **options)


def chain(**modules):
    """`a`, the one module given, and `b`."""
    (name,) = modules
    return Net(lambda m, x: m.b(getattr(m, name)(m.a(x))), **modules)


def around(middle):
    return lambda w, x: dense(w, "b", middle(dense(w, "a", x)))
