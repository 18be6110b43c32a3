"""From a tree to a checkpoint."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from functrain._core.leaves import flatten
from functrain._core.types import PyTree
from functrain._io.files import StrPath, local_path
from functrain._io.streaming import to_host
from functrain.checkpoint import _format, _hosts, _leaf, _structure, _tree_checks


class Snapshot(NamedTuple):
    """A tree that has passed every check and is ready to be written."""

    contents: _format.Index
    arrays: dict[str, Any]

    @property
    def spans_hosts(self) -> bool:
        return any(map(_hosts.spans_hosts, self.arrays.values()))

    def detached(self) -> "Snapshot":
        """With copies on the host, which a later step can neither donate nor change."""
        copies = {name: np.array(to_host(array)) for name, array in self.arrays.items()}
        return self._replace(arrays=copies)

    def with_metric(self, metric: float | None) -> "Snapshot":
        return self._replace(contents=self.contents._replace(metric=metric))

    def write(self, path: Path) -> None:
        if self.spans_hosts:
            _hosts.write(path, self.contents, self.arrays)
        else:
            _format.write(path, self.contents, self.arrays)


def take_snapshot(t: PyTree, metric: float | None = None) -> Snapshot:
    _tree_checks.check_depth(t)
    _tree_checks.check_static_fields(t)
    leaves, arrays = {}, {}
    for name, value in flatten(t).items():
        leaves[name] = _leaf.describe(name, value)
        _leaf.check_nothing_is_lost(name, value, leaves[name])
        if leaves[name].is_array:
            arrays[name] = _leaf.contents(name, value, leaves[name])
    return Snapshot(_format.Index(_structure.encode(t), leaves, metric), arrays)


def save(path: StrPath, t: PyTree) -> None:
    """Write `t` to one safetensors file, which replaces `path` only once it is whole.

    If an array spans several hosts, every process must call this, and `path` becomes a folder
    that orbax fills.

    Args:
        path: A local file. Missing folders are made, and a file that is there keeps its mode.
        t: A pytree of arrays and plain values. Functions among its leaves are not stored; `load`
            takes them from its template. One that holds arrays is refused.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "run" / "step_10.safetensors"
    >>> checkpoint.save(path, {"w": jnp.ones(2), "epoch": 3})
    >>> checkpoint.load(path)
    {'w': Array([1., 1.], dtype=float32), 'epoch': 3}
    """
    path = local_path(path)
    take_snapshot(t).write(path)
