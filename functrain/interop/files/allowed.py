"""The allow-list: for each name that a file may call, our own function that stands in for it.

Nothing here is imported by name, and nothing that comes from a file is ever called.
"""

import argparse
import collections
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functrain.interop.files import tensors
from functrain.interop.files.limits import BadFile, Budget, check_keys
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.files.tensors import DTYPES, STORAGE_DTYPES


class CheckpointState(NamedTuple):
    """DPR's checkpoint. A pickle holds a namedtuple's values, but not the names of its fields."""

    model_dict: Any
    optimizer_dict: Any
    scheduler_dict: Any
    offset: Any
    epoch: Any
    encoder_params: Any


# Names that real files only pass to the calls below.
_ARGUMENTS = {
    *STORAGE_DTYPES,
    *(f"ml_dtypes.{name}" for name in DTYPES),
    *(f"builtins.{name}" for name in ("dict", "list", "int", "float", "object")),
    *("torch.storage.UntypedStorage", "torch.Tensor", "torch.nn.parameter.Parameter"),
    "numpy.ndarray",
}
_RECONSTRUCT = "numpy._core.multiarray._reconstruct"
# These are placeholders until their state arrives: see `with_state`.
AWAITING_STATE = ("numpy.dtype", _RECONSTRUCT)
_RENAMED = {
    "__builtin__.": "builtins.",
    "copy_reg.": "copyreg.",
    "numpy.core.": "numpy._core.",
    "pathlib._local.": "pathlib.",
}


def modern_name(name: str) -> str:
    for old, new in _RENAMED.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def is_allowed(name: str) -> bool:
    return name in _CALLS or name in _ARGUMENTS or name in AWAITING_STATE or _is_dpr(name)


def call(budget: Budget, function: Any, args: Any) -> Any:
    """What calling `function` would have made, or a placeholder."""
    if not (isinstance(function, Placeholder) and isinstance(args, tuple)):
        raise BadFile("it calls something that is not a class or a function")
    name = function.name
    if name in _CALLS:
        # A file can pass one large argument many times over, and most calls copy theirs.
        sized = (str, bytes, bytearray, tuple, list, dict, set, frozenset)
        budget.charge(sum(8 + len(arg) if isinstance(arg, sized) else 8 for arg in args), name)
        rebuilt = _CALLS[name](budget, *args)
        if rebuilt is not None:
            return rebuilt
    if _is_dpr(name) and len(args) == len(CheckpointState._fields):
        return CheckpointState(*args)
    return Placeholder(name, args)


def with_state(budget: Budget, target: Any, state: Any) -> Any:
    """`target` with its pickled state: the same object, except for numpy's values."""
    if isinstance(target, Placeholder):
        target.state = state
        rebuilt: Any = None
        if target.name == "numpy.dtype":
            rebuilt = tensors.dtype_from(target.args, state)
        elif target.name == _RECONSTRUCT and isinstance(state, tuple) and len(state) == 5:
            _, shape, dtype, fortran, data = state
            rebuilt = tensors.array_from(budget, data, dtype, shape, bool(fortran))
        return target if rebuilt is None else rebuilt
    if type(target) in (argparse.Namespace, collections.OrderedDict) and isinstance(state, dict):
        budget.charge(64 * len(state), "its attributes")
        for key, value in state.items():
            if not isinstance(key, str) or key.startswith("__") or hasattr(type(target), key):
                raise BadFile(f"it replaces a method of {type(target).__name__}")
            vars(target)[key] = value
        return target
    raise BadFile(f"it sets the state of a {type(target).__name__}")


def _is_dpr(name: str) -> bool:
    return name.endswith(".CheckpointState")


def _tensor(budget: Budget, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    flags = rest[2] if len(rest) > 2 else None  # after requires_grad and the hooks
    return tensors.strided(budget, storage, storage.dtype, offset, shape, strides, flags)


def _untyped_tensor(budget: Budget, storage: Any, *args: Any) -> Any:
    offset, shape, strides, _requires_grad, _hooks, dtype, *flags = args
    return tensors.strided(budget, storage, dtype, offset, shape, strides, next(iter(flags), None))


def _tensor_subclass(budget: Budget, function: Any, _class: Any, args: Any, _state: Any) -> Any:
    return call(budget, function, args)


def _device_tensor(budget: Budget, data: Any, dtype: Any, *_: Any) -> Any:
    """XLA and other devices without storages save a copy on the CPU, maybe in a wider dtype."""
    if not (isinstance(data, np.ndarray) and isinstance(dtype, np.dtype)) or data.dtype.hasobject:
        return None
    budget.charge(data.size * dtype.itemsize, "its tensors")
    return np.array(data, DTYPES[dtype.name]) if dtype.name in DTYPES else None


def _first(_budget: Budget, value: Any, *_: Any) -> Any:
    return value


def _scalar(budget: Budget, dtype: Any, data: Any) -> Any:
    array = tensors.array_from(budget, data, dtype, (), False)
    return None if array is None else array[()]


def _from_buffer(budget: Budget, data: Any, dtype: Any, shape: Any, order: Any, *axes: Any) -> Any:
    array = tensors.array_from(budget, data, dtype, shape, order == "F")
    if array is None or not axes:
        return array
    return array.transpose(tensors.checked_sizes(axes[0], "order of axes"))


def _expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise BadFile(f"it has a {type(value).__name__} where a {kinds[0].__name__} belongs")
    return value


def _mapping(kind: type) -> Callable[..., Any]:
    def make(budget: Budget, items: Any = ()) -> Any:
        budget.charge(128 * len(_expect(items, dict, list, tuple)), "its dicts")
        if not isinstance(items, dict):
            check_keys((_expect(pair, list, tuple)[0] for pair in items), budget)
        return kind(dict(items))

    return make


def _set(kind: type) -> Callable[..., Any]:
    def make(budget: Budget, members: Any = ()) -> Any:
        budget.charge(256 + 64 * len(_expect(members, list, tuple)), "its sets")
        check_keys(members, budget)
        return kind(members)

    return make


def _bytes(_budget: Budget, data: Any = b"", encoding: Any = "latin1") -> bytes:
    if _expect(encoding, str) not in ("latin1", "latin-1"):  # a codec's name can import a module
        raise BadFile("it encodes bytes in a way that pickle does not")
    return bytes(data.encode("latin1") if isinstance(data, str) else _expect(data, bytes))


def _path(kind: type) -> Callable[..., Any]:
    def make(budget: Budget, *parts: Any) -> Any:
        budget.charge(32 * sum(len(_expect(part, str)) for part in parts), "its paths")
        return kind(*parts)

    return make


def _device(_budget: Budget, kind: Any, index: Any = None) -> Any:
    return _expect(kind, str) + ("" if index is None else f":{_expect(index, int)}")


def _old_style_object(_budget: Budget, cls: Any, _base: Any, value: Any) -> Any:
    """Pickle protocols 0 and 1 make every object this way."""
    if _expect(cls, Placeholder).name == "argparse.Namespace":
        return argparse.Namespace()
    return Placeholder(cls.name, () if value is None else (value,))


_IS_POSIX = isinstance(pathlib.Path(), pathlib.PurePosixPath)
_CALLS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_sparse_tensor": tensors.densified,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
    "torch.serialization._get_layout": _first,
    "torch.Size": lambda _, sizes: tensors.checked_sizes(sizes, "shape"),
    "torch.device": _device,
    "torch.torch_version.TorchVersion": _first,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "argparse.Namespace": lambda _: argparse.Namespace(),
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "collections.defaultdict": lambda _, factory=None: {},
    "builtins.set": _set(set),
    "builtins.frozenset": _set(frozenset),
    "builtins.complex": lambda _, real, imag: complex(_expect(real, float), _expect(imag, float)),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda budget, *args: bytearray(_bytes(budget, *args)),
    "_codecs.encode": _bytes,
    "copyreg._reconstructor": _old_style_object,
    "pathlib.Path": _path(pathlib.Path),
    "pathlib.PosixPath": _path(pathlib.Path if _IS_POSIX else pathlib.PurePosixPath),
    "pathlib.WindowsPath": _path(pathlib.PureWindowsPath if _IS_POSIX else pathlib.Path),
    "pathlib.PurePosixPath": _path(pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _path(pathlib.PureWindowsPath),
}
