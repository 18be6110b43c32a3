"""Initializers against live torch by their extremes and moments, at the size of a real layer."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")
stats = pytest.importorskip("scipy.stats")
pytest.importorskip("hypothesis")

from hypothesis import given
from hypothesis import strategies as st

from functrain import init
from parity_tests.helpers.generated import effort

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

KEY = jax.random.key(0)
LAYER = (768, 512)
SAME = {"layout": "same"}


def assert_same_distribution(ours, theirs):
    """Moments agree within six standard errors, and extremes within the tails' own scale."""
    ours, theirs = (np.sort(np.asarray(values, np.float64), None) for values in (ours, theirs))
    rounding = 2e-7 * np.abs(theirs).max()
    centre, spread = theirs.mean(), theirs.std()
    assert abs(ours.mean() - centre) <= 6 * spread * math.sqrt(2 / ours.size) + rounding
    squares = (theirs - centre) ** 2
    standard_error = squares.std() * math.sqrt(2 / ours.size)
    assert abs(ours.var() - spread**2) <= 6 * standard_error + 2 * spread * rounding
    # From the 1,000th value to the 10th is 4.6 times the scale on which an extreme varies.
    for end, tenth, thousandth in ((0, 9, 999), (-1, -10, -1000)):
        tail = abs(theirs[tenth] - theirs[thousandth])
        assert abs(ours[end] - theirs[end]) <= 2.5 * tail + rounding


scales = st.floats(-6, 3).map(lambda exponent: 10**exponent)
offsets = st.floats(-3, 3).map(lambda x: round(x, 3))
kaiming = st.tuples(
    offsets,
    st.sampled_from(["fan_in", "fan_out"]),
    st.sampled_from(["leaky_relu", "relu", "tanh", "selu", "linear"]),
)


@st.composite
def intervals(draw):
    width = draw(scales)
    low = draw(offsets) * width
    return low, low + width


@st.composite
def truncations(draw):
    """Bounds near the mean, or a stretch of a tail short enough for torch's sampler to finish."""
    std, side = draw(scales), draw(st.sampled_from([1, -1]))
    mean = draw(offsets) * std
    near = st.tuples(
        st.sampled_from([-math.inf, -100, -2, 0, 0.4]), st.sampled_from([3, 100, math.inf])
    )
    starts = st.sampled_from([1, 1.99, 2, 6, 40])
    far = st.builds(lambda x, width: (x, x + width / x), starts, st.sampled_from([1e-3, 0.1, 2]))
    a, b = sorted(mean + side * std * bound for bound in draw(near | far))
    return mean, std, a, b


ARGUMENTS = {
    "uniform": (intervals(), {}),
    "normal": (st.builds(lambda std, x: (x * std, std), scales, offsets), {}),
    "xavier_uniform": (st.tuples(scales), SAME),
    "xavier_normal": (st.tuples(scales), SAME),
    "kaiming_uniform": (kaiming, SAME),
    "kaiming_normal": (kaiming, SAME),
    "orthogonal": (st.tuples(scales), SAME),
    "sparse": (st.tuples(st.floats(0, 0.9), scales), SAME),
}


def assert_like_torch(name, arguments, options, seed):
    torch.manual_seed(seed)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(LAYER), *arguments)
    ours = getattr(init, name)(*arguments, **options)(jax.random.key(seed), LAYER)
    assert_same_distribution(ours, theirs.numpy())


@pytest.mark.parametrize("name", ARGUMENTS)
@effort(2, 5)
@given(data=st.data(), seed=st.integers(0, 99))
def test_extremes_and_moments(name, data, seed):
    arguments, options = ARGUMENTS[name]
    assert_like_torch(name, data.draw(arguments), options, seed)


@pytest.mark.filterwarnings("ignore:mean is more than 2 std")
@effort(6, 35)
@given(truncations(), st.integers(0, 99))
def test_truncated_extremes_and_moments(arguments, seed):
    assert_like_torch("trunc_normal", arguments, {}, seed)


def test_one_stray_value_fails_the_comparison():
    ours, theirs = np.random.default_rng(0).normal(0, 0.02, (2, *LAYER))
    assert_same_distribution(ours, theirs)
    ours[0, 0] = -0.2
    with pytest.raises(AssertionError):
        assert_same_distribution(ours, theirs)


def test_no_weight_of_a_large_layer_lands_on_a_far_bound():
    largest = jnp.abs(init.trunc_normal(std=0.02)(KEY, (4096, 4096))).max()
    assert 0.1 < largest < 0.12


@pytest.mark.parametrize(
    ("a", "b"), [(6, 8), (-8, -6), (1.9, math.inf), (30, math.inf), (-math.inf, -4), (0, 1e-9)]
)
def test_tails_have_the_exact_distribution(a, b):
    """torch's sampler is slow on these, or never ends."""
    drawn = np.asarray(init.trunc_normal(0, 1, a, b)(KEY, LAYER), np.float64)
    assert a <= drawn.min() <= drawn.max() <= b
    assert stats.kstest(drawn[:40].ravel(), stats.truncnorm(a, b).cdf).pvalue > 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_rounding_crosses_no_bound(dtype):
    for initializer, low, high in [
        (init.trunc_normal(0, 1, -0.3, 0.1), -0.3, 0.1),
        (init.trunc_normal(0, 1e5, -math.inf, 1e9), -1e6, 1e6),
        (init.uniform(-0.3, 0.1), -0.3, 0.1),
        (init.default_kernel(), -(768**-0.5), 768**-0.5),
    ]:
        drawn = initializer(KEY, LAYER, dtype)
        assert drawn.dtype == dtype
        values = np.asarray(drawn, np.float64)
        assert low <= values.min() < values.max() <= high


def test_a_sweep_of_deviations_may_reach_into_a_tail():
    def mean(std):
        return init.trunc_normal(0, std, 6, 8)(KEY, (4096,)).mean()

    np.testing.assert_allclose(jax.vmap(mean)(jnp.array([1.0, 100.0])), [6.16, 7], atol=0.03)


@pytest.mark.parametrize("name", ["trunc_normal", "orthogonal", "kaiming_uniform", "xavier_normal"])
def test_an_empty_weight(name):
    assert getattr(init, name)()(KEY, (0, 3)).shape == (0, 3)


@pytest.mark.parametrize("bounds", [(-2.0, 2.0), (0.5, 2.0)])
def test_trunc_normal_can_be_differentiated_by_its_deviation(bounds):
    def spread(std):
        return init.trunc_normal(0.0, std, *bounds)(jax.random.key(0), (1000,)).std()

    slope = float(spread(0.101) - spread(0.099)) / 0.002
    assert float(jax.grad(spread)(0.1)) == pytest.approx(slope, rel=0.05)
