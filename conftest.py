"""Settings that the tests and the examples in docstrings share, and the choice of platform."""

import gc
import importlib.util
import os
import sys
import types
import unittest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from parity_tests.helpers import rehearsal
from parity_tests.helpers.bounds import PLATFORMS
from parity_tests.helpers.harness import AbsentPlatformError, Device
from parity_tests.helpers.order import most_telling_first
from parity_tests.helpers.rule_cases import OF_OTHER_LIBRARIES
from parity_tests.tools.report import Recorder

jax.config.update("jax_num_cpu_devices", 8)
# timm and transformers import torchvision, whose usual build fails in this module beside a torch
# without CUDA. It only serves operators that no test uses.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
# torch's optimizer database imports expecttest, only for the base of a class that no test uses.
if importlib.util.find_spec("expecttest") is None:
    sys.modules["expecttest"] = types.ModuleType("expecttest")
    sys.modules["expecttest"].TestCase = unittest.TestCase

ROOT = Path(__file__).parent
# These import torch, transformers or Lightning as they load, and have no examples to run.
collect_ignore = ["functrain/models/rounding.py"]
collect_ignore_glob = ["functrain/models/_torch/*", "functrain/_take_over/*"]
# Small programs compile in under a third of the time. XLA's passes are the same, but not the last
# bit of a result.
UNOPTIMIZED_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"


def pytest_addoption(parser):
    parser.addoption(
        "--unoptimized",
        action="store_true",
        help="compile quickly to slow machine code, and leave out the tests marked `optimized`",
    )
    parser.addoption("--platform", choices=PLATFORMS, help="where parity tests run (default: cpu)")
    parser.addoption(
        "--rehearse",
        choices=rehearsal.PLATFORMS,
        help="on the CPU, take this platform's code paths and make errors as large as its own",
    )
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
    if config.getoption("unoptimized"):
        os.environ["XLA_FLAGS"] += f" {UNOPTIMIZED_FLAGS}"
    # Child processes stay off the accelerator, and find a checkout that is not installed.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    # The CPU comes first, so tests without the `device` fixture have its eight devices everywhere.
    backends = {"cpu": "cpu", "gpu": "cpu,cuda", "tpu": "cpu,tpu"}
    jax.config.update("jax_platforms", backends[platform])
    if rehearsed := config.getoption("rehearse"):
        if platform != "cpu":
            raise pytest.UsageError("--rehearse runs on the CPU: leave out --platform")
        rehearsal.begin(rehearsed)

    if asked or folder:
        try:
            device = Device.find(platform)
        except AbsentPlatformError as error:
            raise pytest.UsageError(str(error)) from None
        if not hasattr(config, "workerinput"):  # xdist's workers send their results here
            config.pluginmanager.register(
                Recorder(config, device, folder or ROOT / "out" / "reports")
            )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that never die. Keep the garbage collector off them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def is_slow_case(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    of_another_library = str(parameters.get("name")) in OF_OTHER_LIBRARIES
    if of_another_library and not item.get_closest_marker("quick_for_every_rule"):
        return True
    if marker := item.get_closest_marker("slow_unless"):
        parameter, quick_values = marker.args
        return parameters[parameter] not in quick_values
    return False


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_slow_case(item):
            item.add_marker("slow")
        if "device" in getattr(item, "fixturenames", ()):
            item.add_marker("on_platform")
            item.add_marker("optimized")
            item.user_properties.append(("comparisons", []))
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("optimized")
    if config.getoption("markexpr") == "on_platform":
        items[:] = most_telling_first(items)
    if config.getoption("unoptimized"):
        left_out = [item for item in items if item.get_closest_marker("optimized")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("optimized")]


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, pytest=pytest)
