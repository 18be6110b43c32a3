"""From a tree to a checkpoint."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from functrain._core.files import StrPath
from functrain._core.leaves import flatten
from functrain._core.types import PyTree
from functrain.checkpoint import _format, _hosts, _leaf, _structure


class Snapshot(NamedTuple):
    """A tree that has passed every check and is ready to be written."""

    contents: _format.Index
    arrays: dict[str, Any]

    @property
    def spans_hosts(self) -> bool:
        return any(map(_hosts.spans_hosts, self.arrays.values()))

    def detached(self) -> "Snapshot":
        """With copies on the host, which a later step can neither donate nor change."""
        copies = {name: np.array(_leaf.to_host(array)) for name, array in self.arrays.items()}
        return self._replace(arrays=copies)

    def write(self, path: Path) -> None:
        (_hosts.write if self.spans_hosts else _format.write)(path, self.contents, self.arrays)


def snapshot(t: PyTree, metric: float | None = None) -> Snapshot:
    values = flatten(t)
    leaves = {name: _leaf.describe(name, value) for name, value in values.items()}
    arrays = {n: _leaf.contents(n, values[n], leaf) for n, leaf in leaves.items() if leaf.is_array}
    return Snapshot(_format.Index(_structure.encode(t), leaves, metric), arrays)


def save(path: StrPath, t: PyTree) -> None:
    """Write `t` to one safetensors file, which replaces `path` only once it is whole.

    Missing folders are made. Functions among the leaves are not stored; `load` takes them from
    its template. If an array spans several hosts, every process must call this, and `path`
    becomes a folder that orbax fills.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "run" / "step_10.safetensors"
    >>> checkpoint.save(path, {"w": jnp.ones(2), "epoch": 3})
    >>> checkpoint.load(path)
    {'w': Array([1., 1.], dtype=float32), 'epoch': 3}
    """
    snapshot(t).write(Path(path))
