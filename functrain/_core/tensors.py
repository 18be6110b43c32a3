"""torch tensors as numpy arrays, without importing torch."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import is_instance
from functrain._core.types import HostArray


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def to_numpy(tensor: Any) -> HostArray:
    """The tensor's values, with the same bits. The result may share the tensor's memory."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):  # numpy itself lacks these
        bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
        return np.asarray(bits.numpy().view(getattr(jnp, name)))
    return np.asarray(tensor.numpy())


def on_host(value: Any) -> HostArray:
    return to_numpy(value) if is_tensor(value) else np.asarray(value)


def plain(value: Any) -> Any:
    """A hyperparameter in Python's own types: a number for an array of one, a tuple for a list."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if hasattr(value, "item") and np.prod(value.shape) == 1:
        return value.item()
    return value
