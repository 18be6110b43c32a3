"""Writes the pickle of a torch file, in the few opcodes that `weights_only=True` accepts.

Python's pickler cannot do this without torch: it imports every function that it names.
"""

import collections
import math
import pathlib
import pickle
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import is_box, is_instance, path_name, shown, unbox
from functrain._core.tensors import is_tensor, to_numpy
from functrain.interop._files.dtypes import DTYPES, STORAGE_CLASSES
from functrain.interop._files.limits import MAX_DEPTH
from functrain.interop._files.placeholder import Placeholder
from functrain.interop._files.plain import describe_change, plain_data

_Path = tuple[Any, ...]


class Pickler:
    """After `dumps`, `storages` holds the arrays by key, and `simplified` what changed type."""

    def __init__(self) -> None:
        self.storages: list[Any] = []
        self.simplified: set[str] = set()
        self._out = bytearray()
        self._memo: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id stays taken
        self._storage_keys: dict[Any, int] = {}

    def dumps(self, value: Any) -> bytes:
        self._out += pickle.PROTO + b"\x02"
        self._value(value, ())
        return bytes(self._out + pickle.STOP)

    def _value(self, value: Any, path: _Path) -> None:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{_name(path[:5])} is nested more than {MAX_DEPTH} levels deep")
        if id(value) in self._memo:
            self._out += pickle.LONG_BINGET + struct.pack("<I", self._memo[id(value)][0])
        elif value is None:
            self._out += pickle.NONE
        elif isinstance(value, bool):
            self._out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif isinstance(value, int):
            self._integer(value, path)
        elif isinstance(value, float):
            self._out += pickle.BINFLOAT + struct.pack(">d", value)
        elif isinstance(value, str):
            text = value.encode("utf-8", "surrogatepass")
            self._out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        elif isinstance(value, complex):
            self._call("builtins.complex", (value.real, value.imag), path)
        elif isinstance(value, bytes):
            self._call("_codecs.encode", (value.decode("latin1"), "latin1"), path)
        elif isinstance(value, bytearray):
            self._call("builtins.bytearray", (bytes(value),), path)
        elif isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            self._value(value.item(), path)
        elif isinstance(value, np.dtype) and value.name in DTYPES:
            self._global(f"torch.{value.name}")
        elif is_instance(value, "torch", "dtype"):
            self._global(str(value))
        elif is_instance(value, "torch", "device"):
            self._call("torch.device", (str(value),), path)
        elif is_tensor(value):
            self._tensor(to_numpy(value))
            self._remember(value)
        elif isinstance(value, np.ndarray | jax.Array) and value.dtype.name in DTYPES:
            self._tensor(value)
            self._remember(value)
        else:
            self._container(value, value, path)

    def _container(self, value: Any, original: Any, path: _Path) -> None:
        if isinstance(value, collections.Counter):
            self._call("collections.Counter", (dict(value),), path)
        elif isinstance(value, Mapping):
            self._mapping(value, original, path)
        elif isinstance(value, list):
            self._out += pickle.EMPTY_LIST
            self._remember(original)
            self._sequence(value, pickle.APPENDS, path)
        elif isinstance(value, tuple) and not hasattr(value, "_fields"):
            self._sequence(value, pickle.TUPLE, path)
            self._remember(original)
        elif isinstance(value, set):
            self._call("builtins.set", ([self._key(member, path) for member in value],), path)
        elif is_box(value):
            self._value(unbox(value), path)
        elif type(plain := self._simplify(value, path)) in (dict, list):
            self._container(plain, original, path)  # remembered, as objects can hold their parents
        else:
            self._value(plain, (*path, "contents"))

    def _simplify(self, value: Any, path: _Path) -> Any:
        """The plain data of a value whose class `weights_only=True` would refuse."""
        if (plain := plain_data(value)) is not value:
            self.simplified.add(describe_change(value, plain))
            return plain
        if isinstance(value, np.ndarray | jax.Array):
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            remedy = "Save jax.random.key_data(key)" if is_key else "Cast it first"
            raise TypeError(f"{_name(path)} has dtype {value.dtype}, which torch lacks. {remedy}.")
        raise TypeError(
            f"{_name(path)} is a {type(value).__name__}, which torch.load(weights_only=True) "
            "cannot read. Turn it into dicts, lists, arrays and plain values."
        )

    def _key(self, key: Any, path: _Path) -> Any:
        if isinstance(key, tuple | frozenset):
            return tuple(self._key(part, path) for part in key)
        if isinstance(key, Placeholder):  # most often a member of an enum
            self.simplified.add(f"{key.name} as tuple")
            return (key.name, *self._key(key.args, path))
        if isinstance(key, pathlib.PurePath):
            return self._simplify(key, path)
        return key

    def _mapping(self, value: Mapping[Any, Any], original: Any, path: _Path) -> None:
        ordered = type(value) is collections.OrderedDict
        if ordered:
            self._call("collections.OrderedDict", (), path)
        else:
            self._out += pickle.EMPTY_DICT
        self._remember(original)
        keys = [self._key(key, path) for key in value]
        if len(set(keys)) < len(keys):
            raise ValueError(f"two keys of {_name(path)} would be saved as the same value")
        self._out += pickle.MARK
        for key, item in zip(keys, value.values(), strict=True):
            self._value(key, path)
            self._value(item, (*path, key))
        self._out += pickle.SETITEMS
        if ordered and vars(value):  # a state_dict's `_metadata` holds its modules' versions
            self._value(dict(vars(value)), path)
            self._out += pickle.BUILD

    def _tensor(self, array: Any) -> None:
        identity: tuple[Any, ...]
        stored, identity = array, (id(array),)
        if isinstance(array, np.ndarray):
            # An expanded axis is stored once, and so are tied weights.
            stored = array[(*(slice(None if step else 1) for step in array.strides), ...)]
            identity = (stored.ctypes.data, stored.shape, stored.strides, stored.dtype)
        key = self._storage_keys.setdefault(identity, len(self.storages))
        if key == len(self.storages):
            self.storages.append(stored)
        strides = tuple(
            math.prod(stored.shape[axis + 1 :]) if size == stored.shape[axis] else 0
            for axis, size in enumerate(array.shape)
        )
        storage_class = STORAGE_CLASSES.get(array.dtype.name)
        self._global(f"torch._utils._rebuild_tensor_{'v2' if storage_class else 'v3'}")
        self._out += pickle.MARK + pickle.MARK
        self._value("storage", ())
        self._global(f"torch.{storage_class or 'storage.UntypedStorage'}")
        self._values((str(key), "cpu", stored.size if storage_class else stored.nbytes))
        self._out += pickle.TUPLE + pickle.BINPERSID
        self._values((0, tuple(array.shape), strides, False))  # the offset first; no gradient
        self._call("collections.OrderedDict", (), ())  # no hooks
        self._values(() if storage_class else (array.dtype,))
        self._out += pickle.TUPLE + pickle.REDUCE

    def _integer(self, value: int, path: _Path) -> None:
        size = value.bit_length() // 8 + 1
        if size <= 4:
            self._out += pickle.BININT + struct.pack("<i", value)
        elif size <= 255:
            self._out += pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
        else:
            raise ValueError(f"{_name(path)} is an integer of over 255 bytes, too long for torch")

    def _values(self, values: Iterable[Any]) -> None:
        for value in values:
            self._value(value, ())

    def _sequence(self, values: Iterable[Any], closing: bytes, path: _Path) -> None:
        self._out += pickle.MARK
        for index, value in enumerate(values):
            self._value(value, (*path, index))
        self._out += closing

    def _global(self, name: str) -> None:
        module, _, attribute = name.rpartition(".")
        self._out += pickle.GLOBAL + f"{module}\n{attribute}\n".encode()

    def _call(self, name: str, args: tuple[Any, ...], path: _Path) -> None:
        self._global(name)
        self._sequence(args, pickle.TUPLE, path)
        self._out += pickle.REDUCE

    def _remember(self, value: Any) -> None:
        index = self._memo.setdefault(id(value), (len(self._memo), value))[0]
        self._out += pickle.LONG_BINPUT + struct.pack("<I", index)


def _name(path: _Path) -> str:
    return shown(path_name(path))
