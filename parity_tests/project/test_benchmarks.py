"""The benchmarks' contenders do the same work, and the harness times them fairly."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import contenders, harness

SHAPES = {"bias": (3,), "kernel": (5, 4)}
PARAMS = contenders.random_arrays(SHAPES, 0)
# Within the clipping norm, beyond it, within it again, and not finite.
STREAM = [
    contenders.random_arrays(SHAPES, seed, jnp.bfloat16, std)
    for seed, std in enumerate([100, 5000, 1, np.inf], 1)
]


def flat(arrays):
    return np.concatenate([np.float32(arrays[name]).ravel() for name in SHAPES])


def final_state(build):
    update = build(jnp.bfloat16)
    state = update.init(jax.tree.map(jnp.array, PARAMS))
    weights = jax.tree.map(jnp.array, STREAM[0])
    for grads in STREAM:
        state, weights = update.step(state, weights, grads)
    return state


@pytest.fixture(scope="module")
def expected():
    state = final_state(contenders.functrain_update)
    return flat(state.params), flat(state.ema)


def test_optax_makes_the_same_update(expected):
    params, _, average, _ = final_state(contenders.optax_update)
    np.testing.assert_allclose([flat(params), flat(average)], expected, rtol=0, atol=2e-8)


@pytest.mark.parametrize("form", ["Plain", "Fused", "Fused as on CUDA", "InBlocks", "Compiled"])
def test_each_pytorch_form_makes_the_same_update(form, expected, monkeypatch):
    torch = pytest.importorskip("torch")
    from benchmarks import torch_contenders

    monkeypatch.setattr(torch_contenders, "BLOCK", 2)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    update = getattr(torch_contenders, form.split()[0])(PARAMS, STREAM[0], "cpu")
    if form.endswith("CUDA"):
        update.device = "cuda"
    for grads in STREAM:
        update.grad.copy_(torch.from_numpy(flat(grads)))
        update()
    np.testing.assert_allclose(update.master, expected[0], rtol=0, atol=2e-8)
    np.testing.assert_allclose(update.average, expected[1], rtol=0, atol=2e-8)
    assert torch.equal(update.weight, update.master.bfloat16())


def test_short_calls_are_repeated_and_awaited_once_a_round(monkeypatch):
    class Device:
        clock, waits = 0.0, 0

        def call(self):
            self.clock += 1e-4
            return self

        def block_until_ready(self):
            self.clock, self.waits = self.clock + 2e-4, self.waits + 1

    device = Device()
    monkeypatch.setattr(time, "perf_counter", lambda: device.clock)
    timings = harness.measure({"short": device.call}, rounds=3, seconds=0.1, warmup=2)
    assert device.waits == 5
    assert "| short | 0.100 " in harness.report("", timings, baseline="short")
