"""What is public is meant to be, and is explained."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import functrain
from parity_tests.tools import interface

PACKAGES = [name for name in functrain.__all__ if inspect.ismodule(getattr(functrain, name))]


def test_the_interface_is_the_listed_one():
    listed = interface.LISTING.read_text(encoding="utf-8").splitlines()
    assert listed == list(interface.lines()), (
        "if that is meant, run python -m parity_tests.tools.interface"
    )


@pytest.mark.parametrize("name", PACKAGES)
def test_nothing_is_public_by_accident(name):
    module = getattr(functrain, name)
    own = {
        key
        for key, value in vars(module).items()
        if not key.startswith("_") and getattr(value, "__module__", "").startswith("functrain")
    }
    assert own == set(module.__all__)


def test_no_package_imports_the_private_modules_of_another():
    root, trespasses = Path(functrain.__file__).parent, []
    for file in root.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            imported = node.module if isinstance(node, ast.ImportFrom) else ""
            private = re.match(r"functrain\.(\w+)\.(\w+\.)*_", imported)
            if private and private[1] != file.relative_to(root).parts[0]:
                trespasses.append(f"{file.relative_to(root)}: {imported}")
    assert trespasses == []


def test_every_public_function_has_a_docstring_with_an_example():
    functions = {name: f for name, f in interface.public_objects() if inspect.isfunction(f)}
    assert [name for name, f in functions.items() if ">>> " not in (f.__doc__ or "")] == []


def test_importing_loads_no_extra_and_starts_no_backend():
    script = (
        "import sys, functrain, jax._src.xla_bridge as bridge\n"
        "extras = {'torch', 'flax', 'matplotlib', 'orbax', 'equinox', 'ipywidgets', 'plotly'}\n"
        "print(sorted(extras & set(sys.modules)), bridge.backends_are_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] False\n"


def public_callables():
    """Each function, method and constructor that a user calls, with the text that explains it."""
    for name, value in interface.public_objects():
        if not inspect.isclass(value):
            yield name, value, inspect.getdoc(value)
            continue
        if value.__name__ not in interface.MADE_BY_FUNCTIONS:
            yield name, value, inspect.getdoc(value)
        for member in interface.members(value):
            method = getattr(value, member, None)
            if inspect.isroutine(method):
                yield f"{name}.{member}", method, inspect.getdoc(method)


def explained_names(docstring):
    """Those under `Args:`, or under `Attributes:`, which are a dataclass's arguments."""
    names = set()
    for section in re.findall(r"^(?:Args|Attributes):\n((?: +.*\n?)+)", docstring, re.MULTILINE):
        names.update(re.findall(r"^    \*{0,2}(\w+):\s+\S", section, re.MULTILINE))
    return names


def test_every_public_docstring_explains_each_argument():
    unexplained = {}
    for name, function, docstring in public_callables():
        arguments = set(inspect.signature(function).parameters) - {"self"}
        missing = arguments - explained_names(docstring or "")
        if missing:
            unexplained[name] = sorted(missing)
    assert unexplained == {}
