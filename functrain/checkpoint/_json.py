"""Metrics and settings as JSON."""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from functrain._core.files import StrPath, atomic_write


def write_json(path: StrPath, value: Any) -> None:
    """Write `value` as JSON, replacing `path` only once the new file is whole.

    numpy and JAX scalars become numbers, arrays become lists, and paths become strings.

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
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
