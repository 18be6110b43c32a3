"""What an import found, where each fact came from, and what it assumed."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from functrain._core.tables import aligned


class Fact(NamedTuple):
    value: Any
    source: str


@dataclass
class RunReport:
    title: str
    facts: dict[str, Fact] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Assumptions for which another reading is as likely. The caller warns of these."""

    def assume(self, text: str, *, in_doubt: bool = False) -> None:
        if text not in self.assumed:
            self.assumed.append(text)
            if in_doubt:
                self.doubts.append(text)

    def __str__(self) -> str:
        rows = [(name, f"from {fact.source}") for name, fact in self.facts.items()]
        lines = [self.title]
        for heading, fact in zip(aligned(rows), self.facts.values(), strict=True):
            lines += [f"  {heading}", textwrap.indent(str(fact.value), " " * 6)]
        for heading, texts in (("Assumed:", self.assumed), ("Not used:", self.unused)):
            if texts:
                lines += [heading, *(_item(text) for text in texts)]
        return "\n".join(lines)


def _item(text: str) -> str:
    return textwrap.fill(text, 96, initial_indent="  - ", subsequent_indent="    ")
