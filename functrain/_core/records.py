"""A base class for small immutable pytrees whose constructor checks its arguments."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from functrain._core.types import PyTree


class Record:
    """Our subclasses name their array attributes and their fixed settings.

    A user's subclass need not. Its other attributes are leaves if they hold numbers or arrays,
    and settings otherwise.
    """

    _arrays: ClassVar[tuple[str, ...]] = ()
    _settings: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)

        def unflatten(static: tuple[Any, ...], values: Iterable[PyTree]) -> Record:
            names, settings = static
            return rebuilt(cls, dict(zip(names, values, strict=True)), dict(settings))

        jax.tree_util.register_pytree_with_keys(cls, _flatten, unflatten)

    def replace(self, **changes: object) -> Self:
        """A copy with these attributes changed.

        Args:
            **changes: The new value of each attribute to change. They are not checked.
        """
        record = copy.copy(self)
        vars(record).update(changes)
        return record

    def __repr__(self) -> str:
        fields = {**arrays_of(self), **settings_of(self)}
        listed = ", ".join(f"{name}={value}" for name, value in fields.items())
        return f"{type(self).__name__}({listed})"


def arrays_of(record: Record) -> dict[str, Any]:
    arrays = {name: getattr(record, name) for name in record._arrays}
    for name, value in _undeclared(record).items():
        if _holds_numbers(value):
            arrays[name] = value
    return arrays


def settings_of(record: Record) -> dict[str, Any]:
    settings = {name: getattr(record, name) for name in record._settings}
    for name, value in _undeclared(record).items():
        if not _holds_numbers(value):
            settings[name] = value
    return settings


def rebuilt(cls: type[Record], arrays: dict[str, Any], settings: dict[str, Any]) -> Record:
    """Without the constructor, whose checks would refuse the placeholders that JAX puts in."""
    record = object.__new__(cls)
    vars(record).update(arrays, **settings)
    if tuple(arrays) != cls._arrays:
        vars(record)["_arrays"] = tuple(arrays)  # a placeholder does not look like a number
    return record


def _flatten(record: Record) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    arrays = arrays_of(record)
    children = [(jax.tree_util.GetAttrKey(name), value) for name, value in arrays.items()]
    return children, (tuple(arrays), tuple(settings_of(record).items()))


def _undeclared(record: Record) -> dict[str, Any]:
    declared = {"_arrays", *record._arrays, *record._settings}
    return {name: vars(record)[name] for name in sorted(vars(record).keys() - declared)}


def _holds_numbers(value: PyTree) -> bool:
    numeric = (jax.Array, np.ndarray, np.generic, int, float)
    leaves = jax.tree.leaves(value)
    return any(isinstance(leaf, numeric) and not isinstance(leaf, bool) for leaf in leaves)
