"""Seeding."""

import random
import sys

import jax
import numpy as np

from functrain._core import checks


def seed_everything(seed: int) -> jax.Array:
    """Seed Python, numpy and, if it is already imported, torch. Returns a JAX key for `seed`.

    Args:
        seed: A whole number from 0 to 2**32 - 1.

    >>> key = seed_everything(0)
    """
    seed = checks.integer("seed", seed)
    checks.number("seed", seed, below=2**32)
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(seed)  # covers every accelerator too
    return jax.random.key(seed)
