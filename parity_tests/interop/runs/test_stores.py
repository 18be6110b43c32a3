"""Runs are read from a bucket, and an export to one is whole or absent."""

# ruff: noqa: F811

import itertools
import json

import numpy as np
import pytest

from functrain import interop
from functrain._io import stores
from functrain._io.files import any_path, atomic_write, files_in
from functrain._io.stores import StorePath
from functrain.cli import main
from functrain.interop.runs import destination
from parity_tests.helpers.stores import bucket, server  # noqa: F401
from parity_tests.interop.runs.test_destinations import imported, place, run, updates_in  # noqa: F401


def in_store(bucket, original, name):
    return place("several" if isinstance(original, dict) else "", any_path(bucket), name)


def contents(bucket):
    return {name: (any_path(bucket) / name).read_bytes() for name in files_in(any_path(bucket))}


def test_a_run_goes_to_a_store_and_comes_back(run, bucket):
    export, original, back = run
    first, second = (in_store(bucket, original, name) for name in ("first", "second"))
    export(first, 1)
    assert updates_in(first, export) == 1
    for path in (second, back):
        export(path, 2, first)
        assert updates_in(path, export) == 2
    if not isinstance(back, dict) and back.is_dir():
        assert files_in(second) == files_in(back)
        assert (back / "notes" / "seed.txt").read_text() == "7"
    with pytest.raises(FileExistsError, match="is the original"):
        export(first, 2, first)


def test_only_one_file_of_an_earlier_export_is_replaced(run, bucket):
    export, original, _ = run
    path = in_store(bucket, original, "back")
    export(path, 1)
    message = "cannot replace a folder or several files"
    if not isinstance(path, dict) and path.is_file():
        export(path, 2)
        assert updates_in(path, export) == 2
        interop.save(path, {"mine": 1})
        message = "no export wrote it"
    before = contents(bucket)
    with pytest.raises(FileExistsError, match=message):
        export(path, 2)
    assert contents(bucket) == before


@pytest.mark.parametrize("bucket", ["memory"], indirect=True)
def test_a_run_is_not_there_before_its_last_upload_and_a_fault_leaves_nothing(
    run, bucket, monkeypatch
):
    export, original, _ = run
    path, upload = in_store(bucket, original, "back"), StorePath.upload
    for failing in itertools.count():
        calls = itertools.count()

        def faulty(self, calls=calls, failing=failing, **options):
            with pytest.raises((FileNotFoundError, ValueError), match=r"No such|not finished"):
                imported(path)  # as after a kill
            if next(calls) == failing:
                raise ConnectionError
            return upload(self, **options)

        monkeypatch.setattr(StorePath, "upload", faulty)
        try:
            export(path, 1)
        except ConnectionError:
            assert not contents(bucket)
        else:
            break
    assert failing >= 1
    assert updates_in(path, export) == 1


@pytest.mark.parametrize("bucket", ["memory"], indirect=True)
def test_an_export_that_is_overtaken_leaves_the_other_whole(run, bucket, monkeypatch):
    export, original, _ = run
    path, upload = in_store(bucket, original, "back"), StorePath.upload

    def overtaken(self, **options):
        monkeypatch.setattr(StorePath, "upload", upload)
        export(path, 2)
        return upload(self, **options)

    monkeypatch.setattr(StorePath, "upload", overtaken)
    with pytest.raises(FileExistsError):
        export(path, 1)
    assert updates_in(path, export) == 2
    assert not any(destination.UNFINISHED in name for name in contents(bucket))


def test_weights_are_read_from_a_file_and_from_a_folder_of_shards(bucket, tmp_path):
    weights = {"a": np.arange(3.0), "b": np.ones((2, 2), np.int8)}
    files = {"a": "one.safetensors", "b": "two.bin"}
    for name, file in files.items():
        interop.save(f"{bucket}/model/{file}", {name: weights[name]})
    with atomic_write(f"{bucket}/model/model.safetensors.index.json") as file:
        file.write(json.dumps({"weight_map": files}).encode())
    np.testing.assert_equal(interop.load(f"{bucket}/model", verify=True), weights)
    assert main(["convert", f"{bucket}/model", f"{bucket}/whole.safetensors"]) == 0
    np.testing.assert_equal(interop.load(f"{bucket}/whole.safetensors"), weights)
    with pytest.raises(FileNotFoundError, match=f"{bucket}/absent.pt"):
        interop.load(f"{bucket}/absent.pt")

    torch = pytest.importorskip("torch")
    (tmp_path / "two.bin").write_bytes(any_path(f"{bucket}/model/two.bin").read_bytes())
    assert torch.load(tmp_path / "two.bin", mmap=True)["b"].tolist() == [[1, 1], [1, 1]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_is_not_fetched_once_for_each_tensor(
    server, tmp_path, monkeypatch
):
    torch = pytest.importorskip("torch")
    state = {f"w{number}": torch.full((50_000,), float(number)) for number in range(12)}
    pytest.importorskip("torch.distributed.checkpoint").save(
        state, checkpoint_id=tmp_path / "run", no_dist=True
    )
    (tmp_path / "run" / "empty").touch()
    url, sizes, read = server.new_bucket(), [], stores._Download.readinto
    for file in (tmp_path / "run").iterdir():
        with atomic_write(f"{url}/{file.name}", replace=False) as upload:
            upload.write(file.read_bytes())
    monkeypatch.setattr(stores, "_READ_AHEAD_BYTES", 1000)
    monkeypatch.setattr(
        stores._Download, "readinto", lambda *args: sizes.append(read(*args)) or sizes[-1]
    )
    np.testing.assert_equal(interop.load(url), {name: w.numpy() for name, w in state.items()})
    assert sum(sizes) < 2.2 * sum(w.nbytes for w in state.values())
    assert any_path(f"{url}/empty").read_bytes() == b""
