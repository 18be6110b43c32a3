"""Any file that functrain reads, with its checksums checked."""

from pathlib import Path

import jax

from functrain import checkpoint
from functrain._core import safetensors_file
from functrain.checkpoint import _hosts
from functrain.cli._terminal import progress
from functrain.interop._files import loading
from functrain.interop._files.reading import Contents


def read(path: Path) -> Contents:
    with progress(f"reading {path}"):
        if not _is_ours(path):
            return loading.read(path, verify=True)
        with jax.enable_x64():  # so that 64-bit leaves keep their dtype
            return Contents(checkpoint.load(path), "functrain", verified=True)


def _is_ours(path: Path) -> bool:
    if path.is_dir():
        return (path / _hosts.INDEX).exists()
    with path.open("rb") as file:
        try:
            metadata = safetensors_file.read_header(file, path).metadata
        except ValueError:  # interop says what it is instead
            return False
    return any(key.startswith("functrain.") for key in metadata)
