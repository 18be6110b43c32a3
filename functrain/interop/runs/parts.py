"""The parts of a checkpoint, found by what they hold. Scripts give them any names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from functrain._io.streaming import Deferred
from functrain.interop.files.placeholder import Placeholder

Kind = Literal["weights", "average", "optimizer", "scheduler", "scaler", "other"]

_DEEPEST = 3
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_SCHEDULER_KEYS = {"last_epoch", "_schedulers", "base_values"}  # the last is timm's


class Found(NamedTuple):
    kind: Kind
    path: tuple[Any, ...]
    parent: Any

    @property
    def key(self) -> str:
        return str(self.path[-1])

    @property
    def place(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def value(self) -> Any:
        return children_of(self.parent)[self.path[-1]]

    def replace_with(self, value: Any) -> None:
        """A dict is changed in place, so it keeps its class and whatever else refers to it."""
        old = self.value
        if isinstance(old, dict):
            entries = dict(value)
            old.clear()
            old.update(entries)
        else:
            self.parent[self.path[-1]] = value


def find_parts(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[Found]:
    """Every entry of `tree`. A dict or a list that holds parts stands for its own entries."""
    for key, value in children_of(tree).items():
        found = Found(_kind_of(str(key), value), (*path, key), tree)
        inner = []
        if found.kind == "other" and len(found.path) < _DEEPEST:
            inner = list(find_parts(value, found.path))
        if any(part.kind != "other" for part in inner):
            yield from inner
        else:
            yield found


def children_of(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple) and all(isinstance(item, Mapping) for item in node):
        return dict(enumerate(node))
    return {}


def settings_in(value: Any) -> Mapping[str, Any]:
    """A script's arguments, whether they were saved as a dict, a Namespace or another class."""
    if isinstance(value, Placeholder):
        value = value.contents
    attributes = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: _enum_value(item) for key, item in attributes.items()}


def is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return False
    tensors = [item for name, item in value.items() if not name.endswith("_extra_state")]
    if not all(isinstance(item, np.ndarray | Deferred) for item in tensors):
        return False
    # Scalars alone are metrics, and integers alone are the states of random generators.
    return any(tensor.ndim and tensor.dtype.kind not in "biu" for tensor in tensors)


def _enum_value(item: Any) -> Any:
    is_enum = isinstance(item, Placeholder) and item.state is None and len(item.args) == 1
    return item.args[0] if is_enum else item


def _kind_of(key: str, value: Any) -> Kind:
    if key == "log_scale" and isinstance(value, float):  # AniGen's
        return "scaler"
    if not isinstance(value, Mapping):
        return "other"
    if "param_groups" in value and isinstance(value, dict):
        value.setdefault("state", {})  # a distributed checkpoint does not store an empty dict
        return "optimizer"
    if _SCHEDULER_KEYS & value.keys():
        return "scheduler"
    if "scale" in value and "growth_factor" in value:
        return "scaler"
    if "shadow_params" in value:
        return "average"
    if not is_state_dict(value):
        return "other"
    is_named_so = _AVERAGE_WORDS & set(re.findall("[a-z]+", key.lower()))
    return "average" if is_named_so or "n_averaged" in value or "initted" in value else "weights"
