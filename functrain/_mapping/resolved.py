"""What `interop.resolve_mapping` returns: a plain mapping that remembers what was found out."""

from collections.abc import Mapping
from typing import Any

from functrain._mapping.layouts import Layout
from functrain._mapping.link import Link


class ResolvedLayout(Layout):
    """The layout of an entry's first leaf. It brings along all else that is known of the entry,
    so that a copy of the dict, or one with other keys, knows it too."""

    link: Link
    root: str
    """The start of the leaves' names, such as `params.`, that another tree may lack."""

    @classmethod
    def of(cls, link: Link, root: str) -> "ResolvedLayout":
        layout = cls(*link.layout)
        layout.link, layout.root = link, root
        return layout


class ResolvedMapping(dict[str, tuple[str, Layout]]):
    """Every value is a pair. The `None` entries, which are not, stay in `given`."""

    given: Mapping[str, Any] | None = None
    """The mapping that was resolved. It also serves the leaves that have no entry here."""
    ties: Mapping[str, str] = {}

    def copy(self) -> "ResolvedMapping":
        copied = ResolvedMapping(self)
        copied.given, copied.ties = self.given, self.ties
        return copied

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged
