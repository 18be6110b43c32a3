"""Recurrent layers, as a scan over time."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from functrain.models._runtime.attention import linear
from functrain.models._runtime.randomness import dropout

State: TypeAlias = tuple[Array, ...]
Cell: TypeAlias = Callable[[Array, Array, State], State]


def lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    enter, forget, candidate, leave = jnp.split(from_input + from_hidden, 4, -1)
    memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
    return jax.nn.sigmoid(leave) * jnp.tanh(memory), memory


def gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    x, h = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    return ((1 - update) * jnp.tanh(x[2] + reset * h[2]) + update * state[0],)


def rnn_tanh_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jnp.tanh(from_input + from_hidden),)


def rnn_relu_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jax.nn.relu(from_input + from_hidden),)


def over_time(
    cell: Cell, x: Array, state: State, weights: State, biases: bool, reverse: bool
) -> tuple[State, Array]:
    """One layer in one direction. An LSTM may have a last weight, which projects its output."""
    input_bias, hidden_bias = weights[2:4] if biases else (None, None)

    def step(state: State, from_input: Array) -> tuple[State, Array]:
        hidden, *rest = cell(from_input, linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:
            hidden = linear(hidden, weights[-1])
        return (hidden, *rest), hidden

    return jax.lax.scan(step, state, linear(x, weights[0], input_bias), reverse=reverse)


def recurrent(
    cell: Cell,
    x: Array,
    state: State,
    weights: list[State],
    biases: bool = True,
    bidirectional: bool = False,
    batch_first: bool = False,
    rate: float = 0.0,
    keys: Any = None,
) -> State:
    """The outputs, and then the last state. `weights` has a tuple for each layer and direction."""
    x = x.swapaxes(0, 1) if batch_first else x
    directions, last_states = 1 + bidirectional, []
    for first in range(0, len(weights), directions):
        x = dropout(x, rate, first > 0 and rate > 0, keys)
        outputs = []
        for index in range(first, first + directions):
            start = tuple(part[index] for part in state)
            last, output = over_time(cell, x, start, weights[index], biases, index > first)
            last_states.append(last)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    x = x.swapaxes(0, 1) if batch_first else x
    return x, *map(jnp.stack, zip(*last_states, strict=True))
