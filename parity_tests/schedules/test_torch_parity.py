"""torch's and transformers' schedulers, live, at every one of 3,000 steps."""

import inspect
import math

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import optim, schedules
from parity_tests.helpers.optimizer_runs import assert_parity, inputs, stepper
from parity_tests.helpers.rates import assert_same_rates, our_rates, torch_optimizer, torch_rates
from parity_tests.helpers.relay import relay

LR, STEPS = 0.03, 3000
TORCH = {
    name: getattr(torch.optim.swa_utils if name == "swa_lr" else torch.optim.lr_scheduler, cls)
    for name, cls in {
        "chained_scheduler": "ChainedScheduler",
        "constant_lr": "ConstantLR",
        "cosine_annealing_lr": "CosineAnnealingLR",
        "cosine_annealing_warm_restarts": "CosineAnnealingWarmRestarts",
        "cyclic_lr": "CyclicLR",
        "exponential_lr": "ExponentialLR",
        "lambda_lr": "LambdaLR",
        "linear_lr": "LinearLR",
        "multi_step_lr": "MultiStepLR",
        "multiplicative_lr": "MultiplicativeLR",
        "one_cycle_lr": "OneCycleLR",
        "polynomial_lr": "PolynomialLR",
        "reduce_lr_on_plateau": "ReduceLROnPlateau",
        "sequential_lr": "SequentialLR",
        "step_lr": "StepLR",
        "swa_lr": "SWALR",
    }.items()
}


def spec(name, *arguments, **options):
    return name, arguments, options


def ours(name, arguments, options):
    if name in ("sequential_lr", "chained_scheduler"):
        return getattr(schedules, name)([ours(*inner) for inner in arguments[0]], *arguments[1:])
    rate = () if name in ("one_cycle_lr", "cyclic_lr") else (LR,)
    return getattr(schedules, name)(*rate, *arguments, **options)


def theirs(optimizer, name, arguments, options):
    if name in ("sequential_lr", "chained_scheduler"):
        arguments = [theirs(optimizer, *inner) for inner in arguments[0]], *arguments[1:]
    first = () if name == "chained_scheduler" else (optimizer,)
    return TORCH[name](
        *first, *arguments, **{k: v for k, v in options.items() if k != "total_steps"}
    )


def python_only(step):
    return 0.999 if step % 7 else math.sqrt(1.01)


COSINE = spec("cosine_annealing_lr", 700)
CASES = [
    spec("step_lr", 400),
    spec("step_lr", 1, 0.9995),
    spec("multi_step_lr", [900, 0, 30, 30], 0.5),
    spec("multi_step_lr", []),
    *(spec("exponential_lr", gamma) for gamma in (0.9999, 1.01, 0.0)),
    spec("constant_lr"),
    spec("constant_lr", 0.5, 0),
    spec("linear_lr"),
    *(spec("linear_lr", 1.0, 0.1, total) for total in (2000, 12.5, 0)),
    spec("polynomial_lr"),
    *(spec("polynomial_lr", total, 0.9) for total in (2000, 12.5, 0)),
    COSINE,
    spec("cosine_annealing_lr", 7, 0.001),
    spec("cosine_annealing_warm_restarts", 70),
    spec("cosine_annealing_warm_restarts", 7, 3, 0.001),
    spec("swa_lr", 0.05),
    spec("swa_lr", 0.001, 500, "linear"),
    spec("swa_lr", 0.001, 0),
    spec("lambda_lr", python_only, total_steps=STEPS),
    spec("lambda_lr", lambda step: 1 / (1 + step)),
    spec("multiplicative_lr", python_only, total_steps=STEPS),
    spec("one_cycle_lr", 0.1, STEPS - 1),
    spec("one_cycle_lr", 0.1, None, 1, STEPS - 1, 0.25, "linear", three_phase=True, div_factor=5),
    spec("one_cycle_lr", 0.1, STEPS, pct_start=0.0),
    spec("cyclic_lr", 0.001, 0.1),
    spec("cyclic_lr", 0.001, 0.1, 7, 12.5, "triangular2"),
    spec("cyclic_lr", 0.001, 0.1, 10, 0, "exp_range", 0.9994),
    spec("cyclic_lr", 0.001, 0.1, 50, scale_fn=lambda cycle: 1 / cycle),
    spec("cyclic_lr", 0.001, 0.1, 50, scale_fn=lambda c: 1 / max(c, 0.5), total_steps=STEPS),
    spec("cyclic_lr", 0, 1, 9, scale_fn=python_only, scale_mode="iterations", total_steps=STEPS),
    spec(
        "sequential_lr", [spec("linear_lr", 0.01, 1, 100), COSINE, spec("step_lr", 99)], [100, 2000]
    ),
    spec("sequential_lr", [spec("linear_lr", total_iters=0), COSINE], [0]),
    spec("sequential_lr", [spec("constant_lr"), spec("cyclic_lr", LR, 0.1, 70), COSINE], [9, 500]),
    spec("chained_scheduler", [spec("constant_lr", 0.1, 20), spec("exponential_lr", 0.999)]),
    spec(
        "chained_scheduler",
        [spec("linear_lr"), spec("multi_step_lr", [0, 50]), spec("polynomial_lr", 900)],
    ),
    spec("chained_scheduler", [spec("exponential_lr", 0.8), COSINE, spec("step_lr", 3, 0.99)]),
    spec("chained_scheduler", [spec("linear_lr", 0.1, 1, 1000), COSINE]),
]


@pytest.mark.parametrize("case", CASES, ids=[f"{i}-{case[0]}" for i, case in enumerate(CASES)])
def test_every_step(device, case):
    if case[0] == "sequential_lr" and case[1][1] == [0] and torch.__version__ < "2.13":
        pytest.skip("an older SequentialLR misses a milestone at step 0")
    schedule = ours(*case)
    expected = torch_rates(theirs(torch_optimizer(LR), *case), STEPS)
    assert_same_rates(device, our_rates(device, schedule, range(STEPS)), expected)
    if schedule.momentum is not None:
        expected = torch_rates(theirs(torch_optimizer(LR), *case), STEPS, "momentum")
        assert_same_rates(device, our_rates(device, schedule.momentum, range(STEPS)), expected)


@pytest.mark.parametrize(
    "case",
    [
        spec("cosine_annealing_warm_restarts", 70),
        spec("cosine_annealing_warm_restarts", 7, 2),
        spec("cosine_annealing_lr", 70),
        spec("exponential_lr", 1 - 1e-8),
        spec("step_lr", 2**24 + 3, 0.99),
        spec("cyclic_lr", 0.001, 0.1, 7, 12),
        spec("one_cycle_lr", 0.1, 2**24 + 20, pct_start=1 - 1e-6),
    ],
    ids=lambda case: case[0],
)
@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_steps_that_float32_cannot_hold(device, case):
    scheduler, steps, expected = theirs(torch_optimizer(LR), *case), 2**24 + np.arange(20), []
    for step in steps:
        scheduler.optimizer.step()
        scheduler.step(int(step))
        expected.append(scheduler.get_last_lr()[0])
    peak = max(LR, *expected)  # the cycles rise above LR
    assert_same_rates(device, our_rates(device, ours(*case), steps), np.array(expected), peak)


@pytest.mark.parametrize(
    "function",
    [
        lambda step: 1 / (1 + step**2 / 1e9),
        lambda step: 1 / (1 + step * 2**19 / 1e10),
        lambda step: 1 / 2 ** (step // 1500),
        lambda step: 1 + step * 3 % 7,
    ],
)
def test_a_traced_function_s_integers_do_not_overflow(function):
    steps = np.array([0, 4095, 4096, 46_340, 46_341, 60_000])
    scheduler = TORCH["lambda_lr"](torch.optim.SGD([torch.zeros(1)], LR), function)
    expected = []
    for step in steps.tolist():
        scheduler.last_epoch = step - 1
        scheduler.optimizer.step()
        scheduler.step()
        expected += scheduler.get_last_lr()
    np.testing.assert_allclose(jax.jit(schedules.lambda_lr(LR, function))(steps), expected, 1e-6)


@pytest.mark.parametrize(
    ("name", "argument", "options"),
    [("swa_lr", 0.05, {}), ("multiplicative_lr", lambda step: 0.9, {"total_steps": 20})],
)
def test_a_piece_that_torch_does_not_restart_must_go_on_from_the_rate_before(
    name, argument, options
):
    def sequence(lr):
        later = getattr(schedules, name)(lr, argument, **options)
        return schedules.sequential_lr([schedules.exponential_lr(1.0, 0.5), later], [3])

    with pytest.raises(ValueError, match=r"give it lr=0\.25, not 1\.0"):
        sequence(1.0)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    pieces = [TORCH["exponential_lr"](optimizer, 0.5), TORCH[name](optimizer, argument)]
    scheduler, expected = TORCH["sequential_lr"](optimizer, pieces, [3]), []
    for _ in range(20):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(sequence(0.25)(np.arange(20)), expected, 1e-6)


def test_every_class_is_there_with_torch_s_defaults():
    assert len(torch.optim.lr_scheduler.__all__) - 1 == len(TORCH) - 1 == 15  # less the base class
    for name, cls in TORCH.items():
        own = inspect.signature(getattr(schedules, name)).parameters
        for key, parameter in inspect.signature(cls).parameters.items():
            if key not in ("optimizer", "last_epoch", "schedulers"):
                assert own[key].default == parameter.default, (name, key)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "NAdam"])
@pytest.mark.parametrize(
    "case", [spec("one_cycle_lr", 0.01, 200), spec("cyclic_lr", 1e-3, 0.01, 30)]
)
def test_one_call_cycles_the_momentum_too(device, name, case):
    def build(params):
        optimizer = getattr(torch.optim, name)(params.values())
        return stepper(optimizer, theirs(optimizer, *case))

    opt, float32 = getattr(optim, name.lower())(ours(*case)), np.dtype("float32")
    assert_parity(device, float32, opt, build, *inputs(float32))


@pytest.mark.parametrize(
    "case",
    [
        spec("one_cycle_lr", 0.01, 40),
        spec("cosine_annealing_lr", 25),
        spec("cosine_annealing_warm_restarts", 4, 2),
        spec("sequential_lr", [spec("linear_lr"), spec("exponential_lr", 0.9), COSINE], [15, 25]),
        spec("chained_scheduler", [spec("linear_lr", 0.1, 1, 25), spec("step_lr", 7, 0.5)]),
    ],
    ids=lambda case: case[0],
)
def test_the_scheduler_is_handed_over_and_back(device, case):
    def build(params):
        optimizer = torch.optim.AdamW(params.values(), LR)
        return optimizer, theirs(optimizer, *case)

    device.assert_same_path(
        *relay(device, optim.adamw(ours(*case)), build, use_like=True), "float32"
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max", "patience": 3, "factor": 0.9, "cooldown": 2, "threshold": 0.1},
        {"threshold_mode": "abs", "threshold": 0.2, "patience": 0, "factor": 0.9, "min_lr": 1e-3},
        {"mode": "max", "threshold_mode": "abs", "patience": 1, "factor": 0.5, "eps": 1e-3},
    ],
)
def test_plateau(device, options):
    metrics = np.cumsum(np.random.default_rng(0).normal(size=STEPS), dtype=np.float32)
    metrics[5] = np.nan
    scheduler, expected = TORCH["reduce_lr_on_plateau"](torch_optimizer(LR), **options), []
    for metric in metrics:
        scheduler.step(metric)
        expected.append(scheduler.get_last_lr()[0])
    start = schedules.reduce_lr_on_plateau(LR, **options)
    _, rates = jax.lax.scan(lambda p, x: ((p := p.update(x)), p.lr), start, device.put(metrics))
    assert expected[-1] < LR
    assert_same_rates(device, device.fetch({"lr": rates})["lr"], np.array(expected))


TRANSFORMERS = [
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("linear", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 3.3}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"num_cycles": 49}),
    ("polynomial", {"power": 2.0, "lr_end": 1e-3}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 30}),
    ("cosine_with_min_lr", {"min_lr": 1e-3}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}),
    ("warmup_stable_decay", {"num_decay_steps": 500, "min_lr_ratio": 0.1}),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 9, "warmup_type": "cosine", "decay_type": "1-sqrt"},
    ),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 0, "warmup_type": "1-sqrt", "decay_type": "linear"},
    ),
]


@pytest.mark.parametrize("warmup", [0, 50])
@pytest.mark.parametrize(("name", "options"), TRANSFORMERS, ids=str)
def test_transformers(device, name, options, warmup):
    transformers = pytest.importorskip("transformers")
    scheduler = transformers.get_scheduler(name, torch_optimizer(LR), warmup, 2500, options)
    schedule = schedules.from_transformers(name, LR, warmup, 2500, **options)
    assert_same_rates(
        device, our_rates(device, schedule, range(STEPS)), torch_rates(scheduler, STEPS)
    )


def test_every_name_of_transformers_is_ported_or_points_to_the_plateau():
    for kind in pytest.importorskip("transformers").SchedulerType:
        if kind.value not in dict(TRANSFORMERS):
            with pytest.raises(ValueError, match=r"schedules\.reduce_lr_on_plateau"):
                schedules.from_transformers(kind, LR)
