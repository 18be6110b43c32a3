"""The harness must catch each of these porting mistakes, at its first step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from functrain import optim, schedules
from parity_tests.harness import ParityError
from parity_tests.optim.runs import inputs, run_ours, run_torch, stepper
from parity_tests.reference import schedulers

RATE = schedules.linear_warmup(0.01, 10)
OPTIONS = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.5}


def right(lr=RATE, **changes):
    return optim.adamw(lr, **{**OPTIONS, **changes})


def from_optax(*transformations):
    return optim.skip_nonfinite(optax.chain(*transformations))


def like_optax(**changes):
    return from_optax(optax.adamw(RATE, 0.9, 0.99, **{"eps": 1e-6, "weight_decay": 0.5, **changes}))


def decay_after():
    adam = optax.adam(RATE, 0.9, 0.99, 1e-6)

    def update(grads, state, params):
        kept = 1 - 0.5 * RATE(state[0].count)
        steps, state = adam.update(grads, state)
        return jax.tree.map(lambda p, u: (p + u) * kept - p, params, steps), state

    return from_optax(optax.GradientTransformation(adam.init, update))


# name: (optimizer, the first step that may differ by more than the bound, and the last)
FAULTS = {
    "eps inside the root": (lambda: like_optax(eps=0.0, eps_root=1e-6), 0, 0),
    "optax's eps": (lambda: right(eps=1e-8), 0, 0),
    "warm-up from 0": (lambda: right(lambda step: RATE(step - 1)), 0, 0),
    "warm-up one step long": (lambda: right(schedules.linear_warmup(0.01, 11)), 0, 0),
    "rate 0.1% high": (lambda: right(schedules.linear_warmup(0.01001, 10)), 1, 20),
    "optax's decay": (lambda: right(weight_decay=1e-4), 0, 0),
    "decay after instead of before": (decay_after, 1, 20),
    "decay through the gradient": (lambda: optim.adam(RATE, **OPTIONS), 0, 0),
    "no decay on biases": (lambda: right(no_decay="bias"), 0, 0),
    "transformers' AdamW": (lambda: optim.hf_adamw(RATE, **OPTIONS), 0, 0),
    "beta2 0.999": (lambda: right(betas=(0.9, 0.999)), 1, 10),
    "amsgrad": (lambda: right(amsgrad=True), 1, 100),
    "a clip left on": (lambda: optim.clipped(right(), 3.0), 0, 20),
}


def torch_adamw(params):
    optimizer = torch.optim.AdamW(params.values(), lr=0.01, **OPTIONS)
    return stepper(optimizer, schedulers.linear_warmup(optimizer, 10))


def compare(device, opt, start, stream, our_stream=None):
    ours = run_ours(device, opt, start, our_stream or stream)
    device.assert_same_path(ours, run_torch(device, torch_adamw, start, stream), start, "float32")


@pytest.mark.parametrize("build", [right, like_optax])
def test_the_ports_without_a_fault_pass(device, build):
    compare(device, build(), *inputs(np.float32))


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_caught(device, fault):
    build, earliest, latest = FAULTS[fault]
    with pytest.raises(ParityError) as caught:
        compare(device, build(), *inputs(np.float32))
    assert earliest <= caught.value.step <= latest


def test_zeros_for_a_missing_gradient_are_caught_at_their_step_and_leaf(device):
    start, stream = inputs(np.float32)
    zeros = [dict(grads) for grads in stream]
    stream[50]["bias"], zeros[50]["bias"] = None, np.zeros(5, np.float32)
    with pytest.raises(ParityError, match="step 50, leaf 'bias'"):
        compare(device, right(), start, stream, zeros)


def test_a_nan_is_caught(device):
    start, stream = inputs(np.float32)
    spoilt = [dict(grads) for grads in stream]
    spoilt[3]["gain"] = np.float32(np.nan)
    with pytest.raises(ParityError, match="step 3, leaf 'gain'"):
        compare(device, right(), start, stream, spoilt)


def test_one_bit_is_caught(device):
    with pytest.raises(ParityError, match="step 1, leaf 'x'"):
        device.assert_same_bits([{"x": 1.0}, {"x": 0.0}], [{"x": 1.0}, {"x": -0.0}])


def test_a_run_in_which_nothing_moves_proves_nothing(device):
    still = {"x": jnp.ones(2)}
    with pytest.raises(AssertionError, match="nothing moved"):
        device.assert_same_path([still], [still], still, "float32")
