from pathlib import Path

import pytest

from functrain import checkpoint
from functrain._io.files import local_path

URLS = ["gs://bucket/x", "s3://bucket/x", "hdfs:///x", Path("gs://bucket/x")]


@pytest.mark.parametrize("url", URLS)
def test_a_url_is_no_local_path(url):
    with pytest.raises(ValueError, match=r"is a URL .* Mount the storage"):
        local_path(url)


@pytest.mark.parametrize("path", ["C:/runs/x", "runs/12:30/x", "12:30/x", "a:b", "/mnt/gs:/x"])
def test_a_colon_does_not_make_a_url(path):
    assert local_path(path) == Path(path)


ENTRIES = {
    "save": lambda path: checkpoint.save(path, 1),
    "load": checkpoint.load,
    "load_partial": lambda path: checkpoint.load_partial(path, 0),
    "verify": checkpoint.verify,
    "latest": checkpoint.latest,
    "write_json": lambda path: checkpoint.write_json(path, 1),
    "Manager": checkpoint.Manager,
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_refuses_the_url_of_an_unknown_store(tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        ENTRIES[entry]("hdfs://cluster/x")
    assert not list(tmp_path.iterdir())


def test_every_entry_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    checkpoint.save("~/step_1.safetensors", 1)
    checkpoint.write_json("~/a.json", 1)
    checkpoint.Manager("~", background=False).save(2, 2)
    checkpoint.verify("~/step_2.safetensors")
    assert checkpoint.load("~/step_1.safetensors") == 1
    assert checkpoint.load_partial("~/step_2.safetensors", 0)[0] == 2
    assert checkpoint.latest("~") == tmp_path / "home" / "step_2.safetensors"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("write", [checkpoint.save, checkpoint.write_json])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_that_is_replaced_keeps_its_mode(path, write, mode):
    write(path, 1)
    path.chmod(mode)
    write(path, 2)
    assert path.stat().st_mode & 0o777 == mode
