import hypothesis
import jax
import numpy as np
import pytest

from parity_tests.harness import Device

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def device():
    """Where both sides of a parity test run."""
    device = Device("cpu", jax.devices("cpu")[0], "cpu")
    with jax.default_device(device.jax), jax.default_matmul_precision("highest"):
        yield device


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test in float32 without float64 at hand, as on a TPU, and again in float64."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)
