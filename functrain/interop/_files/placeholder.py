"""What stands in for an object whose class is not on the allow-list."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """The data of an object that `load` did not build, because that would run its code.

    `name` is the class or function that the file names, and `args` and `kwargs` are what it
    would have been called with. `state` is usually the object's attributes. `items` and
    `elements` are filled for subclasses of dict and list. Indexing reads `contents`.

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

    @property
    def contents(self) -> Any:
        """The one part that holds data, or a dict of the parts if several do."""
        parts = {
            part: value
            for part in ("args", "kwargs", "state", "items", "elements")
            if (value := getattr(self, part)) is not None
            and not (isinstance(value, tuple | dict | list) and len(value) == 0)
        }
        return parts if len(parts) > 1 else next(iter(parts.values()), ())

    def __getitem__(self, key: Any) -> Any:
        return self.contents[key]

    def __iter__(self) -> Any:
        return iter(self.contents)

    def __repr__(self) -> str:
        return f"<Placeholder {self.name}>"
