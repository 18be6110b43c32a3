"""Roll-backs, repeated saves, second runs and second writers in a manager's folder."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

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
@pytest.mark.parametrize("way", ["manager.load", "checkpoint.load", "restart", "from memory"])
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
    elif way == "restart":
        checkpoint.load(tmp_path / "step_80.safetensors")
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


@pytest.mark.parametrize("way", ["manager.load", "checkpoint.load", "load_partial"])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("stride", [1, 50])
def test_a_roll_back_whose_first_save_is_above_all_steps(tmp_path, way, restart, stride):
    options = {"every": 50, "keep_last": 3, "keep_best": "min"}
    manager = manager_of(tmp_path, **options)
    for step, metric in [(10, 3), (20, 1), (30, 2)]:
        manager.save(step, step, metric=metric, force=True)
    if restart:
        manager = manager_of(tmp_path, **options)
    if way == "manager.load":
        manager.load(step=10)
    else:
        read = checkpoint.load if way == "checkpoint.load" else checkpoint.load_partial
        read(tmp_path / "step_10.safetensors", 0)
    if stride == 1:
        for step in range(11, 50):
            manager.save(step, step, metric=4)
    with pytest.warns(UserWarning, match="steps 20 to 30"):
        manager.save(50, 50, metric=4)
    for step in range(50 + stride, 201, stride):
        manager.save(step, step, metric=4)
    assert checkpoint.load(manager.best()) == 10
    assert contents(tmp_path) == [10, 100, 150, 200]
    assert contents(tmp_path / "set_aside" / "1") == [20, 30]


def test_a_new_run_leaves_lower_steps_alone_and_does_not_count_them(tmp_path):
    options = {"keep_last": 1, "keep_best": "min"}
    first = manager_of(tmp_path, **options)
    for step in (1, 2):
        first.save(step, step, metric=step)
    second = manager_of(tmp_path, **options)
    assert second.latest() == first.latest()  # To look at a path is not to resume from it.
    for step in (10, 20, 30):
        second.save(step, step, metric=step)
    for manager in (second, manager_of(tmp_path, **options)):
        assert manager.best().stem == "step_10"
    assert contents(tmp_path) == [1, 2, 10, 30]


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ({"keep_last": 1, "keep_best": "min"}, {}, [2, 6]),
        ({"keep_last": 1, "keep_best": "min"}, {"keep_best": "max"}, [2, 5, 6]),
        ({"keep_last": 3}, {}, [3, 6]),
        ({}, {}, [1, 2, 3, 6]),
        ({"keep_last": 1}, {"keep_last": 2}, [5, 6]),
    ],
)
def test_a_file_stays_while_the_settings_of_its_save_protect_it(tmp_path, before, after, kept):
    metrics = {1: 5, 2: 1, 3: 4, 4: 0, 5: 0.5, 6: 0.2}
    for options, steps in [(before, (1, 2, 3)), ({"keep_last": 1, **after}, (4, 5, 6))]:
        manager = manager_of(tmp_path, **options)
        if manager.latest():
            manager.load()
        for step in steps:
            manager.save(step, step, metric=metrics[step])
    assert contents(tmp_path) == kept


def resume_by_load(folder, options):
    manager = manager_of(folder, **options)
    manager.load()
    return manager


def resume_by_latest(folder, options):
    manager = manager_of(folder, **options)
    checkpoint.load(manager.latest())
    return manager


def resume_before_there_is_a_manager(folder, options):
    checkpoint.load(checkpoint.latest(folder))
    return manager_of(folder, **options)


@pytest.mark.parametrize(
    "resume", [resume_by_load, resume_by_latest, resume_before_there_is_a_manager]
)
@pytest.mark.parametrize("keep_best", ["min", None])
def test_a_folder_without_origins_is_resumed_and_pruned(tmp_path, resume, keep_best):
    """04ec8ac wrote steps 10 to 40 there, with the metrics 3, 1, 2 and none."""
    folder = shutil.copytree(Path(__file__).with_name("released_folder"), tmp_path / "run")
    for step in (50, 60):
        resume(folder, {"keep_last": 2, "keep_best": keep_best}).save(step, step)
    # Without keep_best, nothing says whether the lowest metric or the highest was the best.
    assert contents(folder) == ([20, 50, 60] if keep_best else [10, 20, 50, 60])


def test_a_new_run_deletes_nothing_in_a_folder_without_origins(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released_folder"), tmp_path / "run")
    manager = manager_of(folder, keep_last=1)
    for step in (50, 60):
        manager.save(step, step)
    assert contents(folder) == [10, 20, 30, 40, 60]


def test_files_that_the_user_puts_among_the_run_s_stay(tmp_path):
    manager = manager_of(tmp_path, keep_last=1)
    manager.save(10, 10)
    shutil.copy(manager.latest(), tmp_path / "step_1.safetensors")
    checkpoint.save(tmp_path / "step_15.safetensors", 15)
    manager.save(20, 20)
    assert contents(tmp_path) == [10, 15, 20]


def test_a_save_does_not_write_through_a_link_into_another_run(tmp_path):
    manager_of(tmp_path / "other").save(10, "other")
    (tmp_path / "step_10.safetensors").symlink_to(tmp_path / "other" / "step_10.safetensors")
    with pytest.warns(UserWarning, match="sets aside"):
        manager_of(tmp_path).save(10, "new")
    assert (contents(tmp_path), contents(tmp_path / "other")) == (["new"], ["other"])


def test_a_look_at_the_best_after_a_resume_is_no_roll_back(tmp_path):
    manager = manager_of(tmp_path, keep_best="min")
    for step in (1, 2, 3):
        manager.save(step, step, metric=step)
    manager = resume_by_load(tmp_path, {"keep_best": "min"})
    checkpoint.load(manager.best())
    manager.save(4, 4)
    assert contents(tmp_path) == [1, 2, 3, 4]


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


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_metric_that_beats_the_best_is_saved_between_two_saves(tmp_path, background, mode, sign):
    metrics = {15: 3, 30: 2, 33: 2, 37: np.nan, 45: 1, 55: 1.5}
    options = {"every": 10, "keep_last": 1, "keep_best": mode, "background": background}
    saved = []
    for steps in (range(1, 51), range(51, 61)):
        with checkpoint.Manager(tmp_path, **options) as manager:
            if manager.latest():
                manager.load()
            for step in steps:
                if manager.save(step, step, metric=sign * metrics.get(step, np.inf)):
                    saved.append(step)
    assert saved == [10, 15, 20, 30, 40, 45, 50, 60]
    assert checkpoint.load(manager.best()) == 45
    assert contents(tmp_path) == [45, 60]


def test_a_best_metric_whose_save_failed_is_not_the_one_to_beat(tmp_path):
    manager = manager_of(tmp_path, every=10, keep_best="min")
    with pytest.raises(ValueError, match="reserves"):
        manager.save(1, {"__metadata__": np.ones(1)}, metric=1)
    assert manager.save(2, 2, metric=2)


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
    with pytest.raises(ValueError, match="its number right after 'model_'"):
        checkpoint.latest(tmp_path, "model_")
    model.save(10, "model")
    assert (model.load(), ema.load()) == ("model", "ema")
    for prefix in ("model", "model_"):
        assert checkpoint.latest(tmp_path, prefix) == model.latest()
    with pytest.raises(ValueError, match="several forms"):
        checkpoint.latest(tmp_path)


def test_a_prefix_that_runs_into_the_number_is_kept_apart(tmp_path):
    manager_of(tmp_path, prefix="run1").save(5, "run1")
    manager = manager_of(tmp_path, prefix="run", keep_last=1)
    assert manager.latest() is None
    for step in (1, 20):
        manager.save(step, "run")
    assert manager_of(tmp_path, prefix="run1").load() == "run1"
    with pytest.warns(UserWarning, match="sets aside"):
        manager.save(15, "another run")
    assert contents(tmp_path / "set_aside" / "1") == ["run", "run1"]


@pytest.mark.parametrize("prefix", ["", "epoch"])
def test_latest_compares_several_numbers_in_turn(tmp_path, prefix):
    for name in ("epoch2_step300", "epoch10_step5", "epoch10_step40"):
        checkpoint.save(tmp_path / name, 1)
    assert checkpoint.latest(tmp_path, prefix).name == "epoch10_step40"


def test_a_manager_resumes_from_files_that_were_named_by_hand(tmp_path):
    for name in ("step_009.ckpt", "step_010.ckpt", "step_ema_20.ckpt"):
        checkpoint.save(tmp_path / name, name)
    assert manager_of(tmp_path).load() == "step_010.ckpt"


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize(
    ("step", "state", "kept", "set_aside"), [(2, 2, [1, 2], []), (1, 2, [1], [2]), (1, 1, [1], [])]
)
def test_two_saves_at_once_both_survive(
    tmp_path, monkeypatch, has_links, step, state, kept, set_aside
):
    writing, proceed = threading.Event(), threading.Event()

    def pause_in_the_background(descriptor):
        if threading.current_thread() is not threading.main_thread():
            writing.set()
            proceed.wait(60)

    def refuse(source, target):
        raise PermissionError("this mount has no hard links")

    monkeypatch.setattr(os, "fsync", pause_in_the_background)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    warning = (
        pytest.warns(UserWarning, match="of step 1") if set_aside else contextlib.nullcontext()
    )
    with warning, checkpoint.Manager(tmp_path) as first:
        first.save(1, 1)
        assert writing.wait(60)
        manager_of(tmp_path).save(step, state)
        proceed.set()
    assert first.load() == 1
    assert (contents(tmp_path), contents(tmp_path / "set_aside" / "1")) == (kept, set_aside)


def test_a_writer_does_not_prune_what_another_saves_meanwhile(tmp_path):
    first = manager_of(tmp_path, keep_last=1)
    first.save(1, 1)
    manager_of(tmp_path).save(2, 2)
    assert first.latest().stem == "step_1"
    first.save(3, 3)
    first.save(4, 4)
    assert contents(tmp_path) == [2, 4]


AT_EXIT = """
import atexit, sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from functrain import checkpoint
from functrain.checkpoint import _format

def write_once_pools_refuse_work(*args, write=_format.write, **options):
    try:
        with ThreadPoolExecutor(1) as pool:
            while True:
                pool.submit(time.sleep, 0.01).result()
    except RuntimeError:
        write(*args, **options)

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
