"""Weights as they will be after some training, so that those at 0 or 1 hide no fault."""

import zlib

import jax.numpy as jnp
import numpy as np

from functrain._core.types import HostArray

_RELATIVE = 0.1


def disturbed(name: str, values: HostArray, seed: int = 0) -> HostArray:
    """`values` with noise that depends only on `name`, the shape and `seed`.

    Each element changes by about a tenth of itself, so signs stay and a variance stays positive.
    A weight that starts at or near 0 throughout, such as a bias, an adapter or a layer's scale,
    gets positive and negative values of a size that matters. Integers stay as they are.

    >>> bool(np.all(disturbed("bias", np.zeros(3, np.float32)) != 0))
    True
    """
    if not jnp.issubdtype(values.dtype, jnp.floating) or values.size == 0:
        return values
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    noise = generator.random(values.shape, np.float32) * 2 - 1
    usual = 0.3 / np.sqrt(np.prod(values.shape[1:]))
    if np.abs(values).max() < usual / 100 and not name.endswith("running_var"):
        return np.asarray(values + np.float32(usual) * noise, values.dtype)
    return np.asarray(values * (1 + 2 * _RELATIVE * noise), values.dtype)
