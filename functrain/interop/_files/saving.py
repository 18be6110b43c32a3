"""`interop.save`."""

import os
import warnings
from pathlib import Path
from typing import Any

from functrain._core.files import atomic_write
from functrain.interop._files import zip_format
from functrain.interop._files.pickler import Pickler


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a file that `torch.load(path, weights_only=True)` opens. It needs no torch.

    Arrays of numpy, JAX and torch become tensors on the CPU, and numpy scalars Python numbers.
    A Namespace, Path, namedtuple or `Placeholder`, which torch would refuse, is written as its
    plain data, with a warning. The file is replaced whole or not at all.

    >>> import tempfile, jax.numpy as jnp
    >>> from functrain import interop
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     interop.save(f"{folder}/model.pt", {"weight": jnp.ones((2, 3), jnp.bfloat16)})
    ...     interop.load(f"{folder}/model.pt")["weight"].dtype
    dtype(bfloat16)
    """
    pickler = Pickler()
    pickled = pickler.dumps(obj)
    if pickler.simplified:
        warnings.warn(
            f"{path}: so that torch.load(weights_only=True) opens it, saved "
            + ", ".join(sorted(pickler.simplified)),
            stacklevel=2,
        )
    with atomic_write(Path(path)) as file:
        zip_format.write(file, pickled, pickler.storages)
