"""The `state_dict` of a module that was saved whole, taken from its data alone.

The pickle of a TorchScript archive holds every attribute of every module. Which of them are
parameters and buffers is said only in the source text beside it, which is searched and never run.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from functrain._core.tensors import on_host
from functrain._io.streaming import unless_deferred
from functrain.interop.files import originals
from functrain.interop.files.contents import Omission
from functrain.interop.files.limits import MAX_DEPTH, BadFile, Budget, cut_off, measure, too_deep
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.files.zip_format import Archive

_BYTES_PER_ENTRY = 256

_MODULE_CLASS = re.compile(
    rb"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.M
)
_QUOTED = re.compile(rb'"([^"]*)"')
_BYTES_PER_CHARACTER = 64  # at most, once a list of names is split


class StateDict(collections.OrderedDict[str, Any]):
    """The tensors of a pickled module.

    Any other key is looked up among the module's attributes, as in `module["training"]`.
    """

    placeholder: Placeholder | None = None

    def __missing__(self, key: str) -> Any:
        if self.placeholder is None:
            raise KeyError(key)
        return self.placeholder[key]


def _flatten(state_dict: StateDict) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
    children = [(jax.tree_util.DictKey(name), value) for name, value in state_dict.items()]
    return children, tuple(state_dict)


jax.tree_util.register_pytree_with_keys(
    StateDict, _flatten, lambda names, values: StateDict(zip(names, values, strict=True))
)


@dataclass(frozen=True)
class TensorPlace:
    """Where a module keeps one of its tensors."""

    owner: dict[str, Any]
    key: str


class Members(NamedTuple):
    """What one module adds to a state_dict, in order."""

    tensors: list[TensorPlace]
    children: dict[str, Placeholder]


class OpaqueModule(BadFile):
    """Only the module's own code could tell its state_dict."""


_Tree: TypeAlias = dict[str, "TensorPlace | _Tree"]


def state_dict_of(
    module: Placeholder, members_of: Callable[[Placeholder], Members], budget: Budget
) -> StateDict:
    tree = _tree(module, members_of)
    extent = measure(tree)  # first, since a shared module is listed under each of its names
    budget.charge(extent.text_bytes + extent.entries * _BYTES_PER_ENTRY, "a module's state_dict")
    return StateDict((name, slot.owner[slot.key]) for name, slot in _slots(tree))


def with_state_dicts(root: Any, budget: Budget) -> tuple[Any, list[str]]:
    """`root` with a state_dict for each module in its dicts, lists and tuples, and notes."""
    replaced: dict[int, tuple[object, Any]] = {}  # holds each node, so that its id stays taken
    notes: dict[str, None] = {}

    def members_of(module: Placeholder) -> Members:
        members = _members(module)
        if module.state.get("_state_dict_hooks") or module.state.get("_state_dict_pre_hooks"):
            notes[Omission(f"the state_dict hooks of {module.name} were not run")] = None
        return members

    def visit(node: Any) -> Any:
        if not isinstance(node, Placeholder | dict | list | tuple):
            return node
        if id(node) not in replaced:
            replaced[id(node)] = (node, node)
            replaced[id(node)] = (node, replace(node))
        return replaced[id(node)][1]

    def replace(node: Any) -> Any:
        if isinstance(node, dict):
            for key, child in node.items():
                node[key] = visit(child)
        elif isinstance(node, list):
            node[:] = map(visit, node)
        elif hasattr(node, "_fields"):
            return node._replace(**visit(node._asdict()))
        elif type(node) is tuple:
            return tuple(map(visit, node))
        elif _is_module(node):
            return from_module(node)
        return node

    def from_module(module: Placeholder) -> StateDict | Placeholder:
        try:
            state_dict = state_dict_of(module, members_of, budget)
        except OpaqueModule as error:
            notes[f"the module {module.name} stays a placeholder, since {error}"] = None
            return module
        notes[f"the module {module.name} is given as its state_dict"] = None
        state_dict.placeholder = module
        return state_dict

    return visit(root), list(notes)


def as_module(state_dict: StateDict) -> Placeholder:
    """The pickled module that `state_dict` came from, with the tensors that it holds now."""
    if state_dict.placeholder is None:
        raise ValueError(
            "a module cannot be written back from TorchScript or from a copy of its state_dict. "
            "Save dict(state_dict) instead."
        )
    slots = dict(_slots(_tree(state_dict.placeholder, _members)))
    if slots.keys() != state_dict.keys():
        odd = min(slots.keys() ^ state_dict.keys())
        raise ValueError(f"{odd!r} was added to or taken from the state_dict of a pickled module")
    olds = {name: slot.owner[slot.key] for name, slot in slots.items()}
    news: dict[int, tuple[str, Any]] = {}  # by the old tensor, so that ties stay
    for name, old in olds.items():
        new = state_dict[name]
        if new is not old:
            new = originals.in_place_of(old, unless_deferred(on_host, new))
        first_name, first = news.setdefault(id(old), (name, new))
        if first is not new and np.asarray(first).tobytes() != np.asarray(new).tobytes():
            raise ValueError(f"{first_name!r} and {name!r} are tied, but their values differ")
    for name, slot in slots.items():
        slot.owner[slot.key] = news[id(olds[name])][1]
    return state_dict.placeholder


def _is_module(node: object) -> bool:
    if not isinstance(node, Placeholder) or not isinstance(node.state, dict):
        return False
    parts = ("_parameters", "_buffers", "_modules")
    return all(isinstance(node.state.get(part), dict) for part in parts)


def _members(module: Placeholder) -> Members:
    """As in `torch.nn.Module.state_dict`: parameters, then persistent buffers, then children."""
    if not _is_module(module):
        raise OpaqueModule(f"it holds {module!r}, which pickles itself in its own way")
    parameters, buffers = module.state["_parameters"], module.state["_buffers"]
    not_persistent = module.state.get("_non_persistent_buffers_set", ())
    slots = [TensorPlace(parameters, key) for key in parameters]
    slots += [TensorPlace(buffers, key) for key in buffers if key not in not_persistent]
    children = {key: child for key, child in module.state["_modules"].items() if child is not None}
    return Members(slots, children)


def _tree(root: Placeholder, members_of: Callable[[Placeholder], Members]) -> _Tree:
    """The slots under `root`, with one shared branch for a module that has several names."""
    branches: dict[int, _Tree] = {}

    def branch(module: Placeholder, ancestors: tuple[Placeholder, ...]) -> _Tree:
        if module in ancestors:
            raise OpaqueModule("it contains itself")
        if len(ancestors) > MAX_DEPTH:
            raise too_deep()
        if id(module) not in branches:
            members = members_of(module)
            tree: _Tree = {s.key: s for s in members.tensors if s.owner[s.key] is not None}
            for name, child in members.children.items():
                tree[name] = branch(child, (*ancestors, module))
            branches[id(module)] = tree
        return branches[id(module)]

    return branch(root, ())


def _slots(tree: _Tree, prefix: str = "") -> Iterator[tuple[str, TensorPlace]]:
    for name, member in tree.items():
        if isinstance(member, TensorPlace):
            yield prefix + name, member
        else:
            yield from _slots(member, f"{prefix}{name}.")


class _Declared(NamedTuple):
    parameters: frozenset[str]
    buffers: frozenset[str]


def is_torchscript(archive: Archive) -> bool:
    return "constants.pkl" in archive.names


def torchscript_state_dict(archive: Archive, root: object, budget: Budget) -> StateDict:
    """What `torch.jit.load(path).state_dict()` gives, for the archive's unpickled `root`."""
    classes = _module_classes(archive, budget)
    if not isinstance(root, Placeholder) or root.name not in classes:
        raise cut_off("it is a TorchScript archive without the source of its module")
    return state_dict_of(root, functools.partial(_declared_members, classes), budget)


def torchscript_notes(archive: Archive) -> list[str]:
    if any(name.startswith("constants/") for name in archive.names):
        note = Omission(
            "the tensors that TorchScript made constants, as it does with a frozen module's "
            "weights, are not in its state_dict"
        )
        return [note]
    return []


def _declared_members(classes: dict[str, _Declared], module: Placeholder) -> Members:
    attributes = module.state
    if not isinstance(attributes, dict):
        raise OpaqueModule(
            f"it is a TorchScript archive whose {module.name} restores itself with code. "
            "Save torch.jit.load(path).state_dict() with torch.save instead"
        )
    slots = []
    for declared in classes[module.name]:
        slots += [TensorPlace(attributes, name) for name in attributes if name in declared]
    children = {}
    for name, value in attributes.items():
        if isinstance(value, Placeholder) and value.name in classes:
            children[name] = value
    return Members(slots, children)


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
            declared = _Declared(_quoted_names(parameters), _quoted_names(buffers))
            classes[f"{package}.{class_name.decode()}"] = declared
    return classes


def _quoted_names(text: bytes) -> frozenset[str]:
    return frozenset(name.decode() for name in _QUOTED.findall(text))
