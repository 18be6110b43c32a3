"""What a source does not prove is asked for, all of it in one error."""

import shlex
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from functrain._core.tables import printable


class Question(NamedTuple):
    text: str
    likely: str = "..."
    """The answer in the line to paste, as Python. `...` is no answer, and is asked again."""


class MissingFacts(ValueError):
    """The error that lists what a hand-over must be told.

    Args:
        title: The run's file, or what else it comes from.
        questions: By keyword, the `text` that says what it is, and its `likely` value as Python.

    >>> list(MissingFacts("run.pt", {"accumulate": Question("batches in an update")}).questions)
    ['accumulate']
    """

    def __init__(self, title: str, questions: dict[str, Question]) -> None:
        super().__init__(title, questions)
        self.title, self.questions = title, questions

    def __str__(self) -> str:
        return self._worded(lambda keyword, value: f"{keyword}={value}", ", ")

    def _worded(self, spell: Callable[[str, str], str], separator: str) -> str:
        lines = [f"{printable(self.title)} does not tell all that decides the run."]
        for keyword, question in self.questions.items():
            first, *code = map(printable, question.text.split("\n  "))
            text = f"Pass {spell(keyword, '')} {first}"
            lines.append(
                textwrap.fill(
                    text, 96, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
                )
            )
            lines += [f"    {line}" for line in code]
        answers = [spell(keyword, one.likely) for keyword, one in self.questions.items()]
        lines.append("Check the values in this line, fill in each ..., and add it:")
        return "\n".join([*lines, f"  {printable(separator.join(answers))}"])


def as_flags(error: MissingFacts) -> str:
    """The same message for the command line."""

    def spell(keyword: str, value: str) -> str:
        return f"--{keyword.replace('_', '-')} {value and shlex.quote(value)}".strip()

    return error._worded(spell, " ")


class Questions:
    def __init__(self, title: str, ignored: list[str]) -> None:
        self._title, self._ignored = title, ignored
        self.open: dict[str, Question] = {}
        self._to_ignore: dict[str, str] = {}

    def __contains__(self, keyword: str) -> bool:
        return keyword in self.open or (keyword == "ignore" and bool(self._to_ignore))

    def ask(self, keyword: str, text: str, likely: str = "...") -> None:
        self.open.setdefault(keyword, Question(text, likely))

    def ask_to_ignore(self, name: str, reason: str) -> None:
        if name not in self._ignored:
            self._to_ignore.setdefault(name, reason)

    def raise_if_any(self) -> None:
        questions = dict(self.open)
        if self._to_ignore:
            reasons = [f"{name!r} {reason}." for name, reason in self._to_ignore.items()]
            questions["ignore"] = Question(
                " ".join(["with what may be left aside.", *reasons]),
                repr([*self._ignored, *self._to_ignore]),
            )
        if questions:
            raise MissingFacts(self._title, questions)
