"""Metrics and settings as JSON."""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from functrain._io.files import StrPath, atomic_write


def write_json(path: StrPath, value: Any) -> None:
    """Write `value` as JSON, replacing `path` only once the new file is whole.

    numpy and JAX scalars become numbers, arrays become lists, and paths become strings.

    Args:
        path: A local file. Missing folders are made.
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
