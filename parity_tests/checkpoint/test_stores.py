"""Checkpoints in a bucket: in memory, and on an S3 server that runs on loopback."""

# ruff: noqa: F811

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint, interop
from functrain._io import stores
from functrain._io.files import any_path, atomic_write, files_in
from parity_tests.helpers.stored_trees import assert_same, version_1
from parity_tests.helpers.stores import bucket, server  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
W = {"w": np.arange(1000.0)}
PART = 5 << 20  # the least that S3 takes


def contents(folder):
    return sorted(checkpoint.load(path) for path in any_path(folder).glob("*.safetensors"))


def during_upload(monkeypatch, act):
    """`act` runs once, when a save has written a block and has its upload open."""
    write = stores._Upload.write

    def write_then_act(self, data):
        written = write(self, data)
        if not isinstance(data, bytes):
            monkeypatch.setattr(stores._Upload, "write", write)
            act()
        return written

    monkeypatch.setattr(stores._Upload, "write", write_then_act)


def test_a_round_trip_gives_the_bytes_of_a_local_file(bucket, tmp_path):
    t, url = version_1(), f"{bucket}/run/step_1.safetensors"
    assert checkpoint.latest(f"{bucket}/run") is None
    with pytest.raises(FileNotFoundError, match=url):
        checkpoint.load(url)
    checkpoint.save(url, t)
    checkpoint.save(tmp_path / "local", t)
    assert any_path(url).read_bytes() == (tmp_path / "local").read_bytes()
    latest = checkpoint.latest(f"{bucket}/run/")
    assert (str(latest), latest.name) == (url, "step_1.safetensors")
    assert_same(checkpoint.load(latest, like=t), t)
    checkpoint.save(url, W)
    assert_same(checkpoint.load(url, mmap=True), W)
    assert_same(checkpoint.load_partial(url, W)[0], W)
    assert_same(interop.load(url), W)
    checkpoint.write_json(f"{bucket}/a.json", [jnp.int32(1)])
    assert any_path(f"{bucket}/a.json").read_bytes().split() == [b"[", b"1", b"]"]
    with pytest.raises(IsADirectoryError):
        checkpoint.save(f"{bucket}/run", W)


def test_a_damaged_object_is_passed_over(bucket):
    for step in (1, 2):
        checkpoint.save(f"{bucket}/step_{step}.safetensors", W)
    damaged = any_path(f"{bucket}/step_2.safetensors")
    with atomic_write(damaged) as file:
        file.write(damaged.read_bytes()[:-1] + b"!")
    with pytest.warns(UserWarning, match=f"{damaged} is damaged"):
        assert checkpoint.latest(bucket).name == "step_1.safetensors"


def test_a_manager_resumes_prunes_and_rolls_back(bucket):
    with atomic_write(f"{bucket}/notes.txt") as file:
        file.write(b"mine")
    with checkpoint.Manager(bucket, keep_last=2, keep_best="min") as manager:
        assert manager.latest() is None
        for step, metric in enumerate([3, 1, 2, 4], start=1):
            manager.save(step, step, metric=metric)
    with checkpoint.Manager(bucket, keep_last=2, keep_best="min") as manager:
        assert checkpoint.load(manager.latest()) == 4
        manager.save(5, 5)
        assert manager.best().name == "step_2.safetensors"
        assert contents(bucket) == [2, 4, 5]
        manager.load(step=2)
        with pytest.warns(UserWarning, match=f"steps 4 to 5, in {bucket}/set_aside/1"):
            manager.save(3, 30)
    assert (contents(bucket), contents(f"{bucket}/set_aside/1")) == ([2, 30], [4, 5])
    assert any_path(f"{bucket}/notes.txt").exists()


def test_a_new_run_deletes_nothing_of_an_old_one(bucket):
    for steps in ((1, 2), (3, 4, 5)):
        with checkpoint.Manager(bucket, keep_last=2) as manager:
            for step in steps:
                manager.save(step, step)
    assert contents(bucket) == [1, 2, 4, 5]


@pytest.mark.parametrize("is_used", [False, True])
def test_a_writer_that_overtakes_another_keeps_its_file(bucket, monkeypatch, is_used):
    def save(number):
        checkpoint.Manager(bucket, background=False).save(1, np.full(2, number))

    if is_used:
        save(0)
    during_upload(monkeypatch, lambda: save(2))
    with pytest.warns(UserWarning, match="sets aside"):
        save(1)
    kept = [name for name in files_in(any_path(bucket)) if name.endswith(".safetensors")]
    values = {checkpoint.load(f"{bucket}/{name}")[0] for name in kept}
    assert values == ({0, 1, 2} if is_used else {1, 2})
    assert checkpoint.load(f"{bucket}/step_1.safetensors")[0] == 1


def test_only_one_of_two_writers_can_create_an_object(bucket):
    def write(data, **options):
        with atomic_write(f"{bucket}/a", replace=False, **options) as file:
            file.write(data)

    with pytest.raises(FileExistsError):
        write(b"slow", last_check=lambda: write(b"fast"))
    assert any_path(f"{bucket}/a").read_bytes() == b"fast"


def test_an_interrupted_save_leaves_the_old_object(bucket, monkeypatch, request):
    def interrupt():
        assert_same(checkpoint.load(f"{bucket}/a"), W)
        raise KeyboardInterrupt

    checkpoint.save(f"{bucket}/a", W)
    monkeypatch.setattr(stores, "PART_BYTES", PART)
    during_upload(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.save(f"{bucket}/a", np.ones(3 * PART, np.uint8))
    assert_same(checkpoint.load(f"{bucket}/a"), W)
    if bucket.startswith("s3"):
        assert not request.getfixturevalue("server").open_uploads(bucket)


ENTRIES = {
    "save": lambda url: checkpoint.save(f"{url}/a", 1),
    "load": lambda url: checkpoint.load(f"{url}/a"),
    "latest": checkpoint.latest,
    "Manager.latest": lambda url: checkpoint.Manager(url).latest(),
    "Manager.save": lambda url: checkpoint.Manager(url).save(1, 1),
    "interop.load": interop.load,
}


def assert_no_entry_sees_an_empty_folder(url, kind, message):
    for entry in ENTRIES.values():
        with pytest.raises(kind, match=message) as caught:
            entry(url)
        assert not isinstance(caught.value, FileNotFoundError)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("scheme", "driver", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3")]
)
def test_a_missing_driver_is_named(monkeypatch, scheme, driver, extra):
    monkeypatch.setitem(sys.modules, driver, None)
    message = rf"needs {driver}.*functrain\[{extra}\]"
    assert_no_entry_sees_an_empty_folder(f"{scheme}://bucket/run", ModuleNotFoundError, message)


@pytest.mark.slow
def test_a_missing_bucket_is_named(server):
    assert_no_entry_sees_an_empty_folder("s3://absent/run", OSError, "there is no bucket 'absent'")


@pytest.mark.slow
def test_a_missing_permission_is_named(server, monkeypatch):
    url = f"{server.new_bucket()}/run"
    checkpoint.save(f"{url}/step_1.safetensors", 1)
    # From now on the server checks keys, and it knows no user with ours.
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    assert_no_entry_sees_an_empty_folder(url, PermissionError, f"no permission to .* {url}")


@pytest.mark.slow
def test_a_server_that_stops_during_a_save_costs_only_that_save(server, monkeypatch):
    url, large = server.new_bucket(), np.ones(3 * PART, np.uint8)
    monkeypatch.setattr(stores, "PART_BYTES", PART)
    manager = checkpoint.Manager(url, keep_last=1)
    manager.save(1, W)
    manager.wait()
    during_upload(monkeypatch, server.stop)
    try:
        manager.save(2, large)
        with pytest.raises(OSError, match=f"cannot write {url}/step_2.safetensors"):
            manager.wait()
        assert_no_entry_sees_an_empty_folder(url, OSError, f"cannot .* {url}")
    finally:
        server.start()
    assert files_in(any_path(url)) == ["step_1.safetensors"]
    manager.save(3, large)
    assert_same(manager.load(), large)
    assert files_in(any_path(url)) == ["step_3.safetensors"]


KILLED = """
import os, signal, sys
import numpy as np
from functrain import checkpoint
from functrain._io import stores

def write_then_die(self, data, write=stores._Upload.write):
    write(self, data)
    if self.tell() > stores.PART_BYTES:
        os.kill(os.getpid(), signal.SIGKILL)

stores._Upload.write = write_then_die
checkpoint.save(sys.argv[1], np.ones(2 * stores.PART_BYTES, np.uint8))
"""


@pytest.mark.slow
def test_a_writer_that_is_killed_in_mid_upload_leaves_the_old_checkpoint(server):
    url = f"{server.new_bucket()}/step_1.safetensors"
    checkpoint.save(url, W)
    assert subprocess.run([sys.executable, "-c", KILLED, url], timeout=120).returncode == -9
    assert len(server.open_uploads(url)) == 1
    assert_same(checkpoint.load(url), W)


UNCLOSED = """
import sys
from functrain import checkpoint

checkpoint.Manager(sys.argv[1]).save(1, "the last state")
"""


@pytest.mark.slow
def test_a_program_that_ends_without_closing_its_manager_finishes_the_upload(server):
    url = server.new_bucket()
    subprocess.run([sys.executable, "-c", UNCLOSED, url], timeout=120, check=True)
    assert checkpoint.Manager(url).load() == "the last state"


@pytest.mark.slow
def test_a_load_fetches_only_the_ranges_that_it_needs(server, monkeypatch):
    url, sizes = f"{server.new_bucket()}/a", []
    t = {"large": np.ones(20 << 20, np.uint8), **{f"w{i}": np.ones(i) for i in range(100)}}
    checkpoint.save(url, t)
    read = stores._Download.readinto
    monkeypatch.setattr(stores, "RANGE_BYTES", 4 << 20)
    monkeypatch.setattr(
        stores._Download, "readinto", lambda *args: sizes.append(read(*args)) or sizes[-1]
    )
    checkpoint.load_partial(url, {name: t[name] for name in t if name != "large"})
    assert 0 < sum(sizes) <= 2 << 20
    assert_same(checkpoint.load(url), t)
    assert max(sizes) == 4 << 20
    assert len(sizes) < 15
