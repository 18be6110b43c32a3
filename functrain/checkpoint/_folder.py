"""All that a manager does to files: list, read a header, write whole, move aside and delete."""

import contextlib
import functools
import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

from functrain._io.files import make_folders, remove_temporaries, sync_folder, temporary_of
from functrain.checkpoint._history import Retention, Saved, assumed_origin
from functrain.checkpoint._latest import parse_name, paths_in
from functrain.checkpoint._load import opened, take_loads, verify
from functrain.checkpoint._save import Snapshot

SET_ASIDE = "set_aside"


@dataclass(frozen=True)
class Folder:
    """The files `{prefix}{step}.safetensors` in `directory`, for a manager with `settings`."""

    directory: Path
    prefix: str
    settings: Retention

    def path(self, step: int) -> Path:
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

    def named_by_hand(self) -> list[Path]:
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

    def write(self, step: int, snapshot: Snapshot, *, replace: bool) -> None:
        """Without `replace`, it is a `FileExistsError` if another writer gets there first."""
        path = self.path(step)
        if path.is_symlink():
            path.unlink()  # What it points to is not the manager's to replace.
        snapshot.write(path, replace=replace)

    def set_aside(self, steps: list[int], *, copy: bool = False) -> Path:
        """Move or copy these steps' files to a new folder under `set_aside`, and return it."""
        folder = self._new_folder()
        # The highest go last, so that after a kill a resume does not land in mid-run.
        for step in sorted(steps):
            path = self.path(step)
            with contextlib.suppress(FileNotFoundError):  # Another writer was faster.
                if not copy:
                    path.rename(folder / path.name)
                elif path.is_dir():
                    shutil.copytree(path, folder / path.name)
                else:
                    shutil.copy2(path, folder / path.name)
        sync_folder(folder)
        sync_folder(self.directory)
        return folder

    def delete(self, step: int) -> None:
        path = self.path(step)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def delete_unfinished(self, up_to: int) -> None:
        """Delete what killed saves of the steps up to `up_to` have left."""
        leftovers = []
        for path in paths_in(self.directory):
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
    def _real_directory(self) -> Path:
        """Cached, so that a step which is not saved touches no disk."""
        return self.directory.resolve()

    def _new_folder(self) -> Path:
        make_folders(self.directory / SET_ASIDE)
        for number in itertools.count(1):
            folder = self.directory / SET_ASIDE / str(number)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        sync_folder(folder.parent)
        return folder
