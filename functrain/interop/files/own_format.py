"""functrain's own checkpoints, which are safetensors files with more in their metadata."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain import checkpoint
from functrain._core.leaves import flatten
from functrain._io.files import AnyPath, files_in
from functrain.interop.files.contents import Contents

FORMAT = "functrain"
FOLDER_INDEX = "index.safetensors"  # of a checkpoint that several hosts wrote
_PREFIX = "functrain."


def is_ours(metadata: Mapping[str, str]) -> bool:
    return any(key.startswith(_PREFIX) for key in metadata)


def read(path: AnyPath, metadata: Mapping[str, str]) -> Contents:
    """The tree as `checkpoint.load` gives it, which always checks the checksums."""
    if path.name == FOLDER_INDEX and any(path.parent.glob("shards-*")):
        path = path.parent
    with jax.enable_x64():  # so that 64-bit leaves keep their dtype
        tree = checkpoint.load(path, mmap=path.is_file())
    shown = {key: text for key, text in metadata.items() if not key.startswith(_PREFIX)}
    metric = json.loads(metadata[_PREFIX + "index"]).get("metric")
    if metric is not None:
        shown["metric"] = str(metric)
    files = [path / name for name in files_in(path)] if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    return Contents(tree, FORMAT, size, verified=True, metadata=shown)


def is_prng_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def by_name(tree: Any) -> dict[str, Any]:
    """Every leaf under the dotted name that it has in the file, with numpy's arrays for JAX's."""
    leaves = flatten(tree)
    named = {}
    for name in leaves.source.names:
        leaf: Any = leaves.get(name)
        if is_prng_key(leaf):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array | np.generic):
            leaf = np.array(leaf)
        named[name] = leaf
    return named
