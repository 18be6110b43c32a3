"""Generated arguments, shapes, gradients and stacks of wrappers, against PyTorch."""

import inspect
import math
from dataclasses import dataclass

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("hypothesis")

from hypothesis import given
from hypothesis import strategies as st

from functrain import optim
from parity_tests.helpers.bounds import BOUNDS
from parity_tests.helpers.generated import IS_DEEP, effort
from parity_tests.helpers.harness import ParityError, random_weights
from parity_tests.helpers.optimizer_arguments import options_of
from parity_tests.helpers.rule_cases import ROWS, SOME_OPTIMIZERS
from parity_tests.helpers.torch_rules import INSTALLED, TORCH
from parity_tests.helpers.wrapper_stacks import Rule, rules, stacks

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]

STEPS = 10
ROUNDINGS = 100  # how far torch may move after a nudge, in units of the dtype's epsilon
LEAVES = ("c", "a", "b")  # not sorted, so that a match by position fails
# Each operation compiles once for each shape and dtype, so the quick form has few.
SHAPES = [(2, 3), (), (0, 3), (1, 1), (3, 1, 2, 2, 1)] if IS_DEEP else [(2, 3), (), (0, 3)]
DTYPES = ["float64", "float32"] if IS_DEEP else ["float64"]
# Sizes of a gradient, of which None is a missing one.
SIZES = [1.0, None, 0.0, 1e-3, 1e-8, 1e3, 1e8]
NOT_FINITE = [math.nan, math.inf]
EXTREME = {"float64": [1e-100, 1e100], "float32": [1e-14, 1e14]}
SQUARE_UNDERFLOWS = {"float64": 1e-200, "float32": 1e-30}
SQUARE_OVERFLOWS = {"float64": 1e200, "float32": 1e30}


@dataclass
class Problem:
    shapes: list
    sizes: list  # for each leaf, the sizes among which each step chooses
    seed: int

    def inputs(self, dtype):
        shapes = dict(zip(LEAVES, self.shapes, strict=True))
        rng, stream = np.random.default_rng(self.seed), []
        for _ in range(STEPS):
            grads = {}
            for (name, shape), sizes in zip(shapes.items(), self.sizes, strict=True):
                grads[name] = gradient(rng, shape, sizes[rng.integers(len(sizes))])
            stream.append(grads)
        stream = jax.tree.map(lambda grad: grad.astype(dtype), stream)
        return random_weights(shapes, dtype, self.seed), stream


def gradient(rng, shape, size):
    if size is None:
        return None
    values = np.array(rng.normal(0.5, 1, shape))
    if not math.isfinite(size):
        values.flat[:1] = size
        return values
    return np.where(rng.random(shape) < 0.1, 0, size * values)


def problems(name, unusual_sizes, shapes=SHAPES):
    if name == "muon":
        shapes = [shape for shape in shapes if len(shape) == 2]
    elif name == "sparse_adam":
        shapes = [shape for shape in shapes if shape]  # a scalar has no rows
    some_sizes = st.lists(st.sampled_from(SIZES + unusual_sizes), max_size=3)
    sizes = some_sizes.map(lambda sizes: [1.0, 1.0, *sizes]) | some_sizes.filter(bool)
    return st.builds(
        Problem,
        st.lists(st.sampled_from(shapes), min_size=len(LEAVES), max_size=len(LEAVES)),
        st.lists(sizes, min_size=len(LEAVES), max_size=len(LEAVES)),
        st.integers(0, 1000),
    )


@pytest.fixture
def torch_default(dtype):
    """`dtype` as torch's default, or NAdam and ASGD would keep their scalars in float32."""
    torch.set_default_dtype(getattr(torch, dtype.name))
    yield
    torch.set_default_dtype(torch.float32)


def run_ours(device, stack, start, stream, compiled):
    opt, params, run = stack.ours(), device.put(start), []
    with jax.disable_jit(not compiled):
        state, step = opt.init(params), jax.jit(opt.step)
        for grads in stream:
            if compiled:  # None would compile again for each set of missing gradients
                active = {name: np.array(grad is not None) for name, grad in grads.items()}
                unused = {name: np.full_like(start[name], np.nan) for name in start}
                present = {name: grad for name, grad in grads.items() if grad is not None}
                params, state = step(unused | present, state, params, active=active)
            else:
                params, state = step(device.put(grads), state, params)
            run.append(device.fetch_named(params))
        params, state = jax.jit(opt.flush)(state, params)
    return [*run, device.fetch_named(params)]


def run_torch(device, stack, start, stream):
    params = {name: torch.nn.Parameter(device.tensor(value)) for name, value in start.items()}
    loop, run = stack.theirs(params), []
    for grads in stream:
        trained = [name for name in grads if grads[name] is not None and name not in loop.frozen()]
        loop.step({name: device.tensor(grads[name]) for name in trained}, False, False)
        run.append(device.fetch_torch(params))
    loop.flush()
    return [*run, device.fetch_torch(params)]


def nudged(arrays, seed, units=4):
    """`arrays`, each element changed by up to `units` times its dtype's epsilon."""
    rng = np.random.default_rng(seed)

    def nudge(array):
        change = np.finfo(array.dtype).eps * rng.integers(-units, units + 1, array.shape)
        return np.asarray(array * (1 + change), array.dtype)

    return jax.tree.map(nudge, arrays)


def errors(run, expected, start):
    """By leaf, each element's error at each step, as a share of its largest size so far.

    NaN and the infinities count as one value: the run has diverged.
    """
    shares = {}
    for name, first in start.items():
        found, right = (np.array([step[name] for step in steps]) for steps in (run, expected))
        size = np.fmax(np.abs(first), np.fmax.accumulate(np.abs(right)))
        both_diverged = ~np.isfinite(found) & ~np.isfinite(right)
        with np.errstate(invalid="ignore", over="ignore"):
            share = np.where(both_diverged, 0, np.abs(found - right) / size)
        shares[name] = np.where(np.isnan(share), np.inf, share)
    return shares


def bound_for(name, dtype):
    if name == "radam" and dtype == "float64":
        return "generated float64 RAdam"
    return f"generated {dtype}"


def assert_agrees(device, dtype, name, stack, problem, compiled=False, torch_stack=None):
    start, stream = problem.inputs(dtype)
    torch_stack = torch_stack or stack
    theirs = run_torch(device, torch_stack, start, stream)
    shares = errors(run_ours(device, stack, start, stream, compiled), theirs, start)

    # Some arguments make rounding decide the result, as in centred RMSprop with alpha 0. An
    # element counts for as long as torch agrees with itself after a nudge to its inputs.
    rounding = ROUNDINGS * np.finfo(dtype).eps
    for seed in range(8):
        if all((share <= rounding).all() for share in shares.values()):
            break
        again = run_torch(device, torch_stack, *nudged((start, stream), seed))
        for leaf, own_error in errors(again, theirs, start).items():
            shares[leaf][np.maximum.accumulate(own_error) > rounding] = 0

    # The sign of a square's rounding error may decide whether torch's root is NaN. Near a power of
    # two only a wider nudge flips it. That moves every result, so here only divergence counts.
    for seed in range(16):
        if all(np.isfinite(share).all() for share in shares.values()):
            break
        again = run_torch(device, torch_stack, *nudged((start, stream), seed, units=4096))
        for leaf in start:
            pairs = zip(again, theirs, strict=True)
            flipped = [np.isfinite(a[leaf]) != np.isfinite(b[leaf]) for a, b in pairs]
            shares[leaf][np.logical_or.accumulate(flipped)] = 0

    found = [{leaf: shares[leaf][step] for leaf in start} for step in range(len(theirs))]
    zeros = jax.tree.map(np.zeros_like, found)
    device.assert_within(found, zeros, bound_for(name, dtype), lambda step, leaf: 1)


@pytest.mark.parametrize("name", TORCH)
def test_every_option_is_generated(name):
    options = set(inspect.signature(getattr(optim, name)).parameters)
    assert set(ROWS[name].ranges) == options - {"lr", "no_decay", "mapping", "max_lr_snapshot"}


@pytest.mark.parametrize("name", TORCH)
@effort(15, 50)
@given(data=st.data())
def test_we_take_the_arguments_that_torch_takes(name, data):
    options = data.draw(options_of(name))
    TORCH[name]([torch.zeros(2, 2)], **options)
    getattr(optim, name)(**options)


def rule_problems(name, dtype):
    sizes = EXTREME[dtype.name] + NOT_FINITE
    if name != "rprop":  # torch compares signs by a product, and loses one that underflows
        sizes.append(SQUARE_UNDERFLOWS[dtype.name])
    # Whether torch overflows in these two depends on its kernel: a norm of one element does not,
    # and nor does a fused multiply-add.
    if name not in ("muon", "rmsprop"):
        sizes.append(SQUARE_OVERFLOWS[dtype.name])
    return problems(name, sizes, SHAPES if dtype == "float64" else SHAPES[:1])


@pytest.mark.slow_unless("name", SOME_OPTIMIZERS)
@pytest.mark.usefixtures("torch_default")
@pytest.mark.parametrize("dtype", DTYPES, indirect=True)
@pytest.mark.parametrize("name", TORCH)
@effort(5, 7)
@given(data=st.data())
def test_rule(device, dtype, name, data):
    rule, problem = data.draw(rules(name, set(LEAVES))), data.draw(rule_problems(name, dtype))
    assert_agrees(device, dtype, name, rule, problem)


@st.composite
def wrapped_rules(draw):
    name = draw(st.sampled_from(INSTALLED))
    stack = draw(stacks(name, set(LEAVES), depth=draw(st.sampled_from([3, 2, 4, 1, 5]))))
    return name, stack, draw(problems(name, NOT_FINITE * 2))


@pytest.mark.usefixtures("torch_default")
@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
@effort(25, 60)
@given(case=wrapped_rules())
def test_stack_of_wrappers(device, dtype, case):
    assert_agrees(device, dtype, *case)


@pytest.mark.usefixtures("torch_default")
@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
@effort(3, 8)
@given(case=wrapped_rules())
def test_compiled_stack_of_wrappers(device, dtype, case):
    assert_agrees(device, dtype, *case, compiled=True)


@pytest.mark.usefixtures("torch_default")
@pytest.mark.parametrize("dtype", DTYPES, indirect=True)
@pytest.mark.parametrize("name", ["adam", "radam"])
def test_a_slightly_wrong_rate_is_caught(device, dtype, name):
    """Leaving out the elements that rounding decides must not hide a mistake."""
    wrong_by = 100 * BOUNDS[bound_for(name, dtype)].cpu
    ours, theirs = (Rule(name, {"lr": lr}, None, set(), False) for lr in (0.1 + wrong_by, 0.1))
    problem = Problem([(2, 3)] * len(LEAVES), [[1.0]] * len(LEAVES), seed=0)
    with pytest.raises(ParityError):
        assert_agrees(device, dtype, name, ours, problem, torch_stack=theirs)


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
def test_a_variance_of_0_may_be_nan_in_torch(device, dtype):
    """The first gradient of `b` is near a power of two, and its square rounds down."""
    options = {"lr": 1.0, "alpha": 0.0, "eps": 1.0, "weight_decay": 1.0, "centered": True}
    problem = Problem([(2, 3)] * len(LEAVES), [[1.0, 1.0]] * len(LEAVES), seed=1)
    assert_agrees(device, dtype, "rmsprop", Rule("rmsprop", options, None, set(), False), problem)


@pytest.mark.parametrize("dtype", ["float64"], indirect=True)
@pytest.mark.parametrize("rates", [(0.1, 1e308), (1e308, 0.1)], ids=["torch", "ours"])
def test_divergence_on_one_side_is_caught(device, dtype, rates):
    ours, theirs = (Rule("sgd", {"lr": lr}, None, set(), False) for lr in rates)
    problem = Problem([(2, 3)] * len(LEAVES), [[1e8]] * len(LEAVES), seed=0)
    with pytest.raises(ParityError, match="error inf"):
        assert_agrees(device, dtype, "sgd", ours, problem, torch_stack=theirs)
