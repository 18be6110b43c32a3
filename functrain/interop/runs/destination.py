"""Where an export goes. It replaces only what an earlier export wrote, whole or not at all.

The proof is a mark. A file has it in its zip comment or its safetensors metadata, where any other
program's save drops it. A folder has a list of its files, with their checksums.

In a store only a single object can be swapped, so a folder or several files need a free place.
"""

import contextlib
import functools
import json
import os
import secrets
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from functrain._io import safetensors_file
from functrain._io.checksums import crc32
from functrain._io.files import (
    AnyPath,
    StrPath,
    any_path,
    atomic_write,
    files_in,
    make_folders,
    remove,
    same_file,
    stream,
    sync_folder,
    temporary_beside,
)
from functrain._io.stores import StorePath
from functrain.interop.files import saving

MARK = "exported_by_functrain"
MANIFEST = ".functrain-export.json"
UNFINISHED = ".functrain-unfinished"
# The files by which a program knows a folder for a checkpoint. They are uploaded last, in turn.
_SIGNS = (".metadata", "optimizer.bin", "trainer_state.json")
_BLOCK = 1 << 20


def export_to(
    path: StrPath | Mapping[str, StrPath],
    original: AnyPath | dict[str, AnyPath],
    write: Callable[[Any], None],
) -> None:
    """`write` gets a place of the same form as `original`, which then takes the place of `path`."""
    if isinstance(original, dict):
        if not isinstance(path, Mapping) or path.keys() != original.keys():
            raise ValueError(f"path must be a dict with a file for each of {list(original)}")
        sources, paths = list(original.values()), [path[name] for name in original]
    elif isinstance(path, Mapping):
        raise TypeError(f"path must be one path, as the original {original} is")
    else:
        sources, paths = [original], [path]
    targets = [any_path(one).resolve() for one in paths]
    _check_apart(targets, sources)

    def fill(staged: list[Path]) -> None:
        write(dict(zip(original, staged, strict=True)) if isinstance(original, dict) else staged[0])

    on_disk = [target for target in targets if isinstance(target, Path)]
    in_store = [target for target in targets if isinstance(target, StorePath)]
    if on_disk and in_store:
        raise ValueError("path must name only local files, or only URLs")
    if in_store:
        _export_to_store(in_store, sources, fill)
    else:
        _export_to_disk(on_disk, sources, fill)


def check_finished(folder: AnyPath) -> None:
    if (folder / UNFINISHED).exists():
        raise ValueError(f"{folder} is an export that was not finished, and may lack files")


def _export_to_disk(
    targets: list[Path], sources: list[AnyPath], fill: Callable[[list[Path]], None]
) -> None:
    for target, source in zip(targets, sources, strict=True):
        _check_replaceable(target, source)
    with _replacing(targets) as staged:
        fill(staged)
        for new, target, source in zip(staged, targets, sources, strict=True):
            ours = _check_replaceable(target, source)  # a large run takes minutes to write
            if new.is_dir():
                _seal_folder(new, target, ours)


def _export_to_store(
    targets: list[StorePath], sources: list[AnyPath], fill: Callable[[list[Path]], None]
) -> None:
    """The run is written to a temporary folder, since its writers seek, and then uploaded."""
    is_one_file = len(targets) == 1 and not sources[0].is_dir()
    for target in targets:
        if is_one_file and not target.is_dir():
            _check_replaceable(target, sources[0])
        elif target.is_file() or target.objects():
            raise FileExistsError(
                f"{target} is in use, and a store cannot replace a folder or several files at "
                "once. Choose another path, or delete what is there."
            )
    with tempfile.TemporaryDirectory(prefix="functrain-") as folder:
        staged = [Path(folder, str(number), target.name) for number, target in enumerate(targets)]
        for new in staged:
            new.parent.mkdir()
        fill(staged)
        if is_one_file:
            check = functools.partial(_check_replaceable, targets[0], sources[0])
            _upload(staged[0], targets[0], replace=targets[0].exists(), last_check=check)
        else:
            _upload_all(staged, targets)


def _upload_all(staged: list[Path], targets: list[StorePath]) -> None:
    """No object is replaced. Those that were created are deleted again if a later one fails."""
    files: dict[StorePath, Path] = {}
    claims = []
    for new, target in zip(staged, targets, strict=True):
        if new.is_dir():
            claims.append(target / UNFINISHED)
            files |= {target / name: new / name for name in (*_write_manifest(new), MANIFEST)}
        else:
            files[target] = new
    created = []
    try:
        for claim in claims:  # Of two exports into one folder, only one can create it.
            with atomic_write(claim, replace=False) as file:
                file.write(b"An export is writing this folder, or was stopped while it did.\n")
            created.append(claim)
        for target in sorted(files, key=_lateness):
            _upload(files[target], target, replace=False)
            created.append(target)
    except BaseException as error:
        listed = ", ".join(map(str, targets))
        try:
            for target in reversed(created):
                target.unlink(missing_ok=True)
        except OSError:
            error.add_note(f"An unfinished export is left at {listed}. You may delete it.")
        raise
    for claim in claims:
        claim.unlink(missing_ok=True)


def _lateness(target: StorePath) -> int:
    return _SIGNS.index(target.name) if target.name in _SIGNS else -1


def _upload(
    new: Path, target: StorePath, *, replace: bool, last_check: Callable[[], object] = lambda: None
) -> None:
    writing = atomic_write(target, replace=replace, size=new.stat().st_size, last_check=last_check)
    with new.open("rb") as source, writing as file:
        stream(source, file, f"uploading {target.name}")


def new_mark() -> str:
    return secrets.token_hex(8)


def write_marked(path: Path, value: Any, metadata: Mapping[str, str] | None, mark: str) -> None:
    """In the safetensors format if there is `metadata`, and else in torch's."""
    if metadata is not None:
        safetensors_file.write(
            path, value, {**metadata, MARK: mark}, activity=f"writing {path.name}"
        )
        return
    saving.save_like_original(path, value)
    with open(path, "r+b") as file:
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = f"{MARK} {mark}".encode()
        file.flush()
        os.fsync(file.fileno())


def mark_of(path: AnyPath) -> str | None:
    """The files of one export share it."""
    with path.open("rb") as file, contextlib.suppress(ValueError, zipfile.BadZipFile):
        if file.read(2) == b"PK" and zipfile.is_zipfile(file):
            name, _, mark = zipfile.ZipFile(file).comment.decode().partition(" ")
            return mark if name == MARK else None
        return safetensors_file.read_header(file, path).metadata.get(MARK)
    return None


def _check_apart(targets: Sequence[AnyPath], sources: Iterable[AnyPath]) -> None:
    if len(set(targets)) < len(targets):
        raise ValueError("path names one file twice")
    for source in (one.resolve() for one in sources):
        for target in targets:
            if same_file(target, source):
                raise FileExistsError(f"{target} is the original checkpoint. Choose another path.")
            if source in target.parents:
                raise ValueError(f"{target} is inside the original. Choose a path beside it.")
            if target in source.parents:
                raise FileExistsError(f"{target} holds the original. Choose a path beside it.")


def _check_replaceable(target: AnyPath, source: AnyPath) -> set[str]:
    """Returns the files of a folder that an earlier export wrote."""
    refusal = f"{target} is in use, and no export wrote it. Choose another path."
    if not target.exists():
        return set()
    if target.is_dir() != source.is_dir() or not (target.is_dir() or target.is_file()):
        raise FileExistsError(refusal)
    if target.is_file():
        if target.stat().st_size and mark_of(target) is None:
            raise FileExistsError(refusal)
        return set()
    if not any(target.iterdir()):
        return set()
    try:
        listed = dict(json.loads((target / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise FileExistsError(refusal) from None
    present = set(files_in(target)) - {MANIFEST}
    for name in sorted(present & listed.keys()):
        if (target / name).is_symlink() or _fingerprint(target / name) != listed[name]:
            raise FileExistsError(
                f"{target / name} has changed since an export wrote it. Choose another path."
            )
    _refuse_shared_names(target, present - listed.keys(), files_in(source))
    return {MANIFEST, *(present & listed.keys())}


def _refuse_shared_names(target: AnyPath, others: set[str], new: Iterable[str]) -> None:
    for name in others.intersection(new):
        raise FileExistsError(f"no export wrote {target / name}, which this one would replace")


def _write_manifest(folder: Path) -> list[str]:
    listed = {name: _fingerprint(folder / name) for name in files_in(folder) if name != MANIFEST}
    (folder / MANIFEST).write_text(json.dumps(listed, indent=1), encoding="utf-8")
    return list(listed)


def _seal_folder(new: Path, target: Path, ours: set[str]) -> None:
    """Lists the new folder's files, and links the user's own files into it."""
    listed = _write_manifest(new)
    for name in (*listed, MANIFEST):
        with open(new / name, "r+b") as file:
            os.fsync(file.fileno())
    if target.exists():
        others = set(files_in(target)) - ours
        _refuse_shared_names(target, others, listed)
        for folder, _, _ in os.walk(target):
            (new / Path(folder).relative_to(target)).mkdir(exist_ok=True)
        for name in others:
            os.link(target / name, new / name, follow_symlinks=False)
    for folder, _, _ in os.walk(new):
        sync_folder(Path(folder))


def _fingerprint(path: AnyPath) -> list[int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            size, checksum = size + len(block), crc32(block, checksum)
    return [size, checksum]


@contextlib.contextmanager
def _replacing(targets: Sequence[Path]) -> Iterator[list[Path]]:
    """Places to fill, which then take the names `targets`. The last rename decides for all."""
    staged = [temporary_beside(target) / target.name for target in targets]
    # If the process is killed between two renames, the old run is in sight, under these names.
    suffix = f".old-{new_mark()[:8]}"
    aside = [target.with_name(target.name[:200] + suffix) for target in targets]
    listed, is_written = ", ".join(map(str, targets)), False
    try:
        for new in staged:
            make_folders(new.parent)
        yield staged
        is_written = True
        for new, target, old in zip(staged, targets, aside, strict=True):
            # A folder cannot be swapped in one step, and any file but the last may have to go back.
            if target.is_dir() or (target.exists() and target != targets[-1]):
                os.replace(target, old)
            os.replace(new, target)
        for target in targets:
            sync_folder(target.parent)
        for leftover in (*aside, *(new.parent for new in staged)):
            remove(leftover)
    except BaseException as error:
        if is_written and not staged[-1].exists():
            left = [str(old) for old in aside if old.exists()]
            rest = f" You may delete {', '.join(left)}." if left else ""
            error.add_note(f"The new run is whole, at {listed}.{rest}")
            raise
        for new, target, old in zip(staged, targets, aside, strict=True):
            if is_written and not new.exists():
                os.replace(target, new)
            if old.exists():
                os.replace(old, target)
        for new in staged:
            with contextlib.suppress(OSError):
                remove(new.parent)
        error.add_note(f"Nothing has changed at {listed}.")
        raise
