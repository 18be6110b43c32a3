import contextlib
import re
import sys

import jax
import numpy as np
import pytest

from parity_tests.helpers.bounds import BOUNDS, NOT_APPLICABLE
from parity_tests.helpers.harness import Device

with contextlib.suppress(ModuleNotFoundError):
    import hypothesis
    from hypothesis.internal.conjecture import providers

    hypothesis.settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=25
    )
    hypothesis.settings.load_profile("seeded")
    # It would also draw the numbers in the source that this worker happens to have imported.
    providers._get_local_constants = lambda: providers._local_constants


def pytest_ignore_collect(collection_path, config):
    """Helpers have no doctests, and looking for some would import torch where it is missing."""
    if collection_path.suffix == ".py" and not collection_path.name.startswith("test_"):
        return True
    # A run of the parity tests alone need not import the other tests' libraries.
    if collection_path.suffix == ".py" and config.getoption("markexpr") == "on_platform":
        return not re.search(r"\bdevice\b", collection_path.read_text(encoding="utf-8")) or None
    return None


@pytest.fixture
def device(request):
    """Where both sides of a parity test run, with float32 products in full precision."""
    device = Device.find(request.config.getoption("platform") or "cpu")
    convolutions = contextlib.nullcontext()
    if torch := sys.modules.get("torch"):
        torch.set_float32_matmul_precision("highest")
        # A context, since torch's own test utilities forbid setting cuDNN's flags for good.
        convolutions = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    with jax.default_device(device.jax), jax.default_matmul_precision("highest"), convolutions:
        yield device
    request.node.user_properties.append(("comparisons", device.comparisons))


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test in float32 without float64 at hand, as on a TPU, and again in float64."""
    if "device" in request.fixturenames:
        platform = (
            request.config.getoption("rehearse") or request.getfixturevalue("device").platform
        )
        if BOUNDS[request.param].on(platform) is None:
            pytest.skip(f"{NOT_APPLICABLE}: a {platform.upper()} has no {request.param}")
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)
