"""The choice of platform, and the report of a run."""

import importlib.util
import json
import pkgutil
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from parity_tests.helpers.bounds import BOUNDS
from parity_tests.helpers.harness import Device
from parity_tests.helpers.pages import ROOT
from parity_tests.tools import accelerator, report

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

SAMPLE = """
import numpy as np
import pytest

from parity_tests.reference.sample import Rewritten, rewritten

def compare(device, value, bound="float32"):
    device.assert_within([{"w": value}], [{"w": 0.0}], bound, lambda step, leaf: 1)

def test_close(device, dtype):
    compare(device, 1e-12, dtype.name)
    compare(device, 1e-13, dtype.name)

def test_rewritten_function(device):
    compare(device, rewritten())

def test_rewritten_class(device):
    compare(device, Rewritten().value())

def test_live_after_a_rewrite(device):
    compare(device, 0.0)

def test_skipped(device):
    pytest.skip("not today")

def test_nan(device):
    compare(device, np.nan)

def test_planted(device):
    with pytest.raises(AssertionError):
        compare(device, 1.0)

def test_not_parity():
    pass
"""
# A new file in reference/, which declares nothing.
REWRITE = """
def rewritten():
    return 0.0

class Rewritten:
    def value(self):
        return 0.0
"""
KILLED = """
import os
import signal

import pytest

@pytest.mark.parametrize("size", [1, 2, 3])
def test_sweep(device, size):
    device.assert_within([{"w": size * 1e-6}], [{"w": 0.0}], "float32", lambda step, leaf: 1)

def test_killed(device):
    os.kill(os.getpid(), signal.SIGKILL)
"""
REHEARSED = """
import jax
import jax.numpy as jnp
import numpy as np

def test_errors(device, dtype):
    x = np.linspace(0.1, 0.9, 50, dtype=dtype)
    assert (abs(jnp.expm1(x) / np.expm1(x) - 1) > 1e-4).all()
    assert (abs(jnp.log(x) / np.log(x) - 1) > 2e-4).all()
    assert jax.lax.platform_dependent(cpu=lambda: 0, tpu=lambda: 1) == 1
"""
INEXACT_CASES = [
    "optim/test_parity.py::test_options[float32-radam-lr=0.01,betas=(0.9, 0.9999)]",
    "precision/test_torch_parity.py::test_dynamic_scale[factors-that-float32-lacks]",
    "schedules/test_torch_parity.py::test_every_step[4-exponential_lr]",
    "schedules/test_torch_parity.py::test_every_step[15-polynomial_lr]",
]
# Gives the CPU a TPU's name, to reach what the fixtures and the report do for one.
RENAMED = """
from parity_tests.helpers.harness import Device
Device.find = classmethod(lambda cls, _: cls("tpu", jax.devices("cpu")[0], "cpu"))
"""


@pytest.fixture
def checkout(tmp_path):
    """The harness and a few tests, to run in another process."""
    for folder in ("helpers", "reference", "tools"):
        shutil.copytree(ROOT / "parity_tests" / folder, tmp_path / "parity_tests" / folder)
    settings = ("conftest.py", "pyproject.toml", "parity_tests/conftest.py")
    for name in (*settings, "parity_tests/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "parity_tests" / "test_sample.py").write_text(SAMPLE)
    (tmp_path / "parity_tests" / "reference" / "sample.py").write_text(REWRITE)
    absent = "import pytest\npytest.importorskip('no_such_package')"
    (tmp_path / "parity_tests" / "test_optional.py").write_text(absent)
    return tmp_path


def run_pytest(checkout, *arguments):
    command = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_absent_platform_is_a_failure(checkout, platform):
    drivers = {"gpu": "jax_plugins", "tpu": "libtpu"}[platform]
    if (found := importlib.util.find_spec(drivers)) and (
        platform == "tpu" or any(pkgutil.iter_modules(found.submodule_search_locations))
    ):
        pytest.skip(f"{drivers} is installed, so a {platform} may be present")
    done = run_pytest(checkout, "--platform", platform)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"JAX finds no {platform}" in done.stderr
    assert not (checkout / "out").exists()


def test_an_output_on_another_platform_is_a_failure():
    cpu = jax.devices("cpu")[0]
    with pytest.raises(AssertionError, match="'w' is on"):
        Device("gpu", cpu, "cpu").fetch({"w": jax.device_put(np.ones(1), cpu)})


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_matmul_precision_is_pinned_on_both_sides(torch, device):
    """TF32 and bfloat16 passes both round 1 + 2^-12 to 1."""
    matrix, eye = np.full((256, 256), 1 + 2**-12, np.float32), np.eye(256, dtype=np.float32)
    product = jax.jit(lambda a, b: a @ b)
    ours = device.fetch({"y": product(*device.put((matrix, eye)))})
    theirs = device.fetch_torch({"y": device.tensor(matrix) @ device.tensor(eye)})
    device.assert_same_bits([ours, theirs], [{"y": matrix}] * 2)
    # A CPU keeps the digits anyway, so look at the settings too.
    assert "HIGHEST" in product.lower(matrix, eye).as_text()
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.allow_tf32


def test_report_from_two_workers(checkout):
    pytest.importorskip("xdist")
    done = run_pytest(checkout, "--platform", "cpu", "-n", "2")
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    folder = checkout / "out" / "reports"
    written = json.loads((folder / "cpu.json").read_text())
    assert written["versions"]["jax"] == jax.__version__
    assert written["passed_by_file"] == {"test_sample.py": {"live": 3, "rewrite": 2, "other": 1}}
    assert {name: (row["worst"], row["case"]) for name, row in written["worst"].items()} == {
        "float32": ("nan", "test_sample.py::test_nan"),
        "float64": (1e-12, "test_sample.py::test_close[float64]"),
    }
    assert list(written["not_passed"]) == [f"test_sample.py::test_{n}" for n in ("nan", "skipped")]
    text = (folder / "cpu.md").read_text()
    assert f"| float64 | 1e-12 | {BOUNDS['float64'].cpu:.2g} |" in text
    assert "| `test_sample.py::test_skipped` | skipped (not today) |" in text
    assert "no_such_package" in text
    assert "test_planted" not in text
    listing = (folder / "cpu-cases.md").read_text()
    assert "::test_rewritten_class` | passed | sample | float32 | 0 |" in listing
    assert "::test_planted` | passed |  |  |" in listing
    assert "compare(device, np.nan)" in listing, "the failure's traceback"
    table = report.platforms_table(folder)
    status = "1 failed, 6 passed, 1 skipped, modules left out: 1, the run failed"
    assert f"| CPU | [{status}](../reports/cpu.md) | 3 | 2 | 1 |" in table
    assert table.count("compiled, not run") == 2


def test_float64_is_not_applicable_on_a_tpu(checkout):
    with (checkout / "conftest.py").open("a") as conftest:
        conftest.write(RENAMED)
    done = run_pytest(checkout, "--report", "reports", "-k", "close")
    assert done.returncode == 0, done.stdout + done.stderr
    table = report.platforms_table(checkout / "reports")
    assert "| TPU | [1 not applicable, 1 passed, modules left out: 1, part of the suite]" in table
    assert {path.name for path in (checkout / "reports").iterdir()} == {"tpu.json", "tpu.md"}
    assert (checkout / "out" / "reports" / "tpu-cases.md").exists()


def run_accelerator(checkout, *arguments):
    command = [sys.executable, "-m", "parity_tests.tools.accelerator", "--only", "parity"]
    return subprocess.run([*command, *arguments], cwd=checkout, capture_output=True, text=True)


def test_a_run_that_is_killed_keeps_its_results(checkout):
    (checkout / "parity_tests" / "test_sample.py").write_text(KILLED)
    done = run_accelerator(checkout, "--platform", "cpu", "--workers", "1", "--out", "results")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "2 not run, 1 passed, 1 unfinished, the run was cut short" in done.stdout
    written = report.read("cpu", checkout / "results")
    assert written["worst"]["float32"]["worst"] == 1e-6
    assert written["not_passed"] == {"test_sample.py::test_killed": "unfinished"}
    assert written["not_run_by_file"] == {"test_sample.py": 2}
    listing = (checkout / "results" / "cpu-cases.md").read_text()
    assert "::test_sweep[2]` | not run |" in listing


def test_the_time_limit_stops_a_process_that_ignores_interrupts(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "SECONDS_TO_STOP", 0.5)
    stubborn = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    assert accelerator.run(["-c", stubborn], {}, tmp_path / "log", time.monotonic() + 1) is None


def test_benchmarks_that_fail_or_get_no_time_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "BENCHMARKS", ["no_such_benchmark"])
    options = accelerator.parse(["--platform", "cpu", f"--out={tmp_path}"])
    assert accelerator.run_benchmarks(options, time.monotonic())
    assert "Skipped: no time was left." in (tmp_path / "benchmarks.md").read_text()
    assert not accelerator.run_benchmarks(options, time.monotonic() + 600)
    assert "no_such_benchmark\n\nFailed." in (tmp_path / "benchmarks.md").read_text()


def test_a_rehearsal_makes_a_tpu_s_errors(checkout):
    (checkout / "parity_tests" / "test_sample.py").write_text(REHEARSED)
    done = run_pytest(checkout, "--rehearse", "tpu", "--report", "reports", "-m", "on_platform")
    assert done.returncode == 0, done.stdout + done.stderr
    assert report.read("cpu-as-tpu", checkout / "reports")["outcomes"]["passed"] == 1
    assert report.platforms_table(checkout / "reports").count("compiled, not run") == 2


def test_parity_holds_with_a_tpu_s_errors(torch, tmp_path):
    """Each of these cases fails with JAX's default expm1, division, ldexp or power."""
    cases = [f"parity_tests/{case}" for case in INEXACT_CASES]
    done = run_pytest(ROOT, "--rehearse", "tpu", f"--report={tmp_path}", *cases)
    assert done.returncode == 0, done.stdout + done.stderr
    written = report.read("cpu-as-tpu", tmp_path)
    assert written["outcomes"] == {"passed": len(cases)}
    assert written["passed_by_torch_device"]["cpu"] > 0


def test_no_bound_is_far_above_its_worst_error():
    """Generated tests are left out: their bounds are for the deep form, which no report has."""
    worst = report.read("cpu")["worst"]
    for name, bound in BOUNDS.items():
        if not name.startswith("generated"):
            assert bound.cpu / 10 <= float(worst[name]["worst"]) <= bound.cpu, name


def test_the_manual_s_tables_are_current():
    current = report.PAGE.read_text(encoding="utf-8") == report.page()
    assert current, "run python -m parity_tests.tools.report"
