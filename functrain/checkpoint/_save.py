"""From a tree to a checkpoint, or to JSON."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from functrain._core.leaves import flatten
from functrain._core.types import PyTree
from functrain._io.files import AnyPath, StrPath, any_path, atomic_write
from functrain._io.streaming import to_host
from functrain.checkpoint import _format, _hosts, _leaf, _structure, _tree_checks
from functrain.checkpoint._history import RunOrigin


class Snapshot(NamedTuple):
    """A tree that has passed every check and is ready to be written."""

    contents: _format.Index
    arrays: dict[str, Any]
    shards: _hosts.PendingShards | None = None  # The arrays that orbax has taken over.

    @property
    def spans_hosts(self) -> bool:
        return self.shards is not None or any(map(_hosts.spans_hosts, self.arrays.values()))

    def detached(self, path: AnyPath) -> "Snapshot":
        """With copies on the host, which a later step can neither donate nor change.

        orbax copies the arrays that span hosts, and starts to write them into `path`.
        """
        shards = _hosts.start_shards(path, self.arrays) if self.spans_hosts else None
        taken, copies = set(shards.names if shards else ()), {}
        for name, array in self.arrays.items():
            if name not in taken:
                copies[name] = np.array(to_host(array))
        return Snapshot(self.contents, copies, shards)

    def recording(self, metric: float | None, origin: RunOrigin) -> "Snapshot":
        return self._replace(contents=self.contents._replace(metric=metric, origin=origin))

    def write(
        self,
        path: AnyPath,
        *,
        replace: bool = True,
        last_check: Callable[[], object] = lambda: None,
    ) -> None:
        if self.shards:
            _hosts.finish(path, self.contents, self.arrays, self.shards)
        elif self.spans_hosts:
            self.detached(path).write(path)
        else:
            _format.write(path, self.contents, self.arrays, replace=replace, last_check=last_check)


def take_snapshot(t: PyTree) -> Snapshot:
    _tree_checks.check_depth(t)
    _tree_checks.check_static_fields(t)
    leaves, arrays = {}, {}
    for name, value in flatten(t).items():
        leaves[name] = _leaf.describe(name, value)
        _leaf.check_nothing_is_lost(name, value, leaves[name])
        if leaves[name].is_array:
            arrays[name] = _leaf.contents(name, value, leaves[name])
    return Snapshot(_format.Index(_structure.encode(t), leaves), arrays)


def save(path: StrPath, t: PyTree) -> None:
    """Write `t` to one safetensors file, which replaces `path` only once it is whole.

    If an array spans several hosts, every process must call this, and `path` becomes a folder
    that orbax fills.

    Args:
        path: A file or a URL. Missing folders are made, and a file that is there keeps its mode.
        t: A pytree of arrays and plain values. Functions among its leaves are not stored; `load`
            takes them from its template. One that holds arrays is refused.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "run" / "step_10.safetensors"
    >>> checkpoint.save(path, {"w": jnp.ones(2), "epoch": 3})
    >>> checkpoint.load(path)
    {'w': Array([1., 1.], dtype=float32), 'epoch': 3}
    """
    path = any_path(path)
    take_snapshot(t).write(path)


def write_json(path: StrPath, value: Any) -> None:
    """Write `value` as JSON, replacing `path` only once the new file is whole.

    numpy and JAX scalars become numbers, arrays become lists, and paths become strings.

    Args:
        path: A file or a URL. Missing folders are made.
        value: Dicts, lists and tuples of numbers, strings, arrays, paths and `None`.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "metrics.json"
    >>> checkpoint.write_json(path, {"loss": jnp.float32(0.5)})
    >>> print(path.read_text())
    {
      "loss": 0.5
    }
    """
    text = json.dumps(_plain(value), indent=2, ensure_ascii=False)
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())


def _plain(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return _plain_dict(value)
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _plain_dict(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    plain = {}
    for key, item in mapping.items():
        # JSON's keys are text, and a reader keeps only one of `1` and `"1"`.
        [text] = json.loads(json.dumps({_plain(key): None}))
        if text in plain:
            raise ValueError(f"two keys would both be written as {text!r}. Rename one of them.")
        plain[text] = _plain(item)
    return plain
