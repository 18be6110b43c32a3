"""What makes a save due, beside the step: the clock, and a notice that the machine will go."""

import itertools
import os
import signal
import threading
import time
from typing import Any, ClassVar

import jax
from jax.experimental import multihost_utils

from functrain._core.types import PyTree
from functrain.checkpoint import _hosts

_MOST_CALLS_UNASKED = 100


class SaveTimer:
    """Says when `minutes` have passed since the last save."""

    def __init__(self, minutes: float) -> None:
        self._seconds = 60 * minutes
        self.restart()

    def restart(self) -> None:
        self._start, self._calls, self._next_asking = time.monotonic(), 0, 0

    def is_due(self, t: PyTree) -> bool:
        elapsed = time.monotonic() - self._start
        if not _hosts.is_shared(t):
            return elapsed >= self._seconds
        # The first host's clock counts. To ask it stalls every host, so it also says when to ask
        # again: after half of the calls that it expects until the time is up.
        self._calls += 1
        if self._calls < self._next_asking:
            return False
        calls_to_wait = 0
        if elapsed < self._seconds:
            expected = self._calls * (self._seconds - elapsed) / max(elapsed, 1e-9)
            calls_to_wait = max(1, int(min(expected / 2, self._calls, _MOST_CALLS_UNASKED)))
        calls_to_wait = _hosts.from_first_process(calls_to_wait)
        self._next_asking = self._calls + calls_to_wait
        return calls_to_wait == 0


class PreemptionNotice:
    """Listens for SIGTERM until it is closed. A process has one handler, which tells them all.

    In a cluster that handler is JAX's own, so that a signal to any process reaches every one.
    """

    _listening: ClassVar[list["PreemptionNotice"]] = []
    _old_handlers: ClassVar[list[Any]] = []  # One while ours is set, or else none.
    # JAX needs numbers that rise by one, which steps need not do.
    _calls: ClassVar["itertools.count[int]"] = itertools.count()

    def __init__(self) -> None:
        self.is_pending = False
        if not jax.distributed.is_initialized() and not self._old_handlers:
            if threading.current_thread() is not threading.main_thread():
                raise ValueError("preemption=True needs the main thread, which gets the signals")
            self._old_handlers.append(signal.signal(signal.SIGTERM, self._tell_all))
        self._listening.append(self)

    def has_come(self) -> bool:
        """In a cluster it is true at the same call on every process."""
        is_open = self in self._listening
        if is_open and multihost_utils.reached_preemption_sync_point(next(self._calls)):
            self._tell_all()
        return self.is_pending

    def close(self) -> None:
        if self in self._listening:
            self._listening.remove(self)
        if not self._listening:
            self.restore_handler()

    @classmethod
    def restore_handler(cls) -> None:
        if not cls._old_handlers:
            return
        old = cls._old_handlers.pop()
        # The program may have set another handler since, or JAX may have, unknown to Python.
        is_ours = signal.getsignal(signal.SIGTERM) == cls._tell_all
        if is_ours and not jax.distributed.is_initialized():
            signal.signal(signal.SIGTERM, signal.SIG_DFL if old is None else old)

    @classmethod
    def _tell_all(cls, *_: object) -> None:
        for notice in cls._listening:
            notice.is_pending = True


if hasattr(os, "register_at_fork"):
    # A pool ends its workers with SIGTERM, and would wait for ever if they ignored it.
    os.register_at_fork(after_in_child=PreemptionNotice.restore_handler)
