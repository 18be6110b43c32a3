"""Whether a callback or a hook may change the run, read from its source.

It may unless it uses the run's objects only to log or to save. `verify` runs those that the user
has waved through.
"""

import ast
import inspect
import sysconfig
import textwrap
from collections.abc import Callable
from typing import Any

import torch

# What a hook may do with the model, the optimizer or the trainer.
_LOOKS = [
    "callback_metrics",
    "config",
    "current_epoch",
    "default_root_dir",
    "device",
    "get_last_lr",
    "global_rank",
    "global_step",
    "hparams",
    "is_global_zero",
    "is_world_process_zero",
    "log",
    "log_dict",
    "log_dir",
    "logged_metrics",
    "logger",
    "loggers",
    "max_epochs",
    "max_steps",
    "print",
    "sanity_checking",
    "save_checkpoint",
    "save_model",
    "save_pretrained",
    "save_state",
    "should_stop",
    "state",
    "state_dict",
    "training",
]
# The arguments of hooks that hold no part of the run.
_PLAIN_ARGUMENTS = {"args", "batch_idx", "control", "logs", "metrics", "outputs", "stage", "state"}
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def overridden(instance: Any, base: type, names: list[str]) -> list[str]:
    own = {name: getattr(instance, name, None) for name in names}
    return [n for n in names if getattr(own[n], "__func__", own[n]) is not getattr(base, n, None)]


def may_change_the_run(function: Callable[..., Any], seen: frozenset[Any] = frozenset()) -> bool:
    owner, function = getattr(function, "__self__", None), getattr(function, "__func__", function)
    function = inspect.unwrap(function)
    if function in seen:
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        scope = inspect.getclosurevars(function)
    except (OSError, TypeError, SyntaxError):
        return True
    arguments, values = list(inspect.signature(function).parameters), dict(scope.globals)
    values |= scope.nonlocals
    own_name = arguments.pop(0) if owner is not None else None
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def only_looks(node: ast.AST) -> bool:
        use = parents[node]
        return isinstance(use, ast.Attribute) and use.attr in _LOOKS and not _is_set(use)

    def may_change(value: Any, node: ast.AST) -> bool:
        if inspect.isfunction(value) or inspect.ismethod(value):
            is_the_user_s = not value.__code__.co_filename.startswith(_LIBRARIES)
            is_own = getattr(value, "__self__", None) is owner is not None
            return (is_the_user_s or is_own) and may_change_the_run(value, seen | {function})
        return _is_part_of_a_run(value) and not only_looks(node)

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _changes_in_place(node):
            return True
        if not isinstance(node, ast.Name):
            continue
        use = parents[node]
        if node.id == own_name:
            if not isinstance(use, ast.Attribute) or (_is_set(use) and _is_part_of_a_run(owner)):
                return True
            if use.attr not in _LOOKS and may_change(_attribute(owner, use.attr), use):
                return True
        elif node.id in arguments and not seen:  # what a hook passes on has been judged there
            is_plain = node.id in _PLAIN_ARGUMENTS and not (node.id == "args" and _is_set(use))
            if not (is_plain or only_looks(node)):
                return True
        elif node.id in values and may_change(values[node.id], node):
            return True
    return False


def _is_set(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _changes_in_place(node: ast.Attribute) -> bool:
    is_torch_s_way = node.attr.endswith("_") and not node.attr.startswith("_")
    return is_torch_s_way or node.attr == "should_epoch_stop"


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except RuntimeError:  # Lightning's `trainer`, while none is attached
        return owner


def _is_part_of_a_run(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_part_of_a_run, value.values() if isinstance(value, dict) else value))
    if isinstance(value, torch.nn.Module):  # one without weights is a metric
        return next(value.parameters(), None) is not None
    if isinstance(value, torch.Tensor):
        return bool(value.requires_grad)
    parts = (torch.optim.Optimizer, torch.utils.data.DataLoader, torch.utils.data.Dataset)
    is_trainer = any(kind.__name__ == "Trainer" for kind in type(value).__mro__)
    return isinstance(value, parts) or is_trainer or hasattr(value, "last_epoch")
