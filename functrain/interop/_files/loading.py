"""`interop.load`."""

import functools
import warnings
from typing import Any

from functrain._core.files import StrPath, local_path
from functrain.interop._files import folders, own_format
from functrain.interop._files.contents import Contents
from functrain.interop._files.reading import read_file

_MOST_NAMES_SHOWN = 20


def load(path: StrPath, *, verify: bool = False, max_memory: int | None = None) -> Any:
    """Read a `torch.save` file, a safetensors file or a Hugging Face folder. It needs no torch.

    Tensors come back as memory-mapped numpy arrays; writing to them leaves the file alone. No code
    from the file is run: an object of a class that is not on the allow-list becomes a
    `Placeholder`, with a warning. A file that cannot be read raises a `ValueError` that says why.

    A safetensors file gives a flat dict. That holds for functrain's own checkpoints too, whose
    plain values are included and whose checksums are always checked.

    Args:
        path: The file or the folder. A file's format is told from its content.
        verify: Also check the tensors against the zip format's checksums, which reads them all.
        max_memory: The most bytes to allocate for one torch file, mapped tensors apart. The
            default is 2 GiB plus four times the file's size.

    >>> import tempfile, numpy as np
    >>> from functrain import interop
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     interop.save(f"{folder}/run.pt", {"model": {"bias": np.zeros(2, "float32")}, "step": 7})
    ...     interop.load(f"{folder}/run.pt")
    {'model': {'bias': array([0., 0.], dtype=float32)}, 'step': 7}
    """
    contents = read(path, verify=verify, max_memory=max_memory)
    if contents.placeholders:
        warnings.warn(
            f"{path}: no code from a file is run, so placeholders stand for "
            + _listed(sorted(contents.placeholders)),
            stacklevel=2,
        )
    if contents.format == own_format.FORMAT:
        return own_format.by_name(contents.value)
    return contents.value


def read(path: StrPath, *, verify: bool = False, max_memory: int | None = None) -> Contents:
    """What `load` reads, with the facts about the file and without warnings."""
    path = local_path(path)
    read_one = functools.partial(read_file, verify=verify, max_memory=max_memory)
    if path.is_dir():
        path = folders.weights_in(path)
    if path.name.endswith(folders.INDEX_SUFFIX):
        return folders.read_shards(path, read_one)
    return read_one(path)


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        return f"{shown} and {len(names) - _MOST_NAMES_SHOWN} more"
    return shown
