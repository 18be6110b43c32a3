"""Roll-backs, repeated saves, second runs and second writers in a manager's folder."""

import contextlib
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from functrain import checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def manager_of(folder, **options):
    return checkpoint.Manager(folder, background=False, **options)


def contents(folder):
    return sorted(checkpoint.load(path) for path in folder.glob("*.safetensors"))


def flip_last_byte(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("way", ["manager.load", "checkpoint.load", "restart"])
def test_a_roll_back_sets_the_abandoned_steps_aside(tmp_path, way, background):
    options = {"keep_last": 3, "keep_best": "min", "background": background}
    manager = checkpoint.Manager(tmp_path, **options)
    for step in (80, 90, 100):
        manager.save(step, f"old {step}", metric=-step)
    manager.wait()
    if way == "manager.load":
        manager.load(step=80)
    elif way == "checkpoint.load":
        checkpoint.load(tmp_path / "step_80.safetensors")
    else:
        manager = checkpoint.Manager(tmp_path, **options)
    with pytest.warns(UserWarning, match=r"steps 90 to 100, in .*Step 100 had the best"):
        manager.save(85, "new 85", metric=0)
    manager.save(90, "new 90", metric=0)

    assert manager.load() == checkpoint.Manager(tmp_path).load() == "new 90"
    assert checkpoint.latest(tmp_path) == manager.latest()
    assert checkpoint.load(manager.best()) == "old 80"
    assert contents(tmp_path / "set_aside" / "1") == ["old 100", "old 90"]


@pytest.mark.parametrize("way", ["load", "pass over"])
def test_a_roll_back_also_abandons_steps_below_its_first_save(tmp_path, way):
    manager = manager_of(tmp_path, every=20)
    for step in (80, 90, 110):
        manager.save(step, step, force=True)
    if way == "load":
        manager.load(step=80)
    else:
        for step in range(81, 100):
            manager.save(step, step)
    with pytest.warns(UserWarning, match="steps 90 to 110"):
        manager.save(100, 100)
    assert contents(tmp_path) == [80, 100]


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_a_file_at_a_step_passed_over_stays_only_if_it_has_that_state(tmp_path, resumed, restart):
    manager = manager_of(tmp_path, every=10)
    manager.save(5, "old", force=True)
    if restart:
        manager = manager_of(tmp_path, every=10)
    manager.save(5, "old" if resumed else "other")
    with contextlib.nullcontext() if resumed else pytest.warns(UserWarning, match="of step 5"):
        manager.save(10, "new")
    assert ("old" in contents(tmp_path)) == resumed


def test_a_roll_back_by_one_save_overwrites_nothing(tmp_path):
    manager = manager_of(tmp_path)
    manager.save(1, 1)
    manager.save(2, "old")
    checkpoint.load(tmp_path / "step_1.safetensors")
    with pytest.warns(UserWarning, match="of step 2"):
        manager.save(2, "new")
    assert (manager.load(), contents(tmp_path / "set_aside" / "1")) == ("new", ["old"])


def test_loading_an_old_step_to_look_at_it_is_no_roll_back(tmp_path):
    manager = manager_of(tmp_path)
    for step in (1, 2, 3):
        manager.save(step, step)
    manager.load(step=1)
    manager.save(3, 3, force=True)
    manager.load(step=1)
    manager.save(4, 4)
    assert contents(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize(("restart", "again"), [(False, 30), (False, 31), (True, 30)])
def test_a_forced_save_of_the_same_step_keeps_its_metric(tmp_path, restart, again):
    manager = manager_of(tmp_path, keep_last=1, keep_best="min")
    manager.save(30, np.int32(30), metric=0.1)
    if restart:
        manager = manager_of(tmp_path, keep_last=1, keep_best="min")
    manager.save(30, np.int32(again), force=True)
    manager.save(40, np.int32(40), metric=0.5)
    assert checkpoint.load(manager.best()) == again


@pytest.mark.parametrize("metric", [0.9, np.nan, None])
def test_a_new_run_does_not_overwrite_the_old_one(tmp_path, metric):
    manager_of(tmp_path, keep_best="min").save(10, "old", metric=0.1)
    manager = manager_of(tmp_path, keep_last=1, keep_best="min")
    with pytest.warns(UserWarning, match="Step 10 had the best metric"):
        manager.save(10, "new", metric=metric)
    manager.save(20, "newer", metric=0.5)
    assert checkpoint.load(manager.best()) == "newer"
    assert contents(tmp_path / "set_aside" / "1") == ["old"]


def test_a_failed_save_over_the_only_checkpoint_leaves_it_in_place(tmp_path):
    manager_of(tmp_path).save(10, "old")
    with pytest.warns(UserWarning, match="sets aside"), pytest.raises(ValueError, match="reserves"):
        manager_of(tmp_path).save(10, {"__metadata__": np.ones(1)})
    assert manager_of(tmp_path).load() == "old"


@pytest.mark.parametrize(
    "call", [lambda m: m.save(10, 10), lambda m: m.best(), lambda m: m.close()]
)
def test_metrics_that_come_only_between_saves_get_one_warning(tmp_path, call):
    manager = manager_of(tmp_path, every=10, keep_best="min")
    assert not manager.save(7, 7, metric=0.1)
    with pytest.warns(UserWarning, match="force=True"):
        call(manager)
    manager.save(14, 14, metric=0.1)
    manager.save(20, 20)
    assert manager.best() is None


def test_a_metric_at_every_step_gets_no_warning(tmp_path):
    with manager_of(tmp_path, every=2, keep_best="max") as manager:
        for step in range(1, 6):
            manager.save(step, step, metric=step)
        manager.save(5, 5, force=True)
    assert checkpoint.load(manager.best()) == 4


def test_a_damaged_best_gives_way_to_the_runner_up(tmp_path):
    manager = manager_of(tmp_path, keep_last=1, keep_best="min")
    manager.save(1, np.int8(1), metric=0.1)
    manager.save(2, np.int8(2), metric=0.2)
    flip_last_byte(manager.best())
    manager.save(3, np.int8(3), metric=0.3)
    with pytest.warns(UserWarning, match="step_1.safetensors is damaged"):
        assert checkpoint.load(manager.best()) == 2


def test_overlapping_prefixes_are_kept_apart(tmp_path):
    model, ema = (manager_of(tmp_path, prefix=p, keep_last=1) for p in ("model_", "model_ema_"))
    ema.save(20, "ema")
    assert model.latest() is None
    with pytest.warns(UserWarning, match="its number right after 'model_'"):
        assert checkpoint.latest(tmp_path, "model_") == ema.latest()
    model.save(10, "model")
    assert (model.load(), ema.load()) == ("model", "ema")
    for prefix in ("model", "model_"):
        assert checkpoint.latest(tmp_path, prefix) == model.latest()
    with pytest.warns(UserWarning, match="several forms"):
        assert checkpoint.latest(tmp_path) == ema.latest()


def test_a_prefix_that_runs_into_the_number_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Use 'run1_'"):
        checkpoint.Manager(tmp_path, prefix="run1")


@pytest.mark.parametrize("prefix", ["", "epoch"])
def test_latest_compares_several_numbers_in_turn(tmp_path, prefix):
    for name in ("epoch2_step300", "epoch10_step5", "epoch10_step40"):
        checkpoint.save(tmp_path / name, 1)
    assert checkpoint.latest(tmp_path, prefix).name == "epoch10_step40"


def test_a_manager_resumes_from_files_that_were_named_by_hand(tmp_path):
    for name in ("step_009.ckpt", "step_010.ckpt", "step_ema_20.ckpt"):
        checkpoint.save(tmp_path / name, name)
    assert manager_of(tmp_path).load() == "step_010.ckpt"


def test_a_writer_leaves_the_unfinished_file_of_another_alone(tmp_path, monkeypatch):
    writing, proceed = threading.Event(), threading.Event()

    def pause_in_the_background(descriptor):
        if threading.current_thread() is not threading.main_thread():
            writing.set()
            proceed.wait(60)

    monkeypatch.setattr(os, "fsync", pause_in_the_background)
    with checkpoint.Manager(tmp_path) as first:
        first.save(1, 1)
        assert writing.wait(60)
        manager_of(tmp_path).save(2, 2)
        proceed.set()
    assert contents(tmp_path) == [1, 2]


def test_a_writer_does_not_prune_what_another_saves_meanwhile(tmp_path):
    first = manager_of(tmp_path, keep_last=1)
    first.save(1, 1)
    manager_of(tmp_path).save(2, 2)
    with pytest.warns(UserWarning, match="another writer has saved .*step_2"):
        first.save(3, 3)
    first.save(4, 4)
    assert contents(tmp_path) == [2, 4]


AT_EXIT = """
import atexit, sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from functrain import checkpoint
from functrain.checkpoint import _format

def write_once_pools_refuse_work(*args, write=_format.write):
    try:
        with ThreadPoolExecutor(1) as pool:
            while True:
                pool.submit(time.sleep, 0.01).result()
    except RuntimeError:
        write(*args)

def last_words():
    checkpoint.save(f"{sys.argv[1]}/step_2.safetensors", checkpoint.load(manager.latest()) + 1)
    manager.save(3, np.int8(3))

_format.write = write_once_pools_refuse_work
atexit.register(last_words)
manager = checkpoint.Manager(sys.argv[1])
manager.save(1, np.int8(1))
"""


def test_saves_finish_while_the_program_exits(tmp_path):
    subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path], check=True, timeout=120)
    assert contents(tmp_path) == [1, 2, 3]
