"""`interop.save`, and the way back for a file that `loading.read` has read.

`save` writes only the few types that `torch.load(weights_only=True)` accepts.
"""

import collections
import pathlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from functrain._core.leaves import is_box, is_instance, path_name, quoted, unbox
from functrain._core.tensors import is_tensor, to_numpy
from functrain._io import safetensors_file
from functrain._io.files import AnyPath, StrPath, any_path, atomic_write
from functrain._io.streaming import AnyArray, Deferred
from functrain.interop.files import modules, own_format, zip_format
from functrain.interop.files.limits import MAX_DEPTH
from functrain.interop.files.pickler import Pickler
from functrain.interop.files.placeholder import Global, Placeholder, describe_change, plain_data
from functrain.interop.files.tensors import DTYPES, Array

SAFETENSORS_SUFFIX = ".safetensors"
TORCH_METADATA = {"format": "pt"}  # what transformers looks for in a safetensors file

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


def save(path: StrPath, obj: Any) -> None:
    """Write a file that `torch.load(path, weights_only=True)` opens. It needs no torch.

    Arrays of numpy, JAX and torch become tensors on the CPU, and numpy scalars Python numbers.
    A Namespace, AnyPath, namedtuple or `Placeholder`, which torch would refuse, is written as its
    plain data, with a warning. The file is replaced whole or not at all.

    Args:
        path: Where to write, or a URL. A name that ends in `.safetensors` gets that format, as the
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
    path = any_path(path)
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
    with atomic_write(any_path(path)) as file:
        zip_format.write(file, pickled, pickler.storages, f"writing {Path(path).name}")


def save_for_torch(path: AnyPath, obj: Any, max_bytes: int | None = None) -> None:
    """Write torch's zip format, unless its tensors would take more than `max_bytes`."""
    plain, changes = simplified(obj)
    pickler = Pickler()
    pickled = pickler.dumps(plain)
    size = sum(storage.nbytes for storage in pickler.storages)
    if max_bytes is not None:
        check_size(path, size, max_bytes)
    if changes:
        warnings.warn(
            f"{path}: so that torch.load(weights_only=True) opens it, saved "
            + ", ".join(sorted(changes)),
            stacklevel=3,
        )
    with atomic_write(path, size=size) as file:
        zip_format.write(file, pickled, pickler.storages)


def check_size(path: AnyPath, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(
            f"{path} would take {size:,} bytes, over the limit of {max_bytes:,}, since tensors "
            "that are expanded or share their storage are written out in full. If you trust the "
            "file, raise max_memory."
        )


def _flat_arrays(path: AnyPath, obj: object) -> dict[str, AnyArray]:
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
