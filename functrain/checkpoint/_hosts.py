"""State that spans hosts: a folder with orbax's shards, and an index file that vouches for them.

The index is written last and names the shards' folder, so replacing it switches from one
whole checkpoint to the next.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from functrain._core.extras import require
from functrain._core.types import PyTree
from functrain._io.checksums import crc32
from functrain._io.files import AnyPath, files_in, local_copy, make_folders, remove, sync_folder
from functrain._io.stores import StorePath
from functrain._io.streaming import BLOCK_BYTES
from functrain.checkpoint import _format

INDEX = "index.safetensors"
SHARDS = "shards-" + "[0-9a-f]" * 8

_PATIENCE_SECONDS = 3600  # For a slow host. JAX notices a dead one by its heartbeat.
_Plain = TypeVar("_Plain")


def spans_hosts(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def is_shared(t: PyTree) -> bool:
    """Whether all processes must save `t`, or none."""
    return jax.process_count() > 1 and any(map(spans_hosts, jax.tree.leaves(t)))


def from_first_process(number: int) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(number)))


class Meeting:
    """Where the processes wait for each other. All must make it at the same point of the program.

    After that it needs no collective, which would race with those of the next step. So a
    background thread can use it.
    """

    def __init__(self) -> None:
        self.name = f"{from_first_process(secrets.randbits(31)):08x}"
        self._client = require("orbax.checkpoint", "orbax").multihost.get_jax_distributed_client()
        self._rounds = 0

    @contextlib.contextmanager
    def after(self, action: str) -> Iterator[None]:
        """All meet at the block's end. An error on one raises on all, so none is left waiting."""
        try:
            yield
        except Exception:
            self.gather(True)
            raise
        has_failed = self.gather(False)
        if any(has_failed):
            raise OSError(f"process {has_failed.index(True)} could not {action}; see its error")

    def gather(self, value: _Plain) -> list[_Plain]:
        """Each process's `value`, which goes as JSON."""
        self._rounds += 1
        place = f"functrain/{self.name}/{self._rounds}"
        self._client.key_value_set(f"{place}/{jax.process_index():06}", json.dumps(value))
        self._client.wait_at_barrier(place, _PATIENCE_SECONDS * 1000)
        return [json.loads(text) for _, text in sorted(self._client.key_value_dir_get(place))]


class PendingShards(NamedTuple):
    """The arrays that orbax is writing."""

    folder: AnyPath
    names: list[str]
    checkpointer: Any
    meeting: Meeting


def check_reach(path: AnyPath) -> None:
    if not _orbax_reaches(path):
        raise ValueError(
            f"a state that spans hosts is written by orbax, which cannot write to {path}. Use "
            "gs://, or a folder that all hosts share."
        )


def start_shards(path: AnyPath, arrays: Mapping[str, Any]) -> PendingShards:
    """Every process calls this. It returns once the arrays may be donated."""
    check_reach(path)
    orbax, meeting = require("orbax.checkpoint", "orbax"), Meeting()
    names = [name for name, array in arrays.items() if spans_hosts(array) and array.size]
    folder = path.absolute() / f"shards-{meeting.name}"
    if isinstance(path, Path):
        with meeting.after(f"create {path}"):
            make_folders(path)
    checkpointer = orbax.AsyncCheckpointer(
        orbax.PyTreeCheckpointHandler(),
        async_options=orbax.options.AsyncOptions(timeout_secs=_PATIENCE_SECONDS),
    )
    if names:
        checkpointer.save(str(folder), {str(i): arrays[name] for i, name in enumerate(names)})
    return PendingShards(folder, names, checkpointer, meeting)


def finish(
    path: AnyPath, index: _format.Index, arrays: Mapping[str, Any], pending: PendingShards
) -> None:
    """Every process calls this, on any thread. `arrays` are taken from the first."""
    folder, names, checkpointer, meeting = pending
    # It waits for every host. If it fails, the others are still inside it, and cannot meet.
    checkpointer.close()
    with meeting.after(f"list {folder}"):
        listed = files_in(folder) if names else []
    files = sorted(set().union(*meeting.gather(listed)))
    sums = _shared_checksums(folder, files, meeting, sync=isinstance(folder, Path))
    if list(sums) != files:
        raise OSError(f"the hosts do not all see the same files in {folder}")
    with meeting.after(f"write {path}"):
        if jax.process_index() == 0:
            if isinstance(folder, Path):
                for each, _, _ in os.walk(folder):
                    sync_folder(Path(each))
            shards = _format.Shards(folder=folder.name, names=names, files=sums)
            _format.write(path / INDEX, index._replace(shards=shards), arrays)
            for stale in path.glob(f"{SHARDS}*"):
                if stale.name != folder.name:
                    remove(stale)


def verify(path: AnyPath, shards: _format.Shards, *, together: bool = False) -> None:
    folder, files = path / shards["folder"], list(shards["files"])
    places = [(folder / name).resolve() for name in files]
    if any(path.resolve() not in place.parents or "/../" in str(place) for place in places):
        raise ValueError(f"{path} is damaged: its index names files outside its folder")
    found = _shared_checksums(folder, files, Meeting()) if together else _checksums(folder, files)
    for name, expected in shards["files"].items():
        if found.get(name) != expected:
            raise ValueError(f"{path} is damaged: {name} is missing or fails its checksum")


def read(path: AnyPath, shards: _format.Shards, shardings: Mapping[str, Any]) -> dict[str, Any]:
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
    folder = path.absolute() / shards["folder"]
    reached = contextlib.nullcontext(folder) if _orbax_reaches(path) else local_copy(folder)
    with reached as folder, orbax.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(str(folder), args=args)
    return {
        name: np.asarray(arrays[key]) if shardings[name] is None else arrays[key]
        for key, name in names.items()
    }


def _orbax_reaches(path: AnyPath) -> bool:
    return not isinstance(path, StorePath) or path.scheme == "gs"


def _shared_checksums(
    folder: AnyPath, files: list[str], meeting: Meeting, *, sync: bool = False
) -> dict[str, int]:
    """Each process reads a share of the files."""
    share = files[jax.process_index() :: jax.process_count()]
    with meeting.after(f"read {folder}"):
        sums = _checksums(folder, share, sync=sync)
    for part in meeting.gather(sums):
        sums |= part
    return dict(sorted(sums.items()))


def _checksums(folder: AnyPath, files: list[str], *, sync: bool = False) -> dict[str, int]:
    """The CRC-32 of each of the files that is there."""
    sums = {}
    for name in files:
        with contextlib.suppress(FileNotFoundError), (folder / name).open("rb") as file:
            crc = 0
            while block := file.read(BLOCK_BYTES):
                crc = crc32(block, crc)
            sums[name] = crc
            if sync:
                os.fsync(file.fileno())
    return sums
