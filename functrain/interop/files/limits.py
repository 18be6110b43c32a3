"""What a file may ask of the reader. docs/pytorch-files.md states these numbers.

A pickle's instructions are counted before it is built: stepping over one is many times faster than
running it, and allocates nothing.
"""

import pickle
import pickletools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from functrain._io.streaming import Deferred

MAX_DEPTH = 100
MAX_ENTRIES = 20_000_000
MAX_KEY_PARTS = 1_000
MAX_KEY_BITS = 4_096

BYTES_PER_READ = 64  # about what one opcode or one argument leaves in memory
NEWLINE = re.compile(b"\n")

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
# How many bytes hold the length of an argument whose size is not fixed.
_LENGTH_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_BATCH = 100_000  # instructions between two checks


class BadFile(ValueError):
    """Why a file is refused, worded to follow "cannot load PATH:"."""


def cut_off(detail: str) -> BadFile:
    return BadFile(f"it is cut off or damaged ({detail}). Download or copy it again")


def too_deep() -> BadFile:
    return BadFile(f"it is nested more than {MAX_DEPTH} levels deep")


def too_many_entries() -> BadFile:
    return BadFile(f"it holds more than {MAX_ENTRIES:,} entries")


def memory_cap(file_size: int, max_memory: int | None) -> int:
    if max_memory is None:
        return 2**31 + 4 * file_size
    if not max_memory > 0:
        raise ValueError(f"max_memory must be a positive number of bytes, not {max_memory!r}")
    return max_memory


class Budget:
    """The memory that one load may allocate. It is charged first, so a refusal costs nothing."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self._spent = 0

    @property
    def left(self) -> int:
        return self.cap - self._spent

    def charge(self, size: int, what: str) -> None:
        self._spent += size
        if self._spent > self.cap:
            raise self.exceeded(what)

    def exceeded(self, what: str) -> BadFile:
        return BadFile(
            f"{what} would pass the memory cap of {self.cap:,} bytes. "
            "If you trust the file, raise max_memory"
        )


def check_keys(keys: Iterable[Any], budget: Budget) -> None:
    """Hashing walks a whole key, unguarded: a deep tuple would overflow the C stack."""
    for key in keys:
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                budget.charge(8 * len(part), "its keys")
                parts.extend(part)
            if len(parts) > MAX_KEY_PARTS:
                raise BadFile(f"a key has more than {MAX_KEY_PARTS:,} parts")
            if isinstance(part, int) and part.bit_length() > MAX_KEY_BITS:
                raise BadFile(f"a key is an integer of more than {MAX_KEY_BITS:,} bits")


class Extent(NamedTuple):
    """How large a value is once written out, with whatever it shares counted at each use."""

    entries: int = 1
    height: int = 0
    array_bytes: int = 0
    text_bytes: int = 0  # of its strings, and of every entry's dotted name


def measure(root: object, look_inside: Callable[[Any], Any] | None = None) -> Extent:
    """Refuse what would hang whoever walks `root`: shared lists can double at each level.

    Each container is visited once. `look_inside` gives the data of an object of another class.
    """
    measured: dict[int, tuple[object, Extent]] = {}  # holds each node, so that its id stays taken

    def visit(node: object, depth: int) -> Extent:
        if type(node) in _SMALL_TYPES:
            return _SINGLE
        if id(node) not in measured:
            measured[id(node)] = (node, _SINGLE)  # what a reference back to this node counts for
            measured[id(node)] = (node, first_visit(node, depth))
        extent = measured[id(node)][1]
        if depth + extent.height > MAX_DEPTH:
            raise too_deep()
        return extent

    def first_visit(node: object, depth: int) -> Extent:
        data = node if look_inside is None else look_inside(node)
        if isinstance(data, np.ndarray | Deferred):
            return Extent(array_bytes=data.nbytes)
        if isinstance(data, str | bytes | bytearray):
            return Extent(text_bytes=len(data))
        if data is node and not isinstance(data, dict | list | tuple | set | frozenset):
            return _SINGLE
        if depth >= MAX_DEPTH:
            raise too_deep()
        entries, height, array_bytes, text_bytes = 1, 0, 0, 0
        for key, child in _children(data):
            part = visit(child, depth + 1)
            entries += part.entries
            height = max(height, part.height)
            array_bytes += part.array_bytes
            text_bytes += part.text_bytes + part.entries * (1 + visit(key, 0).text_bytes)
            if entries > MAX_ENTRIES:
                raise too_many_entries()
        return Extent(entries, height + 1, array_bytes, text_bytes)

    try:
        return visit(root, 0)
    finally:
        measured.clear()  # the two functions hold each other, and would keep a mapped file open


_SINGLE = Extent()
_SMALL_TYPES = (int, float, bool, type(None))


def _children(data: object) -> Iterable[tuple[object, object]]:
    if isinstance(data, dict):
        return data.items()
    if isinstance(data, list | tuple | set | frozenset):
        return enumerate(data)
    return [(0, data)]


def check_instructions(data: memoryview, budget: Budget) -> None:
    """Raise if the pickle that `data` starts with has too many values or instructions.

    A malformed one passes, since the unpickler can say better what is wrong with it.
    """
    if len(data) <= min(MAX_ENTRIES, budget.left // BYTES_PER_READ):
        return  # too short to hold that many
    sizes, adds_value = _FIXED_SIZES, _ADDS_VALUE  # local names, for the loop's speed
    position, values, instructions = 0, 0, 0
    try:
        while True:
            for _ in range(_BATCH):
                code = data[position]
                values += adds_value[code]
                position += sizes[code] or _variable_size(data, position)
            instructions += _BATCH
            if values > MAX_ENTRIES:
                raise too_many_entries()
            if instructions * BYTES_PER_READ > budget.left:
                raise budget.exceeded("its pickle")
    except (LookupError, EOFError):
        return


def _variable_size(data: memoryview, position: int) -> int:
    argument = _OPCODES[data[position]].arg
    if argument is None:  # STOP
        raise EOFError
    start = position + 1
    if argument.n in _LENGTH_SIZES:
        size = _LENGTH_SIZES[argument.n]
        return 1 + size + int.from_bytes(data[start : start + size], "little")
    for _ in range(2 if argument.name == "stringnl_noescape_pair" else 1):
        newline = NEWLINE.search(data, start)
        if newline is None:
            raise EOFError
        start = newline.end()
    return start - position


def _fixed_size(code: int) -> int:
    """The length of the instruction, or 0 if it takes a closer look."""
    if code not in _OPCODES or code == pickle.STOP[0]:
        return 0
    argument = _OPCODES[code].arg
    if argument is None:
        return 1
    return 1 + argument.n if argument.n >= 0 else 0


def _adds_value(code: int) -> int:
    if code not in _OPCODES or code == pickle.MARK[0]:
        return 0
    return int(len(_OPCODES[code].stack_after) > len(_OPCODES[code].stack_before))


_FIXED_SIZES = [_fixed_size(code) for code in range(256)]
_ADDS_VALUE = [_adds_value(code) for code in range(256)]
