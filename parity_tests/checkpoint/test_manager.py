import errno
import os
import threading

import numpy as np
import pytest

from functrain import checkpoint


def steps(folder):
    return sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*"))


@pytest.mark.parametrize(("mode", "best"), [("min", 4), ("max", 2)])
def test_keeps_the_last_and_the_best_across_restarts(tmp_path, mode, best):
    checkpoint.save(tmp_path / "ema_1.safetensors", 1)
    for step, metric in enumerate([np.nan, None, 9, 9, 1, 5, 5, 1, 4, 2, None, np.nan]):
        with checkpoint.Manager(tmp_path, every=2, keep_last=2, keep_best=mode) as manager:
            if manager.latest():
                manager.load()
            assert manager.save(step, step, metric=metric) == (step % 2 == 0)
    assert steps(tmp_path) == [best, 8, 10]
    assert checkpoint.load(manager.best()) == best
    assert manager.save(11, 11, force=True)
    assert manager.load() == 11
    assert (tmp_path / "ema_1.safetensors").exists()


def test_the_older_file_stays_until_the_newer_is_whole_and_a_load_waits(tmp_path, monkeypatch):
    manager = checkpoint.Manager(tmp_path, keep_last=1)
    manager.save(1, np.ones(3))
    manager.wait()
    writing, proceed = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (writing.set(), proceed.wait(60)))
    t = np.full(3, 2.0)
    manager.save(2, t)
    t[:] = 0
    assert writing.wait(60)
    assert steps(tmp_path) == [1]
    threading.Timer(0.05, proceed.set).start()
    assert manager.load().tolist() == [2, 2, 2]
    assert steps(tmp_path) == [2]


@pytest.mark.parametrize("call", [lambda m: m.save(3, 3), lambda m: m.wait(), lambda m: m.close()])
def test_a_failed_background_save_raises_from_the_next_call(tmp_path, monkeypatch, call):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = checkpoint.Manager(tmp_path, keep_last=1)
    manager.save(1, 1)
    manager.wait()
    monkeypatch.setattr(os, "fsync", full)
    manager.save(2, 2)
    with pytest.raises(OSError, match="the disk is full"):
        call(manager)
    assert manager.load() == 1


@pytest.mark.parametrize(
    ("name", "value"), [("every", 0), ("keep_last", 0), ("keep_best", True), ("prefix", "a/b")]
)
def test_bad_arguments_are_named(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        checkpoint.Manager(tmp_path, **{name: value})


def test_loading_from_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no whole"):
        checkpoint.Manager(tmp_path).load()
