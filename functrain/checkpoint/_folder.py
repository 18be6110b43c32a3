"""All that a manager does to files: list, read a header, write whole, move aside and delete."""

import contextlib
import functools
import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

from functrain._io.files import (
    AnyPath,
    atomic_write,
    deepest_first,
    make_folders,
    remove,
    remove_temporaries,
    sync_folder,
    temporary_of,
)
from functrain._io.stores import StorePath
from functrain.checkpoint._history import Retention, Saved, assumed_origin
from functrain.checkpoint._latest import parse_name, paths_in
from functrain.checkpoint._load import opened, take_loads, verify
from functrain.checkpoint._save import Snapshot

SET_ASIDE = "set_aside"


@dataclass(frozen=True)
class Folder:
    """The files `{prefix}{step}.safetensors` in `directory`, for a manager with `settings`."""

    directory: AnyPath
    prefix: str
    settings: Retention

    def path(self, step: int) -> AnyPath:
        return self.directory / f"{self.prefix}{step}.safetensors"

    def checkpoints(self) -> list[Saved]:
        """All of them, whole or not, by rising step."""
        checkpoints = []
        for path in paths_in(self.directory):
            step = self.step_of(path.name)
            saved = None if step is None else self.read(step)
            # Step 5 of the prefix `run1` has the name that step 15 of `run` would have.
            if saved and (saved.origin is None or saved.origin.prefix == self.prefix):
                checkpoints.append(saved)
        return sorted(checkpoints, key=lambda saved: saved.step)

    def named_by_hand(self) -> list[AnyPath]:
        """The files with names like `step_007.ckpt`, newest first."""
        numbered = []
        for path in paths_in(self.directory):
            name = parse_name(path.name, self.prefix)
            if name and name.is_one_number and self.step_of(path.name) is None:
                numbered.append((name.numbers, path))
        return [path for _, path in sorted(numbered, reverse=True)]

    def read(self, step: int) -> Saved | None:
        """What the header of this step's file says, or `None` if there is no such file."""
        try:
            with opened(self.path(step)) as file:
                metric, origin = file.index.metric, file.index.origin
        except FileNotFoundError:
            return None
        except ValueError:
            return Saved(step)
        if origin and f"{origin.prefix}{origin.lineage[origin.branch]}" == self.path(step).stem:
            return Saved(step, metric, origin)
        # What a renamed file records is about another name.
        return Saved(step, metric, assumed_origin(self.prefix, step, self.settings))

    def take_loaded_steps(self) -> list[int]:
        """The steps that this process has loaded since it last asked, in the order of loading."""
        return take_loads(self._real_directory, self.step_of)

    def is_whole(self, step: int) -> bool:
        try:
            verify(self.path(step))
        except (ValueError, FileNotFoundError):
            return False
        return True

    def holds(self, step: int, snapshot: Snapshot) -> bool:
        """Whether the file of `step` was saved from the same values as `snapshot`."""
        if snapshot.spans_hosts:
            return False
        try:
            with opened(self.path(step)) as file:
                return file.was_saved_from(snapshot.contents, snapshot.arrays)
        except (ValueError, FileNotFoundError):
            return False

    def detach(self, step: int, snapshot: Snapshot) -> Snapshot:
        return snapshot.detached(self._own_path(step))

    def write(self, step: int, snapshot: Snapshot, replaced: Saved | None) -> None:
        """It is a `FileExistsError` if the name has come to hold another file than `replaced`."""

        def check_unchanged() -> None:
            if self.read(step) not in (replaced, None):
                raise FileExistsError(f"another writer has saved {self.path(step)}")

        path = self._own_path(step)
        snapshot.write(path, replace=replaced is not None, last_check=check_unchanged)

    def set_aside(self, steps: list[int], *, copy: bool = False) -> AnyPath:
        """Move or copy these steps' files to a new folder under `set_aside`, and return it."""
        # The highest go last, so that after a kill a resume does not land in mid-run.
        names = [self.path(step).name for step in sorted(steps)]
        if isinstance(self.directory, StorePath):
            return _set_objects_aside(self.directory, names, copy)
        return _set_files_aside(self.directory, names, copy)

    def delete(self, step: int) -> None:
        remove(self.path(step))

    def delete_unfinished(self, up_to: int) -> None:
        """Delete what killed saves of the steps up to `up_to` have left."""
        if isinstance(self.directory, StorePath) or not self.directory.exists():
            return  # An upload that was never completed is no object.
        leftovers = []
        for path in self.directory.iterdir():
            step = self.step_of(temporary_of(path) or "")
            if step is not None and step <= up_to:
                leftovers.append(path)
        remove_temporaries(self.directory, leftovers)

    def step_of(self, file_name: str) -> int | None:
        name = parse_name(file_name, self.prefix)
        if name and file_name == self.path(name.numbers[0]).name:
            return name.numbers[0]
        return None

    @functools.cached_property
    def _real_directory(self) -> AnyPath:
        """Cached, so that a step which is not saved touches no disk."""
        return self.directory.resolve()

    def _own_path(self, step: int) -> AnyPath:
        path = self.path(step)
        if path.is_symlink():
            path.unlink(missing_ok=True)  # What it points to is not the manager's to replace.
        return path


def _set_files_aside(directory: Path, names: list[str], copy: bool) -> Path:
    make_folders(directory / SET_ASIDE)
    for number in itertools.count(1):
        folder = directory / SET_ASIDE / str(number)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    sync_folder(folder.parent)
    for name in names:
        path = directory / name
        with contextlib.suppress(FileNotFoundError):  # Another writer was faster.
            if not copy:
                path.rename(folder / name)
            elif path.is_dir():
                shutil.copytree(path, folder / name)
            else:
                shutil.copy2(path, folder / name)
    sync_folder(folder)
    sync_folder(directory)
    return folder


def _set_objects_aside(directory: StorePath, names: list[str], copy: bool) -> StorePath:
    folder = _claim_folder(directory / SET_ASIDE)
    for name in names:
        path = directory / name
        with contextlib.suppress(FileNotFoundError):  # Another writer was faster.
            objects = deepest_first(path.objects() or [path])
            before = [each.stat() for each in objects]
            for each in objects:
                each.copy_to(folder / each.relative_to(directory).as_posix())
            for each, copied in zip(objects, before, strict=True):
                if not copy and each.stat() == copied:  # or else we hold no copy of it
                    each.unlink(missing_ok=True)
    return folder


def _claim_folder(parent: StorePath) -> StorePath:
    """A folder that no other writer has. Only one of them can create an object in it."""
    taken = {path.name for path in paths_in(parent)}
    for number in itertools.count(1):
        if str(number) not in taken:
            folder = parent / str(number)
            with contextlib.suppress(FileExistsError):
                with atomic_write(folder / ".claimed", replace=False) as file:
                    file.write(b"functrain\n")
                break
    return folder
