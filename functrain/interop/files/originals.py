"""Values that act as the plain ones that `load` gives, but remember what they were in the file.

A `torch.device` loads as a string and a numpy array looks like a tensor, so without these classes
neither could be written back as itself.
"""

import copy
from typing import Any, Self

import numpy as np

from functrain._io.streaming import Deferred
from functrain.interop.files import allowed
from functrain.interop.files.placeholder import Global, Placeholder
from functrain.interop.files.tensors import DTYPES, Array, DType

_TORCH_DTYPE = {"torch": True}


class _Remembers:
    original: Placeholder | None = None  # the call that made the value


class Text(_Remembers, str):
    """A device, a layout or a version of torch."""


class Size(_Remembers, tuple[int, ...]):
    """A `torch.Size`."""


class DefaultDict(_Remembers, dict[Any, Any]):
    """A `defaultdict`, whose factory is not called here."""


class Parameter(_Remembers, np.ndarray[Any, Any]):
    """A `torch.nn.Parameter`. An array that is computed from one is written as a plain tensor."""


class DeferredParameter(_Remembers, Deferred):
    """New values for a `Parameter`."""


class CheckpointState(_Remembers, allowed.CheckpointState):
    """DPR's namedtuple, from whichever module defined it."""

    def _replace(self, **fields: Any) -> Self:
        replaced = super()._replace(**fields)
        replaced.original = self.original
        return replaced


class NumpyArray(np.ndarray[Any, Any]):
    """An array that was numpy's in the file too, such as the state of a random generator."""


def torch_dtype(name: str) -> DType:
    return np.dtype(DTYPES[name], metadata=_TORCH_DTYPE)


def remembering(value: Any, call: Placeholder) -> Any:
    """`value`, which we made in place of `call`, in a class that keeps the difference."""
    marked: _Remembers
    if isinstance(value, np.ndarray) and call.name.startswith("numpy."):
        return value.view(NumpyArray)
    if isinstance(value, np.ndarray) and call.name.startswith("torch._utils._rebuild_parameter"):
        marked = value.view(Parameter)
    elif type(value) is str:
        marked = Text(value)
    elif call.name == "torch.Size":
        marked = Size(value)
    elif call.name == "collections.defaultdict":
        marked = DefaultDict()
    elif isinstance(value, allowed.CheckpointState):
        marked = CheckpointState(*value)
    else:
        return value
    marked.original = call
    return marked


def recipe(value: object) -> Global | Placeholder | None:
    """The name or the call that gives `value` its class back, with the data that it has now."""
    if isinstance(value, np.dtype) and value.metadata == _TORCH_DTYPE:
        return Global("torch", value.name)
    if not isinstance(value, _Remembers) or value.original is None:
        return None
    call = copy.copy(value.original)
    if isinstance(value, DefaultDict):
        call.items = value
    elif isinstance(value, CheckpointState):
        call.args = tuple(value)
    return call


def in_place_of(old: object, new: Array | Deferred) -> Array | Deferred:
    """`new`, as a Parameter with the same attributes if `old` is one."""
    if not isinstance(old, Parameter) or old.original is None:
        return new
    parameter: Parameter | DeferredParameter
    if isinstance(new, Deferred):
        parameter = DeferredParameter(new.shape, new.dtype, new.make)
    else:
        parameter = new.view(Parameter)
    parameter.original = copy.copy(old.original)
    parameter.original.args = (new, *old.original.args[1:])
    return parameter
