"""A script that saves each part in a file of its own, as AniGen and TransformerCVAE do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain._io.files import StrPath, local_path
from functrain.interop.files import loading
from functrain.interop.runs.folders import write_file
from functrain.interop.runs.saved_run import SavedRun


class SeveralFiles(SavedRun):
    description = "a script's files"

    def __init__(self, paths: Mapping[str, StrPath]) -> None:
        self._contents = {
            name: loading.read(path, passing_through=True) for name, path in paths.items()
        }
        tree = {name: contents.value for name, contents in self._contents.items()}
        super().__init__(Path(", ".join(map(str, paths.values()))), tree)
        formats = {self._contents[found.path[0]].format for _, found in self.models}
        self.has_model_order = all(name.startswith("torch ") for name in formats)

    def write(self, path: Any) -> None:
        if not isinstance(path, Mapping) or path.keys() != self.tree.keys():
            raise ValueError(f"path must be a dict with a file for each of {list(self.tree)}")
        for name, value in self.tree.items():
            write_file(local_path(path[name]), value, dict(self._contents[name].metadata))
