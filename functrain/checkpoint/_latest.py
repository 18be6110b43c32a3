"""Checkpoints' names, and finding the one to resume from."""

import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from functrain._io.files import AnyPath, StrPath, any_path
from functrain.checkpoint import _hosts
from functrain.checkpoint._format import NewerVersionError
from functrain.checkpoint._load import verify


class Name(NamedTuple):
    """What follows the prefix in a file's name."""

    numbers: list[int]
    word: str  # What stands before the first number, without separators.
    is_one_number: bool  # With nothing else but a suffix.


def parse_name(file_name: str, prefix: str) -> Name | None:
    """`None` for a name without the prefix or a number, and for that of an unfinished file."""
    if not file_name.startswith(prefix) or file_name.endswith(".tmp"):
        return None
    rest = file_name.removeprefix(prefix)
    numbers = [int(digits) for digits in re.findall("[0-9]+", rest)]
    if not numbers:
        return None
    word = re.split("[0-9]", rest)[0].strip("_-.= ")
    return Name(numbers, word, re.fullmatch(r"[0-9]+(\.[A-Za-z]+)?", rest) is not None)


def latest(directory: StrPath, prefix: str = "") -> AnyPath | None:
    """The whole checkpoint with the highest number in its name, or `None` if there is none.

    Several numbers, as in `epoch2_step300`, are compared in turn. A damaged checkpoint is passed
    over with a warning. If the names that count are of several forms, as `model_10` and `ema_20`
    are, a `ValueError` asks for a prefix.

    Args:
        directory: The folder to look in, or its URL. It need not exist.
        prefix: Only the names count that have their number right after this, so `model_` passes
            over `model_ema_20`. It is a `ValueError` if that leaves only such others.

    >>> from functrain import checkpoint
    >>> folder = getfixture("tmp_path")
    >>> for step in (9, 10):
    ...     checkpoint.save(folder / f"step_{step}.safetensors", {"step": step})
    >>> checkpoint.latest(folder).name
    'step_10.safetensors'
    """
    names = {}
    for path in paths_in(any_path(directory)):
        name = parse_name(path.name, prefix)
        if name and _looks_like_checkpoint(path):
            names[path] = name
    paths = sorted(names, key=lambda path: (names[path].numbers, path), reverse=True)

    if prefix and paths:
        exact = [path for path in paths if not names[path].word]
        if not exact:
            raise ValueError(
                f"no checkpoint in {directory} has its number right after {prefix!r}. If you "
                f"mean {paths[0].name}, pass its whole prefix."
            )
        paths = exact
    forms = {(names[path].word, len(names[path].numbers)): path.name for path in reversed(paths)}
    if len(forms) > 1:
        raise ValueError(
            f"{directory} has checkpoints with names of several forms "
            f"({', '.join(forms.values())}). Pass a prefix to choose, or load one by its name."
        )
    return first_whole(paths)


def first_whole(paths: Iterable[AnyPath]) -> AnyPath | None:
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


def paths_in(directory: AnyPath) -> list[AnyPath]:
    return list(directory.iterdir()) if directory.exists() else []


def _looks_like_checkpoint(path: AnyPath) -> bool:
    """Logs and pictures with a step in their name deserve no warning."""
    if path.is_dir():
        return (path / _hosts.INDEX).exists() or any(path.glob(f"{_hosts.SHARDS}*"))
    if not path.is_file():
        return False
    if path.suffix == ".safetensors":
        return True
    with path.open("rb") as file:
        head = file.read(9)
    return len(head) == 0 or head[4:] == b"\0\0\0\0{"
