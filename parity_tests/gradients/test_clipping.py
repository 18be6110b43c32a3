"""Norms and clipping: against live torch where it is installed, then known cases and purity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import gradients
from functrain.gradients import PercentileClip
from parity_tests.helpers.harness import gradient_stream
from parity_tests.helpers.scanning import scanned, series, stacked

SHAPES = {"weight": (4, 3), "bias": (4,), "gain": ()}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def holders(device, grads):
    """Tensors whose `.grad` are `grads`."""
    params = {name: device.tensor(grad) for name, grad in grads.items()}
    for param in params.values():
        param.grad = param.clone()
    return params


def grads_of(device, params):
    return device.fetch_torch({name: param.grad for name, param in params.items()})


def assert_close(device, ours, theirs, dtype):
    def size(step, leaf):
        return np.abs(theirs[step][leaf]).max()

    device.assert_within(ours, theirs, dtype.name, size)


@pytest.mark.parametrize("norm_type", [2.0, 1, 3.5, "inf"])
def test_clip_grad_norm_matches_torch(torch, device, dtype, norm_type):
    # Small enough for the 1e-6 that torch adds to the norm to matter.
    stream = [jax.tree.map(lambda g: g / 1000, s) for s in gradient_stream(SHAPES, dtype, 20)]
    theirs, norms = [], []
    for grads in stream:
        params = holders(device, grads)
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 0.002, norm_type)
        theirs.append(grads_of(device, params))
        norms.append(device.fetch_torch({"norm": norm}))

    def step(_, grads):
        clipped, norm = gradients.clip_grad_norm(grads, 0.002, norm_type)
        return None, {"grads": clipped, "norm": norm}

    ours = scanned(device, step, None, stacked(stream))
    assert_close(device, ours["grads"], theirs, dtype)
    assert_close(device, ours["norm"], norms, dtype)
    assert 0 < (series(norms) > 0.002).mean() < 1


@pytest.mark.parametrize("norm_type", [2.0, np.inf])
@pytest.mark.parametrize("value", [np.inf, np.nan, 0.0])
def test_clipping_odd_values_matches_torch(torch, device, value, norm_type):
    grads = {"a": np.array([value, 0], np.float32), "b": np.array([value != 0], np.float32)}
    params = holders(device, grads)
    expected = torch.nn.utils.clip_grad_norm_(params.values(), 1.0, norm_type)
    clipped, norm = gradients.clip_grad_norm(device.put(grads), 1.0, norm_type)
    np.testing.assert_equal(device.fetch(clipped), grads_of(device, params))
    np.testing.assert_equal(float(norm), float(expected))


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_clip_grad_value_matches_torch(torch, device, name):
    grads = {"w": np.array([-np.inf, -3, -0.3, -0.0, 0.1, 0.3, 7], jnp.dtype(name))}
    params = holders(device, grads)
    torch.nn.utils.clip_grad_value_(params.values(), 0.3)
    ours = gradients.clip_grad_value(device.put(grads), 0.3)
    device.assert_same_bits([device.fetch(ours)], [grads_of(device, params)])


@pytest.mark.parametrize("value", [1.0, 3e38, np.inf, -np.inf, np.nan])
def test_all_finite_decides_as_grad_scaler_does(torch, device, value):
    """3e38 is finite although its square is not."""
    grads = {"a": np.ones(2, np.float32), "b": np.array([1, value], np.float32)}
    scaler = torch.amp.GradScaler(device.torch, init_scale=1.0)
    scaler.scale(device.tensor(np.float32(1)))
    scaler.unscale_(torch.optim.SGD(holders(device, grads).values()))
    scaler.update()
    ours = device.fetch({"finite": jax.jit(gradients.all_finite)(device.put(grads))})
    assert ours["finite"] == (scaler.get_scale() == 1)


@pytest.mark.parametrize(("percentile", "window"), [(95, 100), (50, 4), (0, 3), (100, 1)])
def test_percentile_clip_matches_numpy(torch, device, dtype, percentile, window):
    from parity_tests.reference.masters import PercentileClipper

    norms = (np.random.default_rng(0).lognormal(size=250) * np.geomspace(2, 0.01, 250)).astype(
        dtype
    )
    norms[[0, 50, 200]] = np.inf, np.nan, np.inf
    clipper, theirs = PercentileClipper(2.0, percentile, window), []
    for norm in norms:
        theirs.append({"threshold": clipper.threshold})
        clipper(holders(device, {"w": norm}).values())

    clip = PercentileClip(2.0, percentile=percentile, window=window)
    ours = scanned(device, lambda c, n: (c.update(n), {"threshold": c.threshold}), clip, norms)
    assert_close(device, ours["threshold"], theirs, dtype)
    assert 0 < (series(theirs) < 2).mean() < 1


CASES = {
    "eps-in-the-norm": ("float32", [0.012, 0.016], 0.01, [0.0059997, 0.0079996], 0.02),
    "fp16-squares-overflow": ("float16", [300, 400], 1.0, [0.6, 0.8], 500),
    "fp16-norm-overflows": ("float16", [48000, 64000], 1.0, [0.6, 0.8], 80000),
    "no-limit": ("bfloat16", [3, 4], np.inf, [3, 4], 5),
}


@pytest.mark.parametrize(("name", "grad", "limit", "expected", "norm"), CASES.values(), ids=CASES)
def test_known_cases(name, grad, limit, expected, norm):
    clipped, found = gradients.clip_grad_norm(jnp.array(grad, name), limit)
    assert (clipped.dtype, found.dtype) == (name, np.float32)
    np.testing.assert_allclose(np.float32(clipped), np.array(expected, name).astype("f4"), 1e-6)
    assert float(found) == pytest.approx(norm)


def test_leaves_without_a_gradient_are_passed_over():
    grads = {"w": jnp.array([3.0, 4.0]), "none": None, "count": 9, "empty": jnp.zeros(0)}
    for clipped in (gradients.clip_grad_norm(grads, 1)[0], gradients.clip_grad_value(grads, 1)):
        assert (clipped["none"], clipped["count"]) == (None, 9)
    assert [float(gradients.total_norm(grads, p)) for p in (1, 2, np.inf)] == [7, 5, 4]
    assert float(gradients.total_norm({"none": None})) == 0
    assert gradients.all_finite({"none": None})


def test_limits_may_be_traced_and_gradients_mapped_and_donated():
    def both(grads, limit):
        return gradients.clip_grad_value(gradients.clip_grad_norm(grads, limit)[0], limit * 0.7)

    mapped = jax.jit(jax.vmap(both), donate_argnums=0)
    clipped = mapped(jnp.array([[3.0, 4.0], [3.0, 4.0]]), jnp.array([1.0, 10.0]))
    np.testing.assert_allclose(clipped, [[0.6, 0.7], [3, 4]], rtol=1e-6)


def test_percentile_clip_can_be_mapped_and_donated():
    update = jax.jit(jax.vmap(PercentileClip.update), donate_argnums=0)
    clips = jax.vmap(lambda: PercentileClip(10.0, percentile=50, window=2), axis_size=2)()
    for norms in ([1.0, np.inf], [3.0, 3.0]):
        clips = update(clips, np.float32(norms))
    assert jax.vmap(lambda clip: clip.threshold)(clips).tolist() == [2, 10]


W = {"w": np.ones(2, np.float32)}
BAD = {
    "max_norm .*-1": lambda: gradients.clip_grad_norm(W, -1),
    "max_norm .*nan": lambda: gradients.clip_grad_norm(W, np.nan),
    "max_norm .*None": lambda: PercentileClip(None),
    "norm_type .*0": lambda: gradients.clip_grad_norm(W, 1, norm_type=0),
    "norm_type .*'l2'": lambda: gradients.total_norm(W, "l2"),
    "clip_value .*-1": lambda: gradients.clip_grad_value(W, -1),
    "percentile .*101": lambda: PercentileClip(percentile=101),
    "window .*0": lambda: PercentileClip(window=0),
    "'w' is complex": lambda: gradients.total_norm({"w": np.ones(2, np.complex64)}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        BAD[message]()
