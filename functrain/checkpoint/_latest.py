"""Finding the checkpoint to resume from."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from functrain._io.files import StrPath, local_path, temporary_of
from functrain.checkpoint import _hosts
from functrain.checkpoint._format import NewerVersionError
from functrain.checkpoint._load import verify


class _Numbered(NamedTuple):
    numbers: list[int]
    path: Path
    word: str  # What stands between the prefix and the first number, without separators.


def latest(directory: StrPath, prefix: str = "") -> Path | None:
    """The whole checkpoint with the highest number in its name, or `None` if there is none.

    Several numbers, as in `epoch2_step300`, are compared in turn. A damaged checkpoint is passed
    over with a warning. So that another run is not resumed unnoticed, there is also a warning if
    the names that count are of more than one form.

    Args:
        directory: The folder to look in. It need not exist.
        prefix: Only names that start with this count. Where some have their number right after
            it, only those do, so `model_` passes over `model_ema_20` for `model_10`.

    >>> from functrain import checkpoint
    >>> folder = getfixture("tmp_path")
    >>> for step in (9, 10):
    ...     checkpoint.save(folder / f"step_{step}.safetensors", {"step": step})
    >>> checkpoint.latest(folder).name
    'step_10.safetensors'
    """
    candidates = _numbered(local_path(directory), prefix)
    exact = [each for each in candidates if not each.word]
    if prefix and exact:
        candidates = exact
    path = first_whole(each.path for each in sorted(candidates, reverse=True))
    if path is None:
        return None

    forms = {(each.word, len(each.numbers)): each.path.name for each in sorted(candidates)}
    if len(forms) > 1:
        warnings.warn(
            f"{directory} has checkpoints with names of several forms "
            f"({', '.join(forms.values())}). Taking {path.name}; pass a prefix to choose.",
            stacklevel=2,
        )
    elif prefix and not exact:
        warnings.warn(
            f"no checkpoint in {directory} has its number right after {prefix!r}. Taking "
            f"{path.name}; if that is the one you mean, pass its whole prefix.",
            stacklevel=2,
        )
    return path


def first_whole(paths: Iterable[Path]) -> Path | None:
    """The first checkpoint whose checksums hold, with a warning for each damaged one before it."""
    for path in paths:
        try:
            if _looks_like_checkpoint(path):
                verify(path)
                return path
        except NewerVersionError:
            raise  # Passing over it would quietly repeat finished work.
        except (ValueError, FileNotFoundError) as error:
            warnings.warn(f"passing over a checkpoint: {error}", stacklevel=3)
    return None


def _numbered(directory: Path, prefix: str) -> list[_Numbered]:
    if not directory.exists():
        return []
    found = []
    for path in directory.iterdir():
        if not path.name.startswith(prefix) or temporary_of(path) or path.suffix == ".tmp":
            continue
        rest = path.name.removeprefix(prefix)
        numbers = [int(digits) for digits in re.findall("[0-9]+", rest)]
        if numbers and _looks_like_checkpoint(path):
            word = re.split("[0-9]", rest)[0].strip("_-.= ")
            found.append(_Numbered(numbers, path, word))
    return found


def _looks_like_checkpoint(path: Path) -> bool:
    """Logs and pictures with a step in their name deserve no warning."""
    if path.is_dir():
        return (path / _hosts.INDEX).exists() or any(path.glob(f"{_hosts.SHARDS}*"))
    if not path.is_file():
        return False
    if path.suffix == ".safetensors":
        return True
    with open(path, "rb") as file:
        head = file.read(9)
    return len(head) == 0 or head[4:] == b"\0\0\0\0{"
