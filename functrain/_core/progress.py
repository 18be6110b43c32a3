"""How far long work has come, on standard error."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn, Self

from tqdm import tqdm

QUIET_BYTES = 100_000_000
QUIET_SECONDS = 2.0
SECONDS_PER_UPDATE = 1.0


class Progress:
    """A bar of bytes. It is silent for work that is small or soon done, or has no `activity`."""

    def __init__(self, activity: str | None, total_bytes: int) -> None:
        self._bar: tqdm[NoReturn] | None = None
        if activity is not None and total_bytes >= QUIET_BYTES:
            self._bar = tqdm(
                desc=activity,
                total=total_bytes,
                unit="B",
                unit_scale=True,
                delay=QUIET_SECONDS,
                mininterval=SECONDS_PER_UPDATE,
                disable=sys.stderr is None,
            )

    def advance(self, size: int) -> None:
        if self._bar is not None:
            self._bar.update(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def stopwatch(activity: str) -> Iterator[None]:
    """For work of unknown size: its time so far, once it has lasted long enough to wonder."""
    done = threading.Event()
    with tqdm(
        desc=activity, bar_format="{desc} ... {elapsed}", delay=SECONDS_PER_UPDATE, mininterval=0
    ) as bar:

        def tick() -> None:
            while not done.wait(SECONDS_PER_UPDATE):
                bar.update()

        thread = threading.Thread(target=tick, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
