"""The files of one manager: `{prefix}{step}.safetensors` in one folder."""

import contextlib
import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from functrain._io.files import make_folders, remove_temporaries, sync_folder, temporary_of
from functrain.checkpoint._load import opened, verify
from functrain.checkpoint._save import Snapshot

SET_ASIDE = "set_aside"


@dataclass(frozen=True)
class Series:
    directory: Path
    prefix: str

    def path(self, step: int) -> Path:
        return self.directory / f"{self.prefix}{step}.safetensors"

    def steps(self) -> list[int]:
        """The steps that have a file, whole or not, in rising order."""
        steps = [self._step_of(path.name) for path in self._folder()]
        return sorted(step for step in steps if step is not None)

    def newest_first(self) -> list[Path]:
        """The series' files or, before it has any, those that were named like `step_007.ckpt`."""
        steps = self.steps()
        if steps:
            return [self.path(step) for step in reversed(steps)]
        numbered = []
        for path in self._folder():
            match = re.fullmatch(rf"{re.escape(self.prefix)}([0-9]+)(\.[A-Za-z]+)?", path.name)
            if match and path.suffix != ".tmp":
                numbered.append((int(match[1]), path))
        return [path for _, path in sorted(numbered, reverse=True)]

    def metrics(self, steps: list[int]) -> dict[int, float | None]:
        """The metrics of those of `steps` whose header can be read."""
        metrics = {}
        for step in steps:
            with (
                contextlib.suppress(ValueError, FileNotFoundError),
                opened(self.path(step)) as file,
            ):
                metrics[step] = file.index.metric
        return metrics

    def is_whole(self, step: int) -> bool:
        try:
            verify(self.path(step))
        except (ValueError, FileNotFoundError):
            return False
        return True

    def holds(self, step: int, snapshot: Snapshot) -> bool:
        """Whether the file of `step` was saved from the same values as `snapshot`."""
        try:
            with opened(self.path(step)) as file:
                return file.was_saved_from(snapshot.contents, snapshot.arrays)
        except (ValueError, FileNotFoundError):
            return False

    def set_aside(self, steps: list[int], *, copy: bool) -> Path:
        """Move or copy these steps' files to a new folder under `set_aside`, and return it."""
        folder = self._new_folder()
        for step in steps:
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

    def remove(self, step: int) -> None:
        path = self.path(step)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def remove_unfinished(self, up_to: int) -> None:
        """Remove what killed saves of the steps up to `up_to` have left."""
        leftovers = []
        for path in self._folder():
            step = self._step_of(temporary_of(path) or "")
            if step is not None and step <= up_to:
                leftovers.append(path)
        remove_temporaries(self.directory, leftovers)

    def _folder(self) -> list[Path]:
        return list(self.directory.iterdir()) if self.directory.exists() else []

    def _step_of(self, name: str) -> int | None:
        match = re.fullmatch(rf"{re.escape(self.prefix)}(0|[1-9][0-9]*)\.safetensors", name)
        return int(match[1]) if match else None

    def _new_folder(self) -> Path:
        make_folders(self.directory / SET_ASIDE)
        for number in itertools.count(1):
            folder = self.directory / SET_ASIDE / str(number)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        sync_folder(folder.parent)
        return folder
