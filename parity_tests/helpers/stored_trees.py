"""Trees to save, and a comparison that tells apart all that a checkpoint must keep."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np

from functrain import precision
from parity_tests.checkpoint.trees import Pair


def version_1():
    """What version_1.safetensors holds. Neither that file nor this tree may ever change."""
    return {
        "transposed": np.arange(6).reshape(2, 3).T,
        "half": jnp.array([1, -0.0, 1e30, np.nan], jnp.bfloat16),
        "eighth": jnp.array([0.5, -2], jnp.float8_e4m3fn),
        "wide": [np.array([1 + 2.0**-40]), np.int64(2**40), np.array([1j])],
        "nibbles": jnp.array([-8, 7], jnp.int4),
        "empty": (jnp.zeros((0, 3)), (), {}, []),
        "weak": jnp.asarray(2.0),
        "pair": Pair(jnp.array([True, False]), None),
        "numbered": {3: "é", 1: 2**70},
        "ordered": OrderedDict(z=True, a=float("inf"), b=b"\x00", c=-0.0),
        "keys": (jax.random.key(7), jax.random.key(1, impl="rbg"), jax.random.PRNGKey(2)),
        "scale": precision.DynamicScale(8.0, growth_interval=3),
    }


def fingerprint(leaf):
    if isinstance(leaf, jax.Array):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        bits = np.array(jax.random.key_data(leaf) if is_key else leaf).tobytes()
        return jax.typeof(leaf), leaf.committed, bits
    if isinstance(leaf, np.ndarray | np.generic):
        return type(leaf), leaf.dtype, leaf.shape, leaf.tobytes()
    return type(leaf), repr(leaf)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert fingerprint(a) == fingerprint(b)
