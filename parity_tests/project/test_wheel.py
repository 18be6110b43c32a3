"""The wheel works outside the checkout, beside its declared dependencies and nothing else."""

import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from parity_tests.helpers.pages import ROOT, blocks


def run(*arguments, cwd):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def requirements(distribution, extra=""):
    listed = map(Requirement, distribution.requires or [])
    return [r for r in listed if r.marker is None or r.marker.evaluate({"extra": extra})]


def link_dependencies(distribution, site):
    """Link what pip would install for `distribution` from this environment, with no download."""
    pending, seen = requirements(distribution), set()
    while pending:
        requirement = pending.pop()
        found = metadata.distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in seen:
                seen.add(key)
                pending += requirements(found, extra)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A directory that holds the installed wheel and its dependencies."""
    pytest.importorskip("build.__main__")
    pytest.importorskip("setuptools", minversion="77")
    work = tmp_path_factory.mktemp("wheel")
    # From a copy, so that the build leaves nothing in the checkout and finds nothing stale there.
    shutil.copytree(ROOT / "functrain", work / "source" / "functrain")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, work / "source")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source", cwd=work)
    (wheel,) = work.glob("dist/*.whl")
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel, cwd=work)
    link_dependencies(installed(work / "site"), work / "site")
    return work / "site"


def installed(site):
    (distribution,) = metadata.distributions(name="functrain", path=[str(site)])
    return distribution


def test_the_trainer_s_example_runs_with_the_run_time_dependencies_alone(site, tmp_path):
    script = f"""
import importlib.util, sys
sys.path.append({str(site)!r})
assert not any(map(importlib.util.find_spec, ["flax", "torch", "matplotlib", "equinox"]))
assert importlib.util.find_spec("functrain").origin.startswith({str(site)!r})
{blocks(ROOT / "docs" / "trainer.md")[0]}
print(state.skipped_steps)
"""
    # -I and -S hide the environment's own packages and the checkout.
    assert run("-I", "-S", "-c", script, cwd=tmp_path) == "1\n"


def test_wheel_holds_every_module_and_py_typed(site):
    def files(root):
        return {path.relative_to(root) for path in (root / "functrain").rglob("*.py")}

    assert files(site) == files(ROOT)
    assert (site / "functrain" / "py.typed").is_file()


def test_run_time_dependencies_are_five_with_lower_bounds(site):
    needed = requirements(installed(site))
    assert {r.name for r in needed} == {"jax", "numpy", "optax", "tqdm", "zlib-ng"}
    assert {bound.operator for r in needed for bound in r.specifier} == {">="}
