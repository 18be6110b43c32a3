"""Writes the pickle of a torch file, without torch or any other class that the file names.

It extends pickle's Python implementation, since the C one imports every name that it writes.
"""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from functrain._core.tensors import is_tensor, to_numpy
from functrain._io.streaming import AnyArray, Deferred
from functrain.interop.files import modules, originals
from functrain.interop.files.placeholder import Global, PickledCall, Placeholder, call_of
from functrain.interop.files.tensors import DTYPES, STORAGE_CLASSES

_PROTOCOL = 2  # torch's default, and the only one that `weights_only=True` reads in full


@dataclass(frozen=True)
class _Storage:
    """Stands in the pickle for bytes that have a record of their own."""

    reference: tuple[str, Global, str, str, int]


class Pickler(pickle._Pickler):
    """Arrays become tensors, and placeholders the objects that they stand for.

    After `dumps`, `storages` holds the arrays whose bytes the pickle refers to, by position.
    """

    memo: dict[int, tuple[int, Any]]
    memoize: Callable[[object], None]
    save_reduce: Callable[..., None]

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL, fix_imports=False)
        self.storages: list[AnyArray] = []
        self._storage_keys: dict[object, int] = {}
        self._names: dict[Global, Global] = {}

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, obj: object) -> object:
        return obj.reference if isinstance(obj, _Storage) else None

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        is_new = id(obj) not in self.memo
        recipe = self._recipe(obj) if is_new else None
        if isinstance(recipe, Global):
            self._save_name(recipe)
        elif recipe is not None:
            self._save_call(obj, recipe)
        elif is_new and isinstance(obj, originals.NumpyArray):
            self.save_reduce(*np.asarray(obj).__reduce__(), obj=obj)
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def _recipe(self, obj: Any) -> Global | Placeholder | None:
        """The name or the call that makes `obj`, or `None` if pickle knows how."""
        if isinstance(obj, originals.NumpyArray):
            return None
        if isinstance(obj, modules.StateDict):
            return modules.as_module(obj)
        if isinstance(obj, Placeholder) and isinstance(obj._origin, Global):
            return obj._origin
        if isinstance(obj, Global | Placeholder):
            return obj
        original = originals.recipe(obj)
        if original is not None:
            return original
        if is_tensor(obj):
            return self._tensor(to_numpy(obj))
        if isinstance(obj, np.ndarray | jax.Array | Deferred) and obj.dtype.name in DTYPES:
            return self._tensor(obj)
        if isinstance(obj, jax.Array):
            raise TypeError(f"an array has dtype {obj.dtype}, which torch lacks. Cast it first.")
        if type(obj) is bytes and not obj:  # pickle would call `bytes`, which torch refuses
            return call_of(Global("_codecs", "encode"), "", "latin1")
        return None

    def _save_name(self, name: Global) -> None:
        outer, _, inner = name.name.rpartition(".")
        if name in self._names:
            self.save(self._names[name])  # a reference to the first use
        elif outer:  # this protocol has no dotted names
            self.save(call_of(Global("builtins", "getattr"), Global(name.module, outer), inner))
        else:
            self._file.write(pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode())
            self._names[name] = name
            self.memoize(name)

    def _save_call(self, obj: object, recipe: Placeholder) -> None:
        """As `save_reduce`, which would insist on the real class."""
        call = recipe._origin
        if not isinstance(call, PickledCall):
            raise TypeError(f"{recipe!r} was not read from a file, so its class is not known")
        self.save(call.function)
        self.save(recipe.args if call.args is None else call.args)
        if call.opcode == pickle.NEWOBJ_EX:
            self.save(recipe.kwargs)
        self._file.write(call.opcode)
        if id(obj) in self.memo:  # its own arguments hold it, and have made it already
            self._file.write(pickle.POP)
            self.save(obj)
            return
        self.memoize(obj)
        for element in recipe.elements:
            self._save_followed_by(pickle.APPEND, element)
        for key, value in recipe.items.items():
            self._save_followed_by(pickle.SETITEM, key, value)
        if recipe.state is not None:
            self._save_followed_by(pickle.BUILD, recipe.state)

    def _save_followed_by(self, opcode: bytes, *values: object) -> None:
        for value in values:
            self.save(value)
        self._file.write(opcode)

    def _tensor(self, array: AnyArray) -> Placeholder:
        key, stored = self._store(array)
        strides = []
        for axis, size in enumerate(array.shape):
            is_expanded = size != stored.shape[axis]
            strides.append(0 if is_expanded else math.prod(stored.shape[axis + 1 :]))
        offset, requires_grad = 0, False
        hooks: OrderedDict[int, object] = OrderedDict()
        view = (offset, tuple(array.shape), tuple(strides), requires_grad, hooks)
        if array.dtype.name in STORAGE_CLASSES:
            kind = Global("torch", STORAGE_CLASSES[array.dtype.name])
            storage = _Storage(("storage", kind, key, "cpu", stored.size))
            return call_of(Global("torch._utils", "_rebuild_tensor_v2"), storage, *view)
        kind = Global("torch.storage", "UntypedStorage")
        storage = _Storage(("storage", kind, key, "cpu", stored.nbytes))
        dtype = Global("torch", array.dtype.name)
        return call_of(Global("torch._utils", "_rebuild_tensor_v3"), storage, *view, dtype)

    def _store(self, array: AnyArray) -> tuple[str, AnyArray]:
        """The key and the values of its storage. Expanded axes and tied weights are stored once."""
        identity: object = id(array)
        if isinstance(array, np.ndarray):
            unexpanded = [slice(None) if stride else slice(1) for stride in array.strides]
            array = array[(*unexpanded, ...)]
            identity = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if identity not in self._storage_keys:
            self._storage_keys[identity] = len(self.storages)
            self.storages.append(array)
        return str(self._storage_keys[identity]), array
