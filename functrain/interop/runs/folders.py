"""Runs that are a folder of files: reading those as one tree, and writing a new folder whole."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from functrain._io import safetensors_file
from functrain._io.files import (
    StrPath,
    local_path,
    make_folders,
    sync_folder,
    temporary_beside,
)
from functrain.checkpoint import write_json
from functrain.interop.files import folders, loading, saving
from functrain.interop.runs.saved_run import SavedRun


class FolderRun(SavedRun):
    """Its tree has an entry for each file that was read, under the file's name."""

    def __init__(self, path: Path, files: Iterable[Path]) -> None:
        self._metadata: dict[str, dict[str, str]] = {}
        tree = {}
        for file in files:
            name = file.relative_to(path).as_posix()
            if file.suffix == ".json":
                tree[name] = read_json(file)
            else:
                contents = loading.read(file, passing_through=True)
                tree[name], self._metadata[name] = contents.value, dict(contents.metadata)
        super().__init__(path, tree)
        self.has_model_order = not any(name.endswith(".safetensors") for name in tree)

    @classmethod
    def is_one(cls, folder: Path) -> bool:
        raise NotImplementedError

    def unused(self) -> list[str]:
        names = (file.relative_to(self.path).as_posix() for file in sorted(self.path.rglob("*")))
        unread = [name for name in names if name not in self.tree and (self.path / name).is_file()]
        return super().unused() + unread

    def write(self, path: StrPath) -> None:
        """The files that were not read go along as they are."""

        def read_files(folder: str, names: list[str]) -> list[str]:
            start = Path(folder).relative_to(self.path)
            return [name for name in names if (start / name).as_posix() in self.tree]

        with new_folder(path, self.is_one, self.description, self.path) as folder:
            # Only the contents are copied, since the original may be read-only.
            shutil.copytree(
                self.path,
                folder,
                ignore=read_files,
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )
            for subfolder in (folder, *filter(Path.is_dir, folder.rglob("*"))):
                subfolder.chmod(subfolder.stat().st_mode | 0o700)
            for name, value in self.tree.items():
                write_file(folder / name, value, self._metadata.get(name))


def write_file(path: Path, value: Any, metadata: dict[str, str] | None) -> None:
    if path.suffix == ".json":
        write_json(path, value)
    elif path.suffix == saving.SAFETENSORS_SUFFIX:
        safetensors_file.write(path, value, metadata, activity=f"writing {path.name}")
    else:
        saving.save_like_original(path, value)


def weight_files(folder: Path) -> list[Path]:
    """The file of a Hugging Face model's weights, or its shards."""
    weights = folders.weights_in(folder)
    if weights is None:
        return []
    if not weights.name.endswith(folders.INDEX_SUFFIX):
        return [weights]
    return [folder / name for name in sorted(set(folders.weight_map(weights).values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, and has a {type(value).__name__}")
    return value


@contextlib.contextmanager
def new_folder(
    path: StrPath, is_same_kind: Callable[[Path], bool], description: str, original: Path
) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` once it is whole and on the disk."""
    target = Path(os.path.realpath(local_path(path)))
    if target.exists() and not (target.is_dir() and (is_same_kind(target) or _is_empty(target))):
        raise FileExistsError(f"{path} exists, and is not {description}. Choose another path.")
    if original.resolve() in target.parents:
        raise ValueError(f"{path} is inside the original checkpoint. Choose a path beside it.")
    make_folders(target.parent)
    staged = temporary_beside(target)
    staged.mkdir()
    try:
        yield staged
        _sync(staged)
        _take_place(staged, target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    sync_folder(target.parent)


def _is_empty(folder: Path) -> bool:
    return not any(folder.iterdir())


def _sync(folder: Path) -> None:
    for entry in (*folder.rglob("*"), folder):
        if entry.is_dir():
            sync_folder(entry)
        else:
            with entry.open("rb+") as file:
                os.fsync(file.fileno())


def _take_place(staged: Path, target: Path) -> None:
    if not target.exists() or _is_empty(target):
        staged.replace(target)
        return
    # Folders cannot be swapped in one step. Until the old one is gone, it lies under another name.
    old = temporary_beside(target)
    target.replace(old)
    try:
        staged.replace(target)
    except OSError:
        old.replace(target)
        raise
    extra = [entry for entry in old.iterdir() if not (target / entry.name).exists()]
    for entry in extra:
        if not entry.name.endswith((".distcp", ".safetensors", ".bin", ".pt", ".index.json")):
            entry.replace(target / entry.name)  # the user's own files stay; stale state does not
    shutil.rmtree(old)
