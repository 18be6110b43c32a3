"""What commands write to standard error."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from functrain._core.tables import printable

TICK_SECONDS = 1.0
_TICKS_PER_LOG_LINE = 10


def report(kind: str, message: str) -> None:
    print(f"functrain: {kind}: {printable(' '.join(message.split()))}", file=sys.stderr)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Shows the activity and its time so far, once it has lasted long enough to wonder."""
    done, start, on_terminal = threading.Event(), time.monotonic(), sys.stderr.isatty()

    def show() -> None:
        ticks = 0
        while not done.wait(TICK_SECONDS):
            line = f"{printable(activity)} ... {time.monotonic() - start:.0f} s"
            if on_terminal or ticks % _TICKS_PER_LOG_LINE == 0:
                print(line, end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)
            ticks += 1
        if ticks and on_terminal:
            print(file=sys.stderr)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
