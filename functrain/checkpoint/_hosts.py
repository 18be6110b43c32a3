"""State that spans hosts: a folder with orbax's shards, and an index file that vouches for them.

The index is written last and names the shards' folder, so replacing it switches from one
whole checkpoint to the next.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from functrain._core.extras import require
from functrain._core.types import PyTree
from functrain._io.checksums import crc32
from functrain._io.files import make_folders, sync_folder
from functrain.checkpoint import _format

INDEX = "index.safetensors"
SHARDS = "shards-" + "[0-9a-f]" * 8


def spans_hosts(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def agreed(decision: bool, t: PyTree) -> bool:
    """The first process's `decision` if `t` spans hosts, as all of them must save or none."""
    if jax.process_count() == 1 or not any(map(spans_hosts, jax.tree.leaves(t))):
        return decision
    return bool(multihost_utils.broadcast_one_to_all(np.int32(decision)))


def write(path: Path, index: _format.Index, arrays: Mapping[str, Any]) -> None:
    """Every process calls this. Leaves that do not span hosts are taken from the first."""
    orbax = require("orbax.checkpoint", "orbax")
    names = [name for name, array in arrays.items() if spans_hosts(array) and array.size]
    token = multihost_utils.broadcast_one_to_all(np.uint32(secrets.randbits(32)))
    folder = path.absolute() / f"shards-{int(token):08x}"
    with barrier(f"create {path}"):
        make_folders(path)
    if names:
        with orbax.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(folder, {str(i): arrays[name] for i, name in enumerate(names)})
    files = sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())
    sums = _checksums(folder, files, together=True, sync=True)
    with barrier(f"write {path}"):
        if jax.process_index() == 0:
            for each in (folder, *folder.rglob("*")):
                if each.is_dir():
                    sync_folder(each)
            shards = _format.Shards(folder=folder.name, names=names, files=sums)
            rest = {name: arrays[name] for name in sorted(arrays.keys() - set(names))}
            _format.write(path / INDEX, index._replace(shards=shards), rest)
            for stale in path.glob(f"{SHARDS}*"):
                if stale.name != folder.name:
                    shutil.rmtree(stale)


def verify(path: Path, shards: _format.Shards, *, together: bool = False) -> None:
    folder = path / shards["folder"]
    if not all((folder / f).resolve().is_relative_to(path.resolve()) for f in shards["files"]):
        raise ValueError(f"{path} is damaged: its index names files outside its folder")
    found = _checksums(folder, list(shards["files"]), together=together)
    for name, expected in shards["files"].items():
        if found[name] != expected:
            raise ValueError(f"{path} is damaged: {name} is missing or fails its checksum")


def read(path: Path, shards: _format.Shards, shardings: Mapping[str, Any]) -> dict[str, Any]:
    """The named arrays that orbax holds, each with its sharding, or on the host for `None`."""
    orbax = require("orbax.checkpoint", "orbax")
    names = {str(i): name for i, name in enumerate(shards["names"]) if name in shardings}
    if not names:
        return {}
    verify(path, shards, together=jax.process_count() > 1)
    restore_args = {}
    for key, name in names.items():
        if shardings[name] is None:
            restore_args[key] = orbax.RestoreArgs(restore_type=np.ndarray)
        else:
            restore_args[key] = orbax.ArrayRestoreArgs(sharding=shardings[name])
    args = orbax.args.PyTreeRestore(
        dict.fromkeys(names, 0), restore_args=restore_args, partial_restore=True
    )
    with orbax.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(path.absolute() / shards["folder"], args=args)
    return {
        name: np.asarray(arrays[key]) if shardings[name] is None else arrays[key]
        for key, name in names.items()
    }


def _checksums(
    folder: Path, files: list[str], *, together: bool, sync: bool = False
) -> dict[str, int]:
    """CRC-32 by file, -1 for a missing one. Together, each process reads a share of the files."""
    first, stride = (jax.process_index(), jax.process_count()) if together else (0, 1)
    sums = np.zeros((len(files), 2), np.uint32)  # Whether the file is there, and its checksum.
    with barrier(f"read {folder}") if together else contextlib.nullcontext():
        for i in range(first, len(files), stride):
            with contextlib.suppress(FileNotFoundError), open(folder / files[i], "rb") as file:
                crc = 0
                while chunk := file.read(1 << 20):
                    crc = crc32(chunk, crc)
                sums[i] = 1, crc
                if sync:
                    os.fsync(file.fileno())
    if together and files:
        sums = multihost_utils.process_allgather(sums).max(axis=0)
    return {f: int(crc) if there else -1 for f, (there, crc) in zip(files, sums, strict=True)}


@contextlib.contextmanager
def barrier(action: str) -> Iterator[None]:
    """A barrier at which an error on one process raises on all, so that none is left waiting."""
    try:
        yield
    except Exception:
        multihost_utils.process_allgather(np.int32(1))
        raise
    failed = np.flatnonzero(multihost_utils.process_allgather(np.int32(0))).tolist()
    if failed:
        raise OSError(f"process {failed[0]} could not {action}; see its error")
