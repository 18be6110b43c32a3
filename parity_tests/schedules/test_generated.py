"""Every schedule against its live original, with generated arguments.

Nothing is jitted and every array of steps has one shape, so each operation compiles only once.
"""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("hypothesis")

from hypothesis import example, given, reject
from hypothesis import strategies as st

from functrain import schedules
from parity_tests.helpers.bounds import BOUNDS
from parity_tests.helpers.generated import effort
from parity_tests.helpers.rates import torch_optimizer
from parity_tests.schedules.test_torch_parity import LR, TORCH, ours, python_only, spec, theirs

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("ignore::UserWarning")]
STEPS, LAST_STEP = 64, 2**31 - 1
OF_PEAK = BOUNDS["schedule"].cpu
OF_VALUE = 1e-5


def numbers(low, high, *special):
    return st.floats(low, high) | st.sampled_from([low, high, *special])


def specs(name, *arguments, **options):
    return st.builds(spec, st.just(name), *arguments, **options)


rates = numbers(1e-9, 10.0, 0.0, LR)
shares = numbers(1e-9, 1.0, 0.0, 0.5)
gammas = numbers(0.01, 2.0, 0.0, 1.0, 0.9999)
strategies = st.sampled_from(["cos", "linear"])
huge = st.sampled_from([LAST_STEP, 2**31, 3 * 10**9, 2**63 - 1])
counts = st.integers(1, 70) | huge
# With other fractions, float64 rounding decides on which side of a jump the original lands.
lengths = st.integers(1, 280).map(lambda quarters: quarters / 4) | counts
any_lengths = lengths | st.sampled_from([0, math.inf])
momenta = {"base_momentum": shares, "max_momentum": shares, "cycle_momentum": st.booleans()}
tabulated = {"total_steps": st.just(STEPS)}

FACTORS = {
    "step_lr": specs("step_lr", lengths, gammas),
    "multi_step_lr": specs("multi_step_lr", st.lists(any_lengths, max_size=3), gammas),
    "exponential_lr": specs("exponential_lr", gammas),
    "constant_lr": specs("constant_lr", shares, any_lengths),
    "linear_lr": specs("linear_lr", numbers(1e-6, 1.0), shares, lengths | st.just(0)),
    "polynomial_lr": specs("polynomial_lr", any_lengths, numbers(0.0, 200.0, 0.5, 1.0)),
}
CURVES = {
    "cosine_annealing_lr": specs("cosine_annealing_lr", lengths | st.just(math.inf), rates),
    "warm_restarts": specs(
        "cosine_annealing_warm_restarts", counts, st.integers(1, 4) | huge, rates
    ),
    "lambda_lr": specs("lambda_lr", st.sampled_from([python_only, math.sqrt]), **tabulated),
}
cyclic_options = st.one_of(
    st.fixed_dictionaries(
        {"mode": st.sampled_from(["triangular", "triangular2", "exp_range"]), "gamma": shares}
    ),
    st.fixed_dictionaries(
        {
            "scale_fn": st.just(python_only),
            "scale_mode": st.sampled_from(["cycle", "iterations"]),
            **tabulated,
        }
    ),
)


def cyclic(base_lr):
    # Past a million steps a cycle, torch's `1 + step / length - cycle` has few digits left.
    up = lengths.filter(lambda length: length < 10**6)
    down = st.none() | st.just(0) | up
    plain = specs("cyclic_lr", base_lr, rates, up, down, **momenta)
    return st.builds(lambda case, more: (*case[:2], case[2] | more), plain, cyclic_options)


multiplicative = specs("multiplicative_lr", st.sampled_from([python_only, math.cos]), **tabulated)
links = st.lists(st.one_of(*FACTORS.values(), multiplicative), min_size=1, max_size=3)


@st.composite
def chains(draw):
    chain = draw(links)
    if draw(st.booleans()):
        chain.append(spec("chained_scheduler", draw(links)))
    if draw(st.booleans()):
        chain.append(spec("cosine_annealing_lr", draw(lengths)))
    return spec("chained_scheduler", draw(st.permutations(chain)))


@st.composite
def sequences(draw):
    kinds = st.one_of(*FACTORS.values(), *CURVES.values(), cyclic(st.just(LR)))
    pieces = draw(st.lists(kinds, min_size=1, max_size=4))
    starts = st.integers(0, 40) | st.sampled_from([0, 9, 2**31])
    return spec("sequential_lr", pieces, sorted(draw(starts) for _ in pieces[1:]))


CASES = {
    **FACTORS,
    **CURVES,
    "multiplicative_lr": multiplicative,
    "swa_lr": specs("swa_lr", rates, st.integers(0, 70) | huge, strategies),
    "cyclic_lr": cyclic(rates),
    "one_cycle_lr": specs(
        "one_cycle_lr",
        rates,
        counts,
        pct_start=shares,
        anneal_strategy=strategies,
        div_factor=numbers(0.1, 1e8, 25.0),
        final_div_factor=numbers(0.1, 1e8, math.inf),
        three_phase=st.booleans(),
        **momenta,
    ),
    "chained_scheduler": chains(),
    "sequential_lr": sequences(),
}


def run(build):
    """The original's rates and momenta, up to the step on which it raises."""
    optimizer, values = torch_optimizer(LR), []
    try:
        scheduler = build(optimizer)
        optimizer.step()
        for _ in range(STEPS):
            values.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
            scheduler.step()
    except (ZeroDivisionError, ValueError):
        if not values:
            reject()
    return np.array(values, np.float64).T


def assert_follows(schedule, expected, peak=0.0):
    found = np.asarray(schedule(np.arange(STEPS)))[: len(expected)]
    peak = max(np.abs(expected).max(), peak)
    np.testing.assert_allclose(found, expected, rtol=0, atol=OF_PEAK * peak + 1e-37)


def assert_same_schedule(case):
    expected_rates, expected_momenta = run(lambda optimizer: theirs(optimizer, *case))
    if np.abs(expected_rates).max() > 1e37:
        reject()  # past float32
    schedule = ours(*case)
    assert_follows(schedule, expected_rates, peak_of(case))
    if schedule.momentum is None:
        assert not expected_momenta.any()
    else:
        assert_follows(schedule.momentum, expected_momenta, 1.0)


def peak_of(case):
    """The top of a curve that the 64 steps may not reach."""
    name, arguments, _ = case
    if name == "sequential_lr":
        return max(peak_of(piece) for piece in arguments[0])
    if name == "cyclic_lr":
        return max(arguments[:2])
    if name in ("cosine_annealing_lr", "cosine_annealing_warm_restarts"):
        return max(LR, arguments[-1])
    return 0.0


@pytest.mark.parametrize("name", CASES)
@effort(8, 80)
@given(data=st.data())
def test_torch(name, data):
    assert_same_schedule(data.draw(CASES[name]))


CYCLIC = spec("cyclic_lr", LR, 0.1, 4, max_momentum=1.0)


@pytest.mark.parametrize(
    "case",
    [
        spec("cosine_annealing_warm_restarts", 1, 2),
        spec("cosine_annealing_warm_restarts", 10, 3),
        spec("polynomial_lr", 1, 1e-200),
        spec("sequential_lr", [spec("linear_lr"), spec("constant_lr", 0.5, 0)], [9]),
        spec("sequential_lr", [CYCLIC, spec("cyclic_lr", LR, 1.0), spec("linear_lr")], [7, 7]),
        spec("chained_scheduler", [spec("exponential_lr", 100.0), spec("step_lr", 2, 1e-4)]),
        spec("chained_scheduler", [spec("linear_lr"), spec("cosine_annealing_lr", 7.5)]),
    ],
    ids=lambda case: case[0],
)
def test_rare_cases(case):
    assert_same_schedule(case)


def test_a_sawtooth_of_fractional_length_jumps_on_time():
    """torch finds 33 / 2.2 to be just below 15, and jumps a step late."""
    case = spec("cyclic_lr", 0.0, 1.0, 2.2, 0)
    expected, _ = run(lambda optimizer: theirs(optimizer, *case))
    assert expected[[11, 22, 33, 44, 55]] == pytest.approx([0, 0, 1, 0, 1])
    expected[[33, 55]] = 0
    assert_follows(ours(*case), expected)


@st.composite
def transformers_cases(draw, name, length):
    cycles = {"num_cycles": st.integers(0, 50) | numbers(0.01, 9.0, 0.5, 3.3)}
    floor = {draw(st.sampled_from(["min_lr", "min_lr_rate"])): shares.map(lambda x: x * LR)}
    ramps = st.sampled_from(["linear", "cosine", "1-sqrt"])
    required, optional = {
        "constant": ({}, cycles),
        "constant_with_warmup": ({}, cycles),
        "linear": ({}, {}),
        "cosine": ({}, cycles),
        "cosine_with_restarts": ({}, cycles),
        "cosine_with_min_lr": (floor, cycles),
        "cosine_warmup_with_min_lr": (floor, cycles | {"warmup_lr_rate": shares}),
        "inverse_sqrt": ({}, {"timescale": length.filter(bool)}),
        "polynomial": ({}, {"lr_end": numbers(1e-9, LR / 2, 0.0), "power": numbers(0.0, 9.0)}),
        "warmup_stable_decay": (
            {"num_decay_steps": length, "warmup_type": ramps, "decay_type": ramps},
            cycles | {"num_stable_steps": length, "min_lr_ratio": shares},
        ),
    }[name]
    return draw(length), draw(length), draw(st.fixed_dictionaries(required, optional=optional))


def transformers_names():
    return [
        *("constant", "constant_with_warmup", "linear", "inverse_sqrt", "polynomial", "cosine"),
        *("cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr"),
        "warmup_stable_decay",
    ]


@pytest.mark.parametrize("name", transformers_names())
@effort(6, 70)
@given(data=st.data())
def test_transformers(name, data):
    get_scheduler = pytest.importorskip("transformers").get_scheduler
    length = st.integers(0, 70) | numbers(0.01, 70.0) | st.just(3 * 10**9)
    warmup, total, options = data.draw(transformers_cases(name, length))
    expected, _ = run(lambda optimizer: get_scheduler(name, optimizer, warmup, total, options))
    assert_follows(schedules.from_transformers(name, LR, warmup, total, **options), expected, LR)


long_counts = st.integers(10**4, 10**6) | st.integers(10**8, 5 * 10**9) | st.just(LAST_STEP)
long_lengths = long_counts | long_counts.map(lambda count: 0.94 * count)
slow_gammas = numbers(1e-9, 1e-5).map(lambda loss: 1 - loss)
small_rates = st.sampled_from([0.0, 1e-9, 1e-4])
LONG_CASES = {
    "step_lr": specs("step_lr", long_counts, numbers(0.1, 1.0)),
    "multi_step_lr": specs("multi_step_lr", st.lists(long_counts, max_size=3), shares),
    "exponential_lr": specs("exponential_lr", slow_gammas),
    "constant_lr": specs("constant_lr", shares, long_counts),
    "linear_lr": specs("linear_lr", numbers(1e-6, 1.0), shares, long_counts),
    "polynomial_lr": specs("polynomial_lr", long_counts, numbers(1.0, 5.0)),
    "cosine_annealing_lr": specs("cosine_annealing_lr", long_lengths, small_rates),
    "warm_restarts": specs(
        "cosine_annealing_warm_restarts", long_counts, st.integers(1, 3), small_rates
    ),
    "cyclic_lr": specs(
        "cyclic_lr",
        small_rates,
        st.just(LR),
        long_lengths,
        st.none() | long_lengths,
        st.sampled_from(["triangular", "triangular2", "exp_range"]),
        slow_gammas,
    ),
    "one_cycle_lr": specs(
        "one_cycle_lr",
        st.just(LR),
        long_counts,
        pct_start=numbers(0.01, 0.99),
        div_factor=long_counts,
    ),
}


def late_steps(lengths):
    """Steps around each of `lengths` and their sum, and the last ones that a counter holds."""
    marks = [*lengths, sum(lengths), 2**24, 10**9, 12345][:7]
    marks = np.clip(np.resize(marks, 7), 3000, LAST_STEP - 1).astype(np.int64)
    return np.add.outer([*marks, LAST_STEP - 1], [-3000, -300, -30, -3, -2, -1, 0, 1]).ravel()


def assert_right_to_own_size(schedule, steps, expected, shortest):
    # The original rounds `step / length` in float64, which is all that is left of a tiny rate.
    rounding = 4e-15 * LR * (1 + steps / shortest)
    error = np.abs(np.asarray(schedule(steps)) - expected)
    is_wrong = ~(error <= np.minimum(OF_VALUE * np.abs(expected), OF_PEAK * LR) + rounding)
    assert not is_wrong.any(), (steps[is_wrong], expected[is_wrong], error[is_wrong])


def jump_to(scheduler, step):
    scheduler.step(int(step))
    return scheduler.get_last_lr()[0]


@pytest.mark.parametrize("name", LONG_CASES)
@effort(4, 50)
@given(data=st.data())
def test_torch_late_in_a_long_run(name, data):
    case = data.draw(LONG_CASES[name])
    given_numbers = case[1][0] if name == "multi_step_lr" else case[1]
    lengths = [x for x in given_numbers if isinstance(x, int | float) and x > 1000]
    steps = late_steps(lengths)
    if name == "one_cycle_lr":
        steps = np.minimum(steps, lengths[0] - 1)
    scheduler = theirs(torch_optimizer(LR), *case)
    try:
        expected = np.array([jump_to(scheduler, step) for step in steps])
    except OverflowError:  # torch's triangular2, after 1,024 cycles
        reject()
    shortest = 0.01 * lengths[0] if name == "one_cycle_lr" else min(lengths, default=LAST_STEP)
    assert_right_to_own_size(ours(*case), steps, expected, shortest)


@pytest.mark.parametrize("name", transformers_names()[1:])
@effort(4, 40)
@given(data=st.data())
def test_transformers_late_in_a_long_run(name, data):
    get_scheduler = pytest.importorskip("transformers").get_scheduler
    warmup, span, options = data.draw(transformers_cases(name, long_lengths))
    total = warmup + span
    steps = late_steps([warmup, total, total - options.get("num_decay_steps", 0)])
    scheduler = get_scheduler(name, torch_optimizer(LR), warmup, total, options)
    expected = np.array([jump_to(scheduler, step) for step in steps])
    shortest = min(span, options.get("num_decay_steps", span)) / (1 + options.get("num_cycles", 1))
    schedule = schedules.from_transformers(name, LR, warmup, total, **options)
    assert_right_to_own_size(schedule, steps, expected, shortest)


waits = st.integers(0, 3) | st.sampled_from([0.5, 1.5, 2**63 - 1, math.inf])
plateau_options = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["min", "max"]),
        "factor": numbers(0.01, 0.999, 0.0),
        "patience": waits,
        # Eighths and these thresholds are exact in float32, so both sides see the same ties.
        "threshold": st.sampled_from([0.0, 2.0**-13, 0.125, 1.0, 2.0, -0.25]),
        "threshold_mode": st.sampled_from(["rel", "abs"]),
        "cooldown": waits,
        "min_lr": rates,
        "eps": st.sampled_from([0.0, 1e-8, 1.1e-3]),
    }
)
metrics = st.integers(-16, 16).map(lambda n: n / 8) | st.sampled_from([math.nan, math.inf])


@effort(12, 100)
@given(plateau_options, st.lists(metrics, min_size=8, max_size=24))
@example({"factor": 0.9993, "patience": 0}, [1.0] * 300)
def test_plateau(options, values):
    scheduler = TORCH["reduce_lr_on_plateau"](torch_optimizer(LR), **options)
    plateau = schedules.reduce_lr_on_plateau(LR, **options)
    for value in values:
        scheduler.step(value)
        plateau = plateau.update(value)
        assert float(plateau.lr) == pytest.approx(scheduler.get_last_lr()[0], 2e-6, 1e-37)
        assert int(plateau.num_bad_epochs) == scheduler.num_bad_epochs


LINE = spec("linear_lr")
REFUSED = [
    (spec("exponential_lr", -0.5), "gamma must be at least 0"),
    (spec("cosine_annealing_lr", 9, -0.1), "eta_min must be at least 0"),
    (spec("cosine_annealing_lr", -1), "T_max must be above 0"),
    (spec("step_lr", -2), "step_size must be at least 0"),
    (spec("multi_step_lr", [-2]), "milestones must be at least 0"),
    (spec("linear_lr", total_iters=-1), "total_iters must be at least 0"),
    (spec("polynomial_lr", 99, -1.0), "power must be at least 0"),
    (spec("cyclic_lr", 0.0, 1.0, scale_mode="cycles"), "scale_mode must be one of"),
    (spec("sequential_lr", [LINE, LINE], [2.5]), "milestones must be a whole number"),
    (spec("sequential_lr", [LINE, LINE, LINE], [5, 2]), "rising steps"),
    (spec("chained_scheduler", [LINE, spec("cosine_annealing_lr", 9, 0.01)]), "not a product"),
]


@pytest.mark.parametrize(("case", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_torch_takes_and_we_refuse(case, message):
    expected, _ = run(lambda optimizer: theirs(optimizer, *case))
    assert len(expected) == STEPS
    with pytest.raises(ValueError, match=message):
        ours(*case)
