"""What commands write to standard error."""

import sys
from contextlib import AbstractContextManager

from functrain._core.progress import stopwatch
from functrain._core.tables import printable


def report(kind: str, message: str) -> None:
    print(f"functrain: {kind}: {printable(' '.join(message.split()))}", file=sys.stderr)


def progress(activity: str) -> AbstractContextManager[None]:
    return stopwatch(printable(activity))
