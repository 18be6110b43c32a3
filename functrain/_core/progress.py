"""How far a long copy has come, on standard error."""

import sys
import time
from typing import Self

QUIET_BYTES = 100_000_000
QUIET_SECONDS = 2.0
_SECONDS_PER_UPDATE = 0.5
_SECONDS_PER_LOG_LINE = 10.0


class Progress:
    """Silent for work that is small or soon done, or that has no `activity` to name it.

    A terminal gets one line that changes, and a log gets a new line now and then.
    """

    def __init__(self, activity: str | None, total_bytes: int) -> None:
        self._activity, self._total, self._done = activity, total_bytes, 0
        self._is_wanted = activity is not None and total_bytes >= QUIET_BYTES and bool(sys.stderr)
        self._on_terminal = self._is_wanted and sys.stderr.isatty()
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._was_shown = False

    def advance(self, size: int) -> None:
        self._done += size
        if self._is_wanted and time.monotonic() >= self._due:
            self._show("\r" if self._on_terminal else "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._was_shown:
            self._show("\n")

    def _show(self, end: str) -> None:
        now = time.monotonic()
        amount = f"{self._done / 1e9:.1f} of {self._total / 1e9:.1f} GB"
        line = f"{self._activity}: {amount}, {now - self._start:.0f} s"
        print(line, end=end, file=sys.stderr, flush=True)
        self._due = now + (_SECONDS_PER_UPDATE if self._on_terminal else _SECONDS_PER_LOG_LINE)
        self._was_shown = True
