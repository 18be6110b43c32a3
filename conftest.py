"""Settings that the tests and the examples in docstrings share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np)
