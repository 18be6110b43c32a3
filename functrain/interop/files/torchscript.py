"""The `state_dict` of a TorchScript archive.

Its pickle holds every attribute of every module. Which of them are parameters and buffers is said
only in the source text beside it, so that is searched as text, and never run.
"""

import functools
import re
from typing import NamedTuple

from functrain.interop.files import modules
from functrain.interop.files.contents import Omission
from functrain.interop.files.limits import Budget, cut_off
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.files.zip_format import Archive

_MODULE_CLASS = re.compile(
    rb"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.M
)
_QUOTED = re.compile(rb'"([^"]*)"')
_BYTES_PER_CHARACTER = 64  # at most, once a list of names is split


class _Declared(NamedTuple):
    parameters: frozenset[str]
    buffers: frozenset[str]


def is_torchscript(archive: Archive) -> bool:
    return "constants.pkl" in archive.names


def state_dict(archive: Archive, root: object, budget: Budget) -> modules.StateDict:
    """What `torch.jit.load(path).state_dict()` gives, for the archive's unpickled `root`."""
    classes = _module_classes(archive, budget)
    if not isinstance(root, Placeholder) or root.name not in classes:
        raise cut_off("it is a TorchScript archive without the source of its module")
    return modules.state_dict_of(root, functools.partial(_members, classes), budget)


def notes(archive: Archive) -> list[str]:
    if any(name.startswith("constants/") for name in archive.names):
        note = Omission(
            "the tensors that TorchScript made constants, as it does with a frozen module's "
            "weights, are not in its state_dict"
        )
        return [note]
    return []


def _members(classes: dict[str, _Declared], module: Placeholder) -> modules.Members:
    attributes = module.state
    if not isinstance(attributes, dict):
        raise modules.OpaqueModule(
            f"it is a TorchScript archive whose {module.name} restores itself with code. "
            "Save torch.jit.load(path).state_dict() with torch.save instead"
        )
    slots = []
    for declared in classes[module.name]:
        slots += [modules.TensorPlace(attributes, name) for name in attributes if name in declared]
    children = {}
    for name, value in attributes.items():
        if isinstance(value, Placeholder) and value.name in classes:
            children[name] = value
    return modules.Members(slots, children)


def _module_classes(archive: Archive, budget: Budget) -> dict[str, _Declared]:
    """By their full names. The file `code/a/b.py` holds the classes `a.b.*`."""
    classes = {}
    for name in archive.names:
        if not (name.startswith("code/") and name.endswith(".py")):
            continue
        package = name.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for match in _MODULE_CLASS.finditer(archive.checked_record(name)):
            budget.charge(_BYTES_PER_CHARACTER * (match.end() - match.start()), "its source")
            class_name, parameters, buffers = match.groups(b"")
            declared = _Declared(_quoteds(parameters), _quoteds(buffers))
            classes[f"{package}.{class_name.decode()}"] = declared
    return classes


def _quoteds(text: bytes) -> frozenset[str]:
    return frozenset(name.decode() for name in _QUOTED.findall(text))
