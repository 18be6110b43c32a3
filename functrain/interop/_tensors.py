"""Single arrays, between the host and either framework."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.extras import require
from functrain._core.types import HostArray
from functrain._io.streaming import AnyArray, Deferred, row_major, to_host


def owned(array: AnyArray) -> HostArray:
    """A contiguous, writable copy, which is what `torch.from_numpy` needs."""
    return row_major(to_host(array))


def memory_of(tensor: HostArray | Deferred) -> object:
    """The same for the names of a tied weight, and for no other two tensors that have values."""
    if isinstance(tensor, Deferred):
        return id(tensor)
    return tensor.ctypes.data, tensor.shape, tensor.strides, tensor.dtype


def to_torch(obj: Any) -> Any:
    """`obj` with a CPU tensor for each numpy or JAX array, ready for a `load_state_dict`.

    Args:
        obj: An array, or dicts, lists and tuples that hold arrays. Other values stay as they are.

    >>> to_torch({"bias": np.zeros(2, np.float32), "lr": 0.1})  # doctest: +SKIP
    {'bias': tensor([0., 0.]), 'lr': 0.1}
    """
    if isinstance(obj, Mapping):
        return {key: to_torch(value) for key, value in obj.items()}
    if type(obj) in (list, tuple):
        return type(obj)(map(to_torch, obj))
    if not isinstance(obj, np.ndarray | jax.Array | Deferred):
        return obj
    torch, array = require("torch", "torch"), owned(obj)
    if jnp.issubdtype(array.dtype, jnp.floating) and not np.issubdtype(array.dtype, np.floating):
        bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
