"""An LSTM under a GRU cell in a Python loop, and its port in equinox, with `scan` and `vmap`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from parity_tests.helpers.ported_models.weights import arrays, randomized

WIDTH, BATCH, LENGTH = 8, 3, 5

MISTAKES = {
    "gate order": ("lstm", None),
    "forget bias": ("lstm", None),
    "backwards": ("lstm", None),
    "reset before the product": ("cell", None),
    "state not carried": ("cell", None),
    "relu for tanh": ("act", "ReLU"),
    "no stop_gradient": ("", "JAX has no stop_gradient"),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.lstm = nn.Linear(4, WIDTH), nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.cell, self.act, self.head = nn.GRUCell(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)

    def forward(self, x):
        sequence, (last, _) = self.lstm(self.proj(x))
        state = x.new_zeros(BATCH, WIDTH)
        for row in sequence.unbind(1):
            state = self.cell(row, state)
        return self.head(self.act(state) * last[0].detach())


def loaded(layer, **values):
    return eqx.tree_at(
        lambda own: [getattr(own, name) for name in values], layer, [*values.values()]
    )


class Port(eqx.Module):
    proj: eqx.nn.Linear
    lstm: eqx.nn.LSTMCell
    cell: dict
    head: eqx.nn.Linear
    mistake: str | None = eqx.field(static=True)

    def __init__(self, model, mistake):
        def like(kind, *sizes):
            return eqx.filter_eval_shape(kind, *sizes, key=jax.random.key(0))

        self.mistake = mistake
        self.proj = loaded(like(eqx.nn.Linear, 4, WIDTH), **arrays(model.proj))
        self.head = loaded(like(eqx.nn.Linear, WIDTH, 2), **arrays(model.head))
        self.cell = arrays(model.cell)
        w = {name.removesuffix("_l0"): array for name, array in arrays(model.lstm).items()}
        w["bias"] = w.pop("bias_ih") + w.pop("bias_hh")
        if mistake == "forget bias":
            w["bias"][WIDTH : 2 * WIDTH] += 1
        if mistake == "gate order":
            w = {name: np.roll(array, WIDTH, axis=0) for name, array in w.items()}
        self.lstm = loaded(like(eqx.nn.LSTMCell, WIDTH, WIDTH), **w)

    def lstm_step(self, state, x):
        state = self.lstm(self.proj(x), state)
        return state, state[0]

    def gru_step(self, state, x):
        w = self.cell
        if self.mistake == "state not carried":
            state = jnp.zeros_like(state)
        given = jnp.split(w["weight_ih"] @ x + w["bias_ih"], 3)
        held = jnp.split(w["weight_hh"] @ state + w["bias_hh"], 3)
        reset, update = jax.nn.sigmoid(given[0] + held[0]), jax.nn.sigmoid(given[1] + held[1])
        recalled = reset * held[2]
        if self.mistake == "reset before the product":
            recalled = jnp.split(w["weight_hh"] @ (reset * state) + w["bias_hh"], 3)[2]
        return (1 - update) * jnp.tanh(given[2] + recalled) + update * state, None

    def __call__(self, x):
        zeros, backwards = jnp.zeros(WIDTH), self.mistake == "backwards"
        (last, _), rows = jax.lax.scan(
            lambda *own: self.lstm_step(*own), (zeros, zeros), x, reverse=backwards
        )
        state, _ = jax.lax.scan(lambda *own: self.gru_step(*own), zeros, rows)
        if self.mistake != "no stop_gradient":
            last = jax.lax.stop_gradient(last)
        activation = jax.nn.relu if self.mistake == "relu for tanh" else jnp.tanh
        return self.head(activation(state) * last)


def build(seed, mistake=None):
    torch.manual_seed(seed)
    model, x = randomized(Recurrent()), torch.randn(BATCH, LENGTH, 4)
    return model, (x,), eqx.filter_vmap(Port(model, mistake)), (x.numpy(),)
