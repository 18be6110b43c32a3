"""A base class for small immutable pytrees whose constructor checks its arguments."""

import copy
from typing import Any, ClassVar, Self

import jax


class Record:
    """Subclasses name their array attributes and their fixed settings."""

    _arrays: ClassVar[tuple[str, ...]] = ()
    _settings: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        def flatten(record: Record) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            arrays = [(jax.tree_util.GetAttrKey(n), getattr(record, n)) for n in cls._arrays]
            return arrays, tuple(getattr(record, name) for name in cls._settings)

        def unflatten(settings: tuple[Any, ...], arrays: Any) -> Record:
            # JAX rebuilds pytrees with placeholders as leaves, which the checks would refuse.
            record = object.__new__(cls)
            vars(record).update(zip(cls._settings + cls._arrays, (*settings, *arrays), strict=True))
            return record

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _with(self, **arrays: Any) -> Self:
        record = copy.copy(self)
        vars(record).update(arrays)
        return record

    def __repr__(self) -> str:
        fields = ", ".join(f"{n}={getattr(self, n)}" for n in self._arrays + self._settings)
        return f"{type(self).__name__}({fields})"
