"""The harness must catch each of these porting mistakes at its first step, and each bound must
fail on the mistakes that it is there for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from functrain import optim, schedules
from functrain._core import elementary
from parity_tests.helpers.bounds import BOUNDS, NOT_APPLICABLE
from parity_tests.helpers.harness import ParityError
from parity_tests.helpers.optimizer_runs import inputs, run_ours, run_torch, stepper
from parity_tests.helpers.rates import assert_same_rates, our_rates, torch_optimizer, torch_rates
from parity_tests.helpers.torch_rules import TORCH, bound_for, shapes_for
from parity_tests.reference import schedulers

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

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


# By bound: a rule, a dtype, and options that make a mistake beside the rule's defaults.
MISTAKES = {
    "Muon": (
        "muon",
        "float32",
        [
            {"lr": 1.09e-3},
            {"lr": 1.001e-3},
            {"weight_decay": 0.0},
            {"weight_decay": 0.11},
            {"nesterov": False},
            {"momentum": 0.949},
            {"ns_steps": 6},
            {"ns_coefficients": (3.4375, -4.78125, 2.03125)},  # rounded to bfloat16
        ],
    ),
    "float32": ("adamw", "float32", [{"lr": 1.0001e-3}, {"weight_decay": 0.011}]),
    "float64": ("radam", "float64", [{"lr": 1e-3 * (1 + 1e-10)}, {"eps": 1.001e-8}]),
    "float64 rule": ("adamw", "float64", [{"lr": 1e-3 * (1 + 1e-12)}, {"eps": 1.000001e-8}]),
    "float64 ASGD": ("asgd", "float64", [{"lr": 1e-2 * (1 + 1e-6)}, {"alpha": 0.74}]),
    "float64 NAdam": ("nadam", "float64", [{"lr": float(np.float32(2e-3))}, {"eps": 1.001e-8}]),
}


@pytest.mark.parametrize("bound", MISTAKES)
def test_an_optimizer_s_bound_catches(device, bound):
    """The mistakes are made on torch's side, so that ours compiles once."""
    name, dtype, mistakes = MISTAKES[bound]
    assert bound_for(name, dtype) == bound
    if BOUNDS[bound].on(device.platform) is None:
        pytest.skip(f"{NOT_APPLICABLE}: a {device.platform.upper()} has no {dtype}")
    start, stream = inputs(dtype, shapes_for(name))
    with jax.enable_x64(dtype == "float64"):
        ours = run_ours(device, getattr(optim, name)(), start, stream)

    def agrees(options):
        theirs = run_torch(device, lambda p: TORCH[name](p.values(), **options), start, stream)
        try:
            device.assert_same_path(ours, theirs, start, bound)
        except ParityError:
            return False
        return True

    assert agrees({})
    assert [mistake for mistake in mistakes if agrees(mistake)] == []


@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(schedules.cosine_annealing_lr(1.00001, 10_000), id="rate 0.001% high"),
        pytest.param(schedules.cosine_annealing_lr(1.0, 10_001), id="one step in 10,000 long"),
        pytest.param(schedules.cosine_annealing_lr(1.0, 10_000, 1e-5), id="a floor of 1e-5"),
    ],
)
def test_the_schedule_s_bound_catches(device, schedule):
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(torch_optimizer(1.0), 10_000)
    theirs, steps = torch_rates(scheduler, 5_000)[::50], range(0, 5_000, 50)
    right_schedule = schedules.cosine_annealing_lr(1.0, 10_000)
    assert_same_rates(device, our_rates(device, right_schedule, steps), theirs)
    with pytest.raises(ParityError):
        assert_same_rates(device, our_rates(device, schedule, steps), theirs)


@pytest.mark.parametrize("changes", [{"lr": 0.50005}, {"weight_decay": 1e-4}], ids=str)
def test_the_loss_s_bound_catches(device, changes):
    start = {"w": np.linspace(-3, 3, 8, dtype=np.float32)}
    param = torch.nn.Parameter(device.tensor(start["w"]))
    optimizer, theirs = torch.optim.SGD([param], lr=0.5), []
    for _ in range(20):
        loss = torch.nn.functional.softplus(param).mean()
        loss.backward()
        stepper(optimizer)(None)
        theirs.append(device.fetch_torch({"loss": loss}))

    @jax.value_and_grad
    def loss_and_grads(params):
        return elementary.log1p(elementary.exp(params["w"])).mean()  # softplus, exact on a TPU too

    def compare_losses(opt):
        params, step, ours = device.put(start), jax.jit(opt.step), []
        state = opt.init(params)
        for _ in theirs:
            loss, grads = loss_and_grads(params)
            params, state = step(grads, state, params)
            ours.append(device.fetch({"loss": loss}))
        device.assert_within(ours, theirs, "loss", lambda step, leaf: theirs[step][leaf])

    compare_losses(optim.sgd(0.5))
    with pytest.raises(ParityError):
        compare_losses(optim.sgd(**{"lr": 0.5, **changes}))
