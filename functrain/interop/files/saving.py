"""`interop.save`, and the way back for a file that `loading.read` has read."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from functrain._core.leaves import unbox
from functrain._core.tensors import is_tensor, to_numpy
from functrain._io import safetensors_file
from functrain._io.files import StrPath, atomic_write, local_path
from functrain._io.streaming import AnyArray
from functrain.interop.files import own_format, weights_only, zip_format
from functrain.interop.files.pickler import Pickler

SAFETENSORS_SUFFIX = ".safetensors"
TORCH_METADATA = {"format": "pt"}  # what transformers looks for in a safetensors file


def save(path: StrPath, obj: Any) -> None:
    """Write a file that `torch.load(path, weights_only=True)` opens. It needs no torch.

    Arrays of numpy, JAX and torch become tensors on the CPU, and numpy scalars Python numbers.
    A Namespace, Path, namedtuple or `Placeholder`, which torch would refuse, is written as its
    plain data, with a warning. The file is replaced whole or not at all.

    Args:
        path: Where to write. A name that ends in `.safetensors` gets that format, as the
            safetensors library and transformers read it.
        obj: Arrays and plain values, in any nest of dicts, lists and tuples. For safetensors,
            one flat dict from names to arrays.

    >>> import tempfile, jax.numpy as jnp
    >>> from functrain import interop
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     interop.save(f"{folder}/model.pt", {"weight": jnp.ones((2, 3), jnp.bfloat16)})
    ...     interop.load(f"{folder}/model.pt")["weight"].dtype
    dtype(bfloat16)
    """
    path = local_path(path)
    if path.suffix.lower() == SAFETENSORS_SUFFIX:
        safetensors_file.write(path, _flat_arrays(path, obj), TORCH_METADATA)
    else:
        save_for_torch(path, obj)


def save_like_original(path: StrPath, obj: Any) -> None:
    """Write a torch file back, so that the program that saved it gets its own classes again.

    Whatever `loading.read` gave is pickled as what it was: placeholders, numpy's arrays, devices
    and the like. Of the new entries, arrays become tensors on the CPU, and all else is pickled as
    it is, so give Python's numbers and not numpy's. A module that was read as its state_dict is
    written as the module, with the entries that this very dict holds now.

    Args:
        path: Where to write. The file is replaced whole or not at all.
        obj: The `value` of `loading.read`, with some entries replaced.
    """
    pickler = Pickler()
    pickled = pickler.dumps(obj)
    with atomic_write(local_path(path)) as file:
        zip_format.write(file, pickled, pickler.storages, f"writing {Path(path).name}")


def save_for_torch(path: Path, obj: Any, max_bytes: int | None = None) -> None:
    """Write torch's zip format, unless its tensors would take more than `max_bytes`."""
    plain, changes = weights_only.simplified(obj)
    pickler = Pickler()
    pickled = pickler.dumps(plain)
    if max_bytes is not None:
        check_size(path, sum(storage.nbytes for storage in pickler.storages), max_bytes)
    if changes:
        warnings.warn(
            f"{path}: so that torch.load(weights_only=True) opens it, saved "
            + ", ".join(sorted(changes)),
            stacklevel=3,
        )
    with atomic_write(path) as file:
        zip_format.write(file, pickled, pickler.storages)


def check_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(
            f"{path} would take {size:,} bytes, over the limit of {max_bytes:,}, since tensors "
            "that are expanded or share their storage are written out in full. If you trust the "
            "file, raise max_memory."
        )


def _flat_arrays(path: Path, obj: object) -> dict[str, AnyArray]:
    def refusal(problem: str) -> TypeError:
        return TypeError(
            f"cannot save {path}: safetensors holds one flat dict from names to arrays, and "
            f"{problem}. Save it under a name that ends in .pt, or with checkpoint.save."
        )

    if not isinstance(obj, Mapping):
        raise refusal(f"this is a {type(obj).__name__}")
    arrays: dict[str, AnyArray] = {}
    for name, boxed in obj.items():
        value = unbox(boxed)
        if not isinstance(name, str):
            raise refusal(f"the key {name!r} is not a string")
        if own_format.is_prng_key(value):
            raise refusal(f"{name!r} is a PRNG key")
        if is_tensor(value):
            arrays[name] = to_numpy(value)
        elif isinstance(value, np.ndarray | np.generic | jax.Array) and not np.ma.is_masked(value):
            arrays[name] = value
        else:
            raise refusal(f"{name!r} is a {type(value).__name__}")
    return arrays
