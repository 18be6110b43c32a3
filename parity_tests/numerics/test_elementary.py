"""The forms that only a GPU or a TPU takes, run on the CPU and compared with numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain._core import elementary

EDGES = np.array([0, 2.0**-126, 0.3, 1, 2.0**126, 3e38, np.inf, np.nan], np.float32)


def without_subnormals(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, 0, values)


def test_the_reciprocal_of_every_significand_is_rounded_correctly():
    significands = (np.arange(2**23, dtype=np.uint32) | 0x3F800000).view(np.float32)
    exponents = np.ldexp(np.float32([[1], [1.7]]), np.arange(-126, 128)).ravel()
    values = np.concatenate([significands, exponents, EDGES, -EDGES])
    with np.errstate(divide="ignore"):
        expected = without_subnormals(1 / values)
    np.testing.assert_array_equal(jax.jit(elementary._by_long_division)(values), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ldexp_is_exact(dtype):
    values = np.concatenate([EDGES, -EDGES]).astype(dtype)[:, None]
    exponents = np.arange(-2200, 2200, dtype=np.int32)
    with jax.enable_x64(dtype == np.float64), np.errstate(over="ignore"):
        expected = without_subnormals(np.ldexp(values, exponents))
        np.testing.assert_array_equal(elementary.ldexp(values, exponents), expected)


def test_a_tpu_s_power(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda tpu, default: tpu())
    bases = np.float32([-2, 0, 1e-6, 0.3, 1, 7, 1e6, np.inf, np.nan])[:, None]
    exponents = np.float32([-0.8, 0, 1e-30, 0.5, 3, np.inf])
    with np.errstate(all="ignore"):
        expected = bases.astype(np.float64) ** exponents
    ours = elementary._power.__wrapped__(jnp.asarray(bases), exponents)
    np.testing.assert_allclose(ours, expected, rtol=5e-6)
