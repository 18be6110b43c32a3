"""A name that has been released stays, with its defaults."""

import inspect
import re
import subprocess
import sys

import pytest

import functrain
from parity_tests.tools import interface


def test_the_interface_is_the_listed_one():
    listed = interface.LISTING.read_text(encoding="utf-8").splitlines()
    assert listed == list(interface.lines()), (
        "if that is meant, run python -m parity_tests.tools.interface"
    )


def test_every_released_call_still_works():
    today = {line.partition("(")[0]: line for line in interface.lines()}
    released = interface.RELEASED.read_text(encoding="utf-8").splitlines()
    broken = [
        line
        for line in released
        if not interface.still_takes(line, today.get(line.partition("(")[0]))
    ]
    assert broken == []


def test_a_released_named_tuple_gains_no_field():
    """A program may unpack it, so even a field with a default is a break."""
    released = interface.RELEASED.read_text(encoding="utf-8").splitlines()
    calls = {line.partition("(")[0]: line for line in released if "(" in line}
    today = {
        name: list(value._fields)
        for name, value in interface.public_objects()
        if name in calls and hasattr(value, "_fields")
    }
    assert "train.TrainerState" in today
    assert today == {name: interface.parameters(calls[name])[0] for name in today}


@pytest.mark.parametrize(
    ("today", "takes"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a=None, b=1, d=3, *, e=4, c=2, **more)", True),
        (None, False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_break_is_told_from_an_addition(today, takes):
    assert interface.still_takes("f(a, b=1, *, c=2)", today) == takes


@pytest.mark.parametrize("name", [name for name in functrain.__all__ if name != "make_trainer"])
def test_nothing_is_public_by_accident(name):
    module = getattr(functrain, name)
    own = {
        key
        for key, value in vars(module).items()
        if not key.startswith("_")
        and str(getattr(value, "__module__", getattr(value, "__name__", ""))).startswith(
            "functrain"
        )
    }
    assert own == set(module.__all__)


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
