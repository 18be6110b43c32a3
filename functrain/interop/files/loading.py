"""`interop.load`."""

import warnings
from typing import Any

from functrain._core.selectors import listed
from functrain._io.files import StrPath, any_path
from functrain.interop.files import distributed, folders, own_format
from functrain.interop.files.contents import Contents, Options
from functrain.interop.files.reading import read_file

_MOST_NAMES_SHOWN = 20


def load(path: StrPath, *, verify: bool = False, max_memory: int | None = None) -> Any:
    """Read a `torch.save` file, a safetensors file or a checkpoint's folder. It needs no torch.

    Tensors come back as memory-mapped numpy arrays, so the file may be larger than memory.
    Writing to them leaves the file alone. No code from the file is run: an object of a class that
    is not on the allow-list becomes a `Placeholder`, with a warning. A file that cannot be read
    raises a `ValueError` that says why.

    A folder may be Hugging Face's, or that of `torch.distributed.checkpoint`, whose tensors are
    joined in memory, or in a temporary file if they would take over half of it. A pickled module
    and a TorchScript archive give their `state_dict`.

    A safetensors file gives a flat dict. That holds for functrain's own checkpoints too, whose
    plain values are included and whose checksums are always checked.

    Args:
        path: The file or the folder, or its URL. A file's format is told from its content.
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
    contents = read(path, verify=verify, max_memory=max_memory, remember_classes=False)
    remarks = list(contents.notes[:_MOST_NAMES_SHOWN])
    if contents.placeholders:
        names = listed(sorted(contents.placeholders), _MOST_NAMES_SHOWN)
        remarks.insert(0, f"no code from a file is run, so placeholders stand for {names}")
    if remarks:
        warnings.warn(f"{path}: {'; '.join(remarks)}", stacklevel=2)
    if contents.format == own_format.FORMAT:
        return own_format.by_name(contents.value)
    return contents.value


def read(
    path: StrPath,
    *,
    verify: bool = False,
    max_memory: int | None = None,
    remember_classes: bool = True,
    passing_through: bool = False,
) -> Contents:
    """What `load` reads, with the facts about the file and without warnings.

    With `remember_classes`, some strings, tuples, dicts and arrays come in the subclasses of
    `originals`, so that `saving.save_like_original` can write them back as what they were.

    `passing_through` is for a caller who only copies the tensors elsewhere. They may then be
    read-only, and those of a distributed checkpoint are `Deferred`.
    """
    path = any_path(path)
    options = Options(verify, max_memory, remember_classes, passing_through)
    if path.is_file() and path.suffix == distributed.SHARD_SUFFIX:
        raise ValueError(
            f"cannot load {path}: it is one rank's part of a torch.distributed.checkpoint. "
            f"Pass the checkpoint's folder, {path.parent}."
        )
    if path.name == distributed.METADATA:
        return distributed.read(path.parent, options)
    if path.is_dir():
        weights = folders.weights_in(path)
        if weights is None and distributed.is_checkpoint(path):
            return distributed.read(path, options)
        if weights is None:
            raise folders.no_weights_in(path)
        path = weights
    if path.name.endswith(folders.INDEX_SUFFIX):
        return folders.read_shards(path, options)
    return read_file(path, options)
