"""The manual and the demo run as they stand."""

import importlib.util
import re
import runpy

import pytest

import functrain
from parity_tests.helpers.pages import PAGES, README, ROOT, blocks

pytestmark = [pytest.mark.optimized, pytest.mark.every_version]

OPTIONAL = {"equinox", "flax", "lightning", "matplotlib", "orbax", "sklearn"}
OPTIONAL |= {"torch", "tqdm", "transformers"}


def skip_unless_installed(code):
    for package in re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE):
        if package in OPTIONAL and importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}, which is not installed")


@pytest.mark.slow_unless("page", {ROOT / "README.md", ROOT / "docs" / "getting-started.md"})
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    code = blocks(page)
    assert len(code) == page.read_text(encoding="utf-8").count("```python")
    skip_unless_installed("".join(code))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in code:
        exec(compile(block, str(page), "exec"), namespace)
    printed = capsys.readouterr().out
    for shown in blocks(page, "text"):
        assert shown.strip() in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_names_only_what_exists(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for module, name in re.findall(rf"`({'|'.join(functrain.__all__)})\.(\w+)", text):
        assert hasattr(getattr(functrain, module), name), f"{module}.{name}"
    assert page == README or f"(docs/{page.name})" in README.read_text(encoding="utf-8")


def test_the_nnx_example_learns_the_digits(tmp_path, monkeypatch, capsys):
    demo = ROOT / "examples" / "digits.py"
    skip_unless_installed(demo.read_text(encoding="utf-8"))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(demo), run_name="__main__")
    printed = capsys.readouterr()
    accuracies = dict(re.findall(r"accuracy, (\w+): ([\d.]+)%", printed.out))
    assert set(accuracies) == {"weights", "average"}
    assert min(map(float, accuracies.values())) >= 97
    assert "100%" in printed.err
    assert (tmp_path / "out" / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_demo_ends_where_the_unbroken_run_does(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "The runs agree for 3 steps" in printed
    losses, accuracies = re.findall(r"PyTorch ([\d.]+)%?, JAX ([\d.]+)", printed)
    assert float(losses[1]) == pytest.approx(float(losses[0]), rel=1e-4)
    assert float(accuracies[1]) == float(accuracies[0]) >= 97
    assert (tmp_path / "out" / "demo.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_gan_example_ends_where_pytorch_does(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples" / "gan.py"), run_name="__main__")
    assert "Both networks end" in capsys.readouterr().out
