"""The plain data of the objects that `load` returns, for formats that hold no classes."""

import argparse
import pathlib
from typing import Any

import numpy as np

from functrain._core.records import Record
from functrain.interop.files.placeholder import Placeholder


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
