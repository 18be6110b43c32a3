"""Settings that the tests and the examples in docstrings share, and the choice of platform."""

import os
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from parity_tests.helpers.bounds import PLATFORMS
from parity_tests.helpers.harness import AbsentPlatformError, Device
from parity_tests.tools.report import Recorder

jax.config.update("jax_num_cpu_devices", 8)
# timm and transformers import torchvision, whose usual build fails in this module beside a torch
# without CUDA. It only serves operators that no test uses.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")

ROOT = Path(__file__).parent
# The long sweeps, which `make test-slow` runs so that `make test` stays under ten minutes.
SLOW = {
    "test_correct_ports",
    "test_hosts",
    "test_mistakes",
    "test_notebooks",
    "test_optim_db",
    "test_rules_in_wrappers",
}


def pytest_addoption(parser):
    parser.addoption("--platform", choices=PLATFORMS, help="where parity tests run (default: cpu)")
    parser.addoption(
        "--report",
        type=Path,
        metavar="FOLDER",
        help="where to write the parity report (default: out/reports, if --platform is given)",
    )


def pytest_configure(config):
    asked, folder = config.getoption("platform"), config.getoption("report")
    platform = asked or "cpu"
    if platform == "tpu" and config.getoption("numprocesses", None):
        raise pytest.UsageError("one process holds a TPU at a time: leave out -n")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the GPU
    os.environ["MPLBACKEND"] = "agg"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tiny tensors, torch's threads only spin
    # Splitting a tiny program among threads costs more than it saves. The numbers stay the same.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
    # Child processes stay off the accelerator, and find a checkout that is not installed.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    # The CPU comes first, so tests without the `device` fixture have its eight devices everywhere.
    backends = {"cpu": "cpu", "gpu": "cpu,cuda", "tpu": "cpu,tpu"}
    jax.config.update("jax_platforms", backends[platform])

    if asked or folder:
        try:
            device = Device.find(platform)
        except AbsentPlatformError as error:
            raise pytest.UsageError(str(error)) from None
        if not hasattr(config, "workerinput"):  # xdist's workers send their results here
            config.pluginmanager.register(Recorder(device, folder or ROOT / "out" / "reports"))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in SLOW:
            item.add_marker("slow")
        if "device" in getattr(item, "fixturenames", ()):
            item.add_marker("on_platform")
            item.user_properties.append(("comparisons", []))


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np)
