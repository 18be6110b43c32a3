"""`interop.load`."""

import functools
import os
import warnings
from pathlib import Path
from typing import Any

from functrain.interop._files import folders
from functrain.interop._files.reading import Contents, read_file

_MOST_NAMES_SHOWN = 20


def load(
    path: str | os.PathLike[str], *, verify: bool = False, max_memory: int | None = None
) -> Any:
    """Read a `torch.save` file, a safetensors file or a Hugging Face folder. It needs no torch.

    Tensors come back as memory-mapped numpy arrays; writing to them leaves the file alone. No code
    from the file is run: an object of a class that is not on the allow-list becomes a
    `Placeholder`, with a warning. A file that cannot be read raises a `ValueError` that says why.

    `verify` also checks the tensors against the zip format's checksums, which reads them all.
    `max_memory` caps the bytes allocated for one torch file, mapped tensors apart. Its default is
    2 GiB plus four times the file's size.

    >>> import tempfile, numpy as np
    >>> from functrain import interop
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     interop.save(f"{folder}/run.pt", {"model": {"bias": np.zeros(2, "float32")}, "step": 7})
    ...     interop.load(f"{folder}/run.pt")
    {'model': {'bias': array([0., 0.], dtype=float32)}, 'step': 7}
    """
    if max_memory is not None and not max_memory > 0:
        raise ValueError(f"max_memory must be a positive number of bytes, not {max_memory!r}")
    contents = read(Path(path), verify=verify, max_memory=max_memory)
    if names := sorted(contents.placeholders):
        hidden = len(names) - _MOST_NAMES_SHOWN
        listed = ", ".join(names[:_MOST_NAMES_SHOWN]) + f" and {hidden} more" * (hidden > 0)
        warnings.warn(
            f"{path}: no code from a file is run, so placeholders stand for {listed}", stacklevel=2
        )
    return contents.value


def read(path: Path, *, verify: bool = False, max_memory: int | None = None) -> Contents:
    read_one = functools.partial(read_file, verify=verify, max_memory=max_memory)
    if path.is_dir():
        path = folders.weights_in(path)
    if path.name.endswith(folders.INDEX_SUFFIX):
        return folders.read_shards(path, read_one)
    return read_one(path)
