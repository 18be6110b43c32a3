"""Saves that a SIGTERM or the clock asks for."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from functrain import checkpoint
from functrain.checkpoint import _hosts, _triggers


@pytest.fixture
def heard():
    """The signals that the program's own handler gets."""
    signals = []
    old = signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    yield signals
    signal.signal(signal.SIGTERM, old)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(_triggers, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_the_first_save_after_a_sigterm_is_written_at_once(tmp_path, heard):
    with checkpoint.Manager(tmp_path, every=100, preemption=True) as manager:
        assert not manager.save(1, 1)
        signal.raise_signal(signal.SIGTERM)
        assert not manager.preempted
        assert manager.save(2, 2)
        assert manager.preempted
        assert checkpoint.load(tmp_path / "step_2.safetensors") == 2
        assert not manager.save(3, 3)
    assert manager.preempted
    assert not heard
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]


def test_every_open_manager_hears_it_whichever_closes_first(tmp_path, heard):
    first, second, third = (
        checkpoint.Manager(tmp_path, every=100, prefix=prefix, preemption=True) for prefix in "abc"
    )
    first.close()
    signal.raise_signal(signal.SIGTERM)
    assert [manager.save(1, 1) for manager in (first, second, third)] == [False, True, True]
    third.close(), second.close(), second.close()
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]


def test_a_save_that_fails_is_still_owed(tmp_path, heard):
    with checkpoint.Manager(tmp_path, every=100, preemption=True) as manager:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(TypeError):
            manager.save(1, object())
        assert not manager.preempted
        assert manager.save(2, 2)
        assert manager.preempted


def test_a_handler_that_was_set_later_stays(tmp_path, heard):
    with checkpoint.Manager(tmp_path, preemption=True):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_still_be_ended(tmp_path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with checkpoint.Manager(tmp_path, preemption=True):
        worker = context.Process(target=lambda: (ready.set(), time.sleep(30)))
        worker.start()
        ready.wait(30)
        worker.terminate()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM


def test_bad_arguments_are_refused_and_leave_the_handler(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    for minutes in (0, -1, float("nan"), "30"):
        with pytest.raises((TypeError, ValueError), match="every_minutes"):
            checkpoint.Manager(tmp_path, every_minutes=minutes, preemption=True)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(checkpoint.Manager, tmp_path, preemption=True).result()
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(("every", "expected"), [(None, [3, 6, 9]), (4, [3, 4, 7, 8])])
def test_the_clock_runs_from_the_last_save(tmp_path, clock, every, expected):
    saved = []
    with checkpoint.Manager(tmp_path, every=every, every_minutes=1) as manager:
        for step in range(1, 11):
            clock.seconds += 25
            if manager.save(step, step):
                saved.append(step)
    assert saved == expected


def test_hosts_seldom_ask_for_the_time_and_are_not_late(clock, monkeypatch):
    asked = []
    monkeypatch.setattr(_hosts, "is_shared", lambda t: True)
    monkeypatch.setattr(_hosts, "from_first_process", lambda number: asked.append(1) or number)
    timer, due = _triggers.SaveTimer(30), []
    for call in range(1, 7201):
        clock.seconds += 0.5
        if timer.is_due(np.ones(1)):
            due.append(call)
            timer.restart()
    assert due == [3600, 7200]
    assert len(asked) < 120
