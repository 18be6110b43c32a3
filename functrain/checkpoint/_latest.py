"""Finding the checkpoint to resume from."""

import re
import warnings
from pathlib import Path

from functrain._core.files import StrPath, temporary_of
from functrain.checkpoint import _hosts
from functrain.checkpoint._format import NewerVersionError
from functrain.checkpoint._load import verify


def latest(directory: StrPath, prefix: str = "") -> Path | None:
    """The whole checkpoint with the highest number in its name, or `None` if there is none.

    Only names that start with `prefix` count. Several numbers, as in `epoch2_step300`, are
    compared in turn. A damaged checkpoint is passed over with a warning.

    >>> from functrain import checkpoint
    >>> folder = getfixture("tmp_path")
    >>> for step in (9, 10):
    ...     checkpoint.save(folder / f"step_{step}.safetensors", {"step": step})
    >>> checkpoint.latest(folder).name
    'step_10.safetensors'
    """
    if not Path(directory).exists():
        return None
    numbered = [
        (numbers, path)
        for path in Path(directory).iterdir()
        if path.name.startswith(prefix) and not temporary_of(path) and path.suffix != ".tmp"
        if (numbers := [int(n) for n in re.findall("[0-9]+", path.name.removeprefix(prefix))])
    ]
    for _, path in sorted(numbered, reverse=True):
        try:
            if _looks_like_checkpoint(path):
                verify(path)
                return path
        except NewerVersionError:
            raise  # Passing over it would quietly repeat, and then overwrite, finished work.
        except (ValueError, FileNotFoundError) as error:
            warnings.warn(f"passing over a checkpoint: {error}", stacklevel=2)
    return None


def _looks_like_checkpoint(path: Path) -> bool:
    """Logs and pictures with a step in their name deserve no warning."""
    if path.is_dir():
        return (path / _hosts.INDEX).exists() or any(path.glob(f"{_hosts.SHARDS}*"))
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(9)
    return path.suffix == ".safetensors" or len(head) == 0 or head[4:] == b"\0\0\0\0{"
