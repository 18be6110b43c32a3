"""What stands in for an object whose class is not on the allow-list, and its plain data."""

import argparse
import pathlib
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from functrain._core.records import Record


@dataclass(frozen=True)
class Global:
    """A class or a function, as a pickle names it."""

    module: str
    name: str


@dataclass(frozen=True, eq=False)
class PickledCall:
    """How a pickle makes an object. `args` is set only where they are not the placeholder's."""

    function: "Global | Placeholder"
    opcode: bytes = pickle.REDUCE
    args: tuple[Any, ...] | None = None


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """The data of an object that `load` did not build, because that would run its code.

    Indexing reads `contents`.

    Args:
        name: The class or function that the file names.
        args: What it would have been called with, such as a namedtuple's values.
        kwargs: The keywords of that call.
        state: Usually the object's attributes.
        items: The items of a subclass of dict.
        elements: The elements of a subclass of list.

    >>> pair = Placeholder("train.Pair", args=(3, 0.5))  # a namedtuple
    >>> step, loss = pair
    >>> pair, step, pair[1]
    (<Placeholder train.Pair>, 3, 0.5)
    """

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)
    _origin: Global | PickledCall | None = field(default=None, init=False)

    @property
    def contents(self) -> Any:
        """The one part that holds data, or a dict of the parts if several do."""
        parts = {}
        for part in ("args", "kwargs", "state", "items", "elements"):
            value = getattr(self, part)
            is_empty = isinstance(value, tuple | dict | list) and len(value) == 0
            if value is not None and not is_empty:
                parts[part] = value
        if len(parts) > 1:
            return parts
        return next(iter(parts.values()), ())

    def __getitem__(self, key: Any) -> Any:
        return self.contents[key]

    def __iter__(self) -> Any:
        return iter(self.contents)

    def __repr__(self) -> str:
        return f"<Placeholder {self.name}>"


def call_of(
    function: Global | Placeholder, *args: Any, opcode: bytes = pickle.REDUCE
) -> Placeholder:
    """The placeholder for what a pickle gets from `function(*args)`."""
    placeholder = Placeholder(function.name, args)
    placeholder._origin = PickledCall(function, opcode)
    return placeholder


def plain_data(value: Any) -> Any:
    """One level of `value` in built-in types, or `value` itself if there is nothing to change."""
    if isinstance(value, Placeholder):
        contents = value.contents
        has_no_data = isinstance(contents, tuple) and not contents
        return value.name if has_no_data else contents
    if isinstance(value, argparse.Namespace | Record):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, pathlib.PurePath | np.dtype):
        return str(value)
    if isinstance(value, frozenset):
        return set(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return value.tolist()
    return value


def describe_change(value: Any, plain: Any) -> str:
    name = value.name if isinstance(value, Placeholder) else type(value).__name__
    return f"{name} as {type(plain).__name__}"
