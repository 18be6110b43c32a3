import errno
import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from functrain import checkpoint
from functrain._core import extras
from functrain._io import safetensors_file
from functrain.checkpoint import _format
from parity_tests.helpers.pages import PROCESSES
from parity_tests.helpers.stored_trees import assert_same, version_1

W = {"w": np.arange(1000.0)}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_twenty_kills_each_leave_the_old_checkpoint_or_the_new(path):
    command = [sys.executable, PROCESSES / "killed_saves.py", path]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert len(lines) == 20
    assert set(lines) == {"True [0]", "True [1]"}
    assert list(path.parent.glob(".*.tmp"))
    checkpoint.Manager(path.parent, background=False).save(21, W)
    assert not list(path.parent.glob(".*.tmp"))


def test_a_thousand_flipped_bytes_are_detected_or_harmless(path):
    t = {**version_1(), **W}
    checkpoint.save(path, t)
    whole, random, detected = path.read_bytes(), np.random.default_rng(0), 0
    with open(path, "r+b", buffering=0) as file:
        for at in random.choice(len(whole), 1000, replace=False):
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1 << random.integers(8)]), at)
            try:
                assert_same(checkpoint.load(path), t)
            except ValueError:
                detected += 1
            os.pwrite(file.fileno(), whole[at : at + 1], at)
    assert detected > 990
    checkpoint.verify(path)


def test_data_reaches_the_disk_before_the_rename_and_the_folder_after(path, monkeypatch):
    seen = []

    def fsync(descriptor):
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    checkpoint.save(path, W)
    assert seen == [(False, False), (True, True)]


@pytest.mark.parametrize("write", [checkpoint.save, checkpoint.write_json])
def test_a_full_disk_leaves_the_older_file_whole(path, monkeypatch, write):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoint.save(path, W)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"step_20.safetensors: the disk is full"):
        write(path, {"w": np.zeros(1000)})
    assert list(path.parent.iterdir()) == [path]
    assert_same(checkpoint.load(path), W)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_checkpoint_is_passed_over_and_can_be_saved_again(path, kept):
    older = path.with_name("step_10.safetensors")
    for each in (path, older):
        checkpoint.save(each, W)
    path.write_bytes(path.read_bytes()[:kept])
    cause = "step_20.safetensors is " + ("cut off" if kept else "empty")
    with pytest.warns(UserWarning, match=cause):
        assert checkpoint.latest(path.parent) == older
    with pytest.raises(ValueError, match=cause):
        checkpoint.load(path)
    checkpoint.save(path, W)
    assert checkpoint.latest(path.parent) == path


def test_a_newer_version_is_an_error_and_is_not_passed_over(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_format, "VERSION", _format.VERSION + 1)
        checkpoint.save(path, W)
    for read in (lambda: checkpoint.load(path), lambda: checkpoint.latest(path.parent)):
        with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
            read()


@pytest.mark.filterwarnings("error")
def test_latest_goes_by_the_number_in_the_name(tmp_path):
    assert checkpoint.latest(tmp_path / "absent") is None
    for name in ("run2_100", "run2_99", "run2_500.tmp", "ema_700"):
        checkpoint.save(tmp_path / name, W)
    checkpoint.write_json(tmp_path / "run2_900.json", {"loss": 1})
    assert checkpoint.latest(tmp_path, "run").name == "run2_100"
    with pytest.raises(FileNotFoundError):
        checkpoint.load(tmp_path / "run2_101")
    with pytest.raises(ValueError, match="is a folder"):
        checkpoint.load(tmp_path)


def file_of(shape=(2,), offsets=(0, 8), dtype="F32"):
    text = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "HTML page"),
        (b"PK\x03\x04" + bytes(40), "not a safetensors file"),
        (file_of(), "not a functrain checkpoint"),
        (file_of() + b"!", "damaged: it has"),
        (file_of(shape=[3]), "has 8 bytes"),
        (file_of(shape=[-2, -1]), "needs a dtype, a shape"),
        (file_of(shape=[0, 2**70], offsets=[0, 0]), "no array can have"),
        (file_of(shape=[1], offsets=[4, 8]), "starts at byte 4"),
        (file_of(dtype="F33"), "unknown dtype"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        checkpoint.load(path)


def test_mapped_arrays_of_every_dtype_are_copied_on_write(path):
    arrays = {code: np.ones((2, 3), dtype).T for code, dtype in safetensors_file.DTYPES.items()}
    safetensors_file.write(path, arrays, {"a": "b"})
    safetensors_file.read(path)[0]["F32"][:] = 0
    assert_same(safetensors_file.read(path), (arrays, {"a": "b"}))


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"functrain\[orbax\]"):
        extras.require("not_installed.checkpoint", "orbax")
