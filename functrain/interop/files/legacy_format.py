"""The format before torch 1.6: five pickles in a row, then each storage's length and bytes."""

import pickle
from typing import Any

import numpy as np

from functrain.interop.files.limits import BadFile, Budget, cut_off
from functrain.interop.files.tensors import Array, StorageId
from functrain.interop.files.unpickler import Cursor, Unpickler

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
MAGIC = _MAGIC_NUMBER.to_bytes(10, "little")
_MAGIC_AS_TEXT = pickle.LONG + str(_MAGIC_NUMBER).encode()  # in pickle protocols 0 and 1
_VERSION = 1001


def is_legacy(head: bytes) -> bool:
    if head.startswith(pickle.PROTO):
        return MAGIC in head[:32]
    return head.startswith(_MAGIC_AS_TEXT)


def load(data: memoryview, budget: Budget, remember_classes: bool) -> tuple[Any, set[str]]:
    # Where a storage lies is known only after the pickle that uses it. So a first pass learns the
    # sizes, with the file's first bytes standing in for every storage.
    declared: dict[str, StorageId] = {}

    def stand_in(wanted: StorageId) -> Array:
        declared.setdefault(wanted.key, wanted)
        return np.frombuffer(Cursor(data, budget).take(wanted.nbytes), wanted.dtype)

    cursor = Cursor(data, Budget(budget.cap))
    _magic, version, _system = (Unpickler(cursor, stand_in).load() for _ in range(3))
    if not isinstance(version, int) or version != _VERSION:
        raise BadFile(f"its format version is not {_VERSION}")
    start = cursor.position
    Unpickler(cursor, stand_in, dry_run=True).load()
    keys = Unpickler(cursor, stand_in).load()
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in declared for k in keys):
        raise cut_off("its list of storages does not match its tensors")

    records = {}
    for key in keys:
        count = int.from_bytes(cursor.take(8), "little")
        records[key] = cursor.take(count * declared[key].dtype.itemsize)

    def storage(wanted: StorageId) -> Array:
        if wanted.key not in records or len(records[wanted.key]) != wanted.nbytes:
            raise cut_off(f"a storage of {wanted.nbytes:,} bytes is missing or has another size")
        return np.frombuffer(records[wanted.key], wanted.dtype)

    unpickler = Unpickler(Cursor(data[start:], budget), storage, remember_classes=remember_classes)
    return unpickler.load(), unpickler.unknown
