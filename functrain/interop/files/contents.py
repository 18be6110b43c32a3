"""What a reader is asked for, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Options:
    """The arguments of `loading.read`."""

    verify: bool
    max_memory: int | None
    remember_classes: bool
    passing_through: bool


class Omission(str):
    """A note which says that the value lacks some of the file's data."""


@dataclass(frozen=True)
class Contents:
    """A file's value, and what is known about the file.

    Attributes:
        value: Dicts, lists, arrays and plain values, nested as they were saved.
        format: The format's name, as `functrain inspect` prints it.
        size: The bytes that the file, or all files of a folder, take on disk.
        placeholders: The classes and functions that were not built.
        verified: Whether the file has checksums, and they were checked.
        metadata: The text that a safetensors file holds beside its arrays.
        notes: Where the value is not simply what the file holds, as clauses for a warning.
    """

    value: Any
    format: str
    size: int
    placeholders: frozenset[str] = frozenset()
    verified: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
