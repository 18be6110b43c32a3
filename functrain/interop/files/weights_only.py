"""Any value, in the few types that `torch.load(weights_only=True)` accepts."""

import collections
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from functrain._core.leaves import is_box, is_instance, path_name, quoted, unbox
from functrain._io.deferred import Deferred
from functrain.interop.files import modules, own_format
from functrain.interop.files.dtypes import DTYPES, Array
from functrain.interop.files.limits import MAX_DEPTH
from functrain.interop.files.placeholder import Global, Placeholder
from functrain.interop.files.plain import describe_change, plain_data

_Path = tuple[Any, ...]
_MAX_INTEGER_BITS = 255 * 8 - 1
# Each gives the value of a subclass in the base class, whatever the subclass overrides.
_SCALARS: dict[type, Any] = {
    bool: bool,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    bytearray: bytearray,
}


def simplified(value: object) -> tuple[object, set[str]]:
    """A copy of `value` that shares its arrays, and a phrase for each class that it lost."""
    simplifier = _Simplifier()
    return simplifier.copy(value, ()), simplifier.changes


class _Simplifier:
    def __init__(self) -> None:
        self.changes: set[str] = set()
        # Holds each original beside its copy, so that its id stays taken.
        self._copies: dict[int, tuple[object, Any]] = {}

    def copy(self, value: Any, path: _Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{_name(path[:5])} is nested more than {MAX_DEPTH} levels deep")
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, np.ndarray) and _has_torch_dtype(value):
            return self._remember(value, np.asarray(value))  # a subclass may pickle otherwise
        if isinstance(value, jax.Array | Deferred) and _has_torch_dtype(value):
            return value
        if value is None or _is_torchs_own(value):
            return value
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise ValueError(f"{_name(path)} is an integer of over 255 bytes, too long for torch")
        for kind, as_base_class in _SCALARS.items():
            if isinstance(value, kind):
                return as_base_class(value)
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            return self.copy(value.item(), path)
        if isinstance(value, np.dtype) and value.name in DTYPES:
            return Global("torch", value.name)
        return self._container(value, value, path)

    def _container(self, value: Any, original: object, path: _Path) -> Any:
        """Dicts and lists are remembered before they are filled, as they can hold their parents."""
        if isinstance(value, Mapping):
            return self._mapping(value, original, path)
        if isinstance(value, list):
            elements = self._remember(original, [])
            elements.extend(self._elements(value, path))
            return elements
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return self._remember(original, tuple(self._elements(value, path)))
        if isinstance(value, set):
            return {self._key(member, path) for member in value}
        if is_box(value):
            return self.copy(unbox(value), path)
        plain = self._plain(value, path)
        if type(plain) in (dict, list):
            return self._container(plain, original, path)
        return self.copy(plain, (*path, "contents"))

    def _elements(self, values: Iterable[object], path: _Path) -> list[object]:
        return [self.copy(value, (*path, index)) for index, value in enumerate(values)]

    def _mapping(self, value: Mapping[Any, Any], original: object, path: _Path) -> Any:
        empty: dict[Any, Any] = {}
        if isinstance(value, collections.Counter):
            empty = collections.Counter()
        elif type(value) in (collections.OrderedDict, modules.StateDict):
            empty = collections.OrderedDict()
        items = self._remember(original, empty)
        for key, item in value.items():
            plain_key = self._key(key, path)
            if plain_key in items:
                raise ValueError(f"two keys of {_name(path)} would be saved as the same value")
            items[plain_key] = self.copy(item, (*path, plain_key))
        if type(value) is collections.OrderedDict:
            # A state_dict's attribute `_metadata` holds its modules' versions.
            vars(items).update(self.copy(dict(vars(value)), path))
        return items

    def _key(self, key: Any, path: _Path) -> Any:
        if isinstance(key, tuple | frozenset):
            return tuple(self._key(part, path) for part in key)
        if isinstance(key, Placeholder):  # most often a member of an enum
            self.changes.add(f"{key.name} as tuple")
            return (key.name, *self._key(key.args, path))
        if isinstance(key, pathlib.PurePath):
            return self._plain(key, path)
        return self.copy(key, path)

    def _plain(self, value: object, path: _Path) -> Any:
        """The data of a value whose class torch would refuse."""
        plain = plain_data(value)
        if plain is not value:
            self.changes.add(describe_change(value, plain))
            return plain
        if np.ma.is_masked(value):
            raise TypeError(f"{_name(path)} is a masked array, which torch lacks. Fill it first.")
        if isinstance(value, np.ndarray | jax.Array):
            is_key = own_format.is_prng_key(value)
            remedy = "Save jax.random.key_data(key)" if is_key else "Cast it first"
            raise TypeError(f"{_name(path)} has dtype {value.dtype}, which torch lacks. {remedy}.")
        raise TypeError(
            f"{_name(path)} is a {type(value).__name__}, which torch.load(weights_only=True) "
            "cannot read. Turn it into dicts, lists, arrays and plain values."
        )

    def _remember(self, original: object, copy: Any) -> Any:
        self._copies[id(original)] = (original, copy)
        return copy


def _has_torch_dtype(array: Array | jax.Array | Deferred) -> bool:
    return array.dtype.name in DTYPES and not np.ma.is_masked(array)


def _is_torchs_own(value: object) -> bool:
    return any(is_instance(value, "torch", kind) for kind in ("Tensor", "dtype", "device"))


def _name(path: _Path) -> str:
    return quoted(path_name(path))
