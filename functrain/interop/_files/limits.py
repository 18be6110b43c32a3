"""What a file may ask of the reader. docs/pytorch-files.md states these numbers."""

from collections.abc import Iterable
from typing import Any

MAX_DEPTH = 100
MAX_ENTRIES = 20_000_000
MAX_KEY_PARTS = 1_000
MAX_KEY_BITS = 4_096


class BadFile(ValueError):
    """Why a file is refused, worded to follow "cannot load PATH:"."""


def cut_off(detail: str) -> BadFile:
    return BadFile(f"it is cut off or damaged ({detail}). Download or copy it again")


class Budget:
    """The memory that one load may allocate. It is charged first, so a refusal costs nothing."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self._spent = 0

    @staticmethod
    def default_cap(file_size: int) -> int:
        return 2**31 + 4 * file_size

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


def check_structure(root: Any) -> None:
    """Refuse what would hang whoever walks it: shared lists can double in size at each level."""
    measured: dict[int, tuple[int, int]] = {}

    def measure(node: Any, depth: int) -> tuple[int, int]:
        if not isinstance(node, dict | list | tuple | set | frozenset):
            return 1, 0
        if id(node) not in measured and depth < MAX_DEPTH:
            measured[id(node)] = (1, 0)  # what a reference back to this node counts for
            entries, height = 1, 0
            for child in node.values() if isinstance(node, dict) else node:
                child_entries, child_height = measure(child, depth + 1)
                entries, height = entries + child_entries, max(height, child_height)
            measured[id(node)] = (entries, height + 1)
        entries, height = measured.get(id(node), (1, 1))
        if depth + height > MAX_DEPTH:
            raise BadFile(f"it is nested more than {MAX_DEPTH} levels deep")
        if entries > MAX_ENTRIES:
            raise BadFile(f"it holds more than {MAX_ENTRIES:,} entries")
        return entries, height

    measure(root, 0)
