"""Our own rewrites of originals that cannot be imported. They are not live PyTorch.

Importing any of them first runs this file, which makes every function and method in the package
tell the harness when it is called. The report then counts that test apart from the live ones, and
neither a new rewrite nor a new test has anything to declare.
"""

import functools
import importlib
import inspect
import pkgutil

from parity_tests.helpers.harness import Device


def _noting_calls(function, rewrite):
    @functools.wraps(function)
    def noted(*args, **kwargs):
        Device.note_rewrite(rewrite)
        return function(*args, **kwargs)

    return noted


def _note_calls_in(namespace, module):
    """`namespace` is `module` or one of its classes."""
    for name, value in list(vars(namespace).items()):
        if getattr(value, "__module__", None) != module.__name__:
            continue
        if inspect.isclass(value):
            _note_calls_in(value, module)
        elif inspect.isfunction(value):
            setattr(namespace, name, _noting_calls(value, module.__name__.rpartition(".")[2]))


for _found in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
    _module = importlib.import_module(_found.name)
    _note_calls_in(_module, _module)
