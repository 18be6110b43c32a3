"""Forks 20 savers, kills each at another point of its save, and prints what each left.

A program of its own, because forking is safe only before JAX has started its threads.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np

from functrain import checkpoint

KILLS = 20
DISK_CALLS = {"open", "write", "seek", "flush", "fsync", "replace", "close"}


def state(value):
    return [np.full(20_000, value) for _ in range(12)]


def save(path, value, die_at=None):
    """Saves, and returns the number of calls that reach for the disk."""
    calls = 0

    def watch(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__name__ in DISK_CALLS:
            if calls == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            calls += 1

    sys.setprofile(watch)
    checkpoint.save(path, state(value))
    sys.setprofile(None)
    return calls


def main(path):
    for kill in range(KILLS):
        calls = save(path, 0)
        if (child := os.fork()) == 0:
            save(path, 1, die_at=round(kill * (calls - 1) / (KILLS - 1)))
            os._exit(0)
        killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        print(killed, np.unique(checkpoint.load(checkpoint.latest(path.parent), state(2))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
