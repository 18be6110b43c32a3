"""Folders of `torch.distributed.checkpoint` from one process. test_hosts.py has two."""

import json
import pickle

import pytest

pytest.importorskip("hypothesis")
torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from functrain import checkpoint, interop
from functrain.cli import main
from parity_tests.helpers.generated import effort
from parity_tests.interop.test_files import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = {
    "model": {"fc.weight": torch.arange(6.0).reshape(2, 3).T, "empty": torch.ones(0, 2)},
    "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["fc.weight"]}, {"lr": 0.2}],
    "averages": [torch.ones(2, dtype=torch.bfloat16), torch.tensor(3)],
    "step": 7,
}


@pytest.fixture
def folder(tmp_path):
    dcp.save(STATE, checkpoint_id=tmp_path / "saved")
    return tmp_path / "saved"


def test_it_is_nested_as_it_was_saved(folder):
    assert_same(interop.load(folder, verify=True), STATE)
    assert_same(interop.load(folder / ".metadata"), STATE)


def test_a_state_that_was_not_flattened(tmp_path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(state := {"step": 7, "w": torch.ones(2)}, checkpoint_id=tmp_path, planner=planner)
    assert_same(interop.load(tmp_path), state)


def test_the_commands_read_it(folder, tmp_path, capsys):
    assert main(["inspect", str(folder), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["step"], summary["count"], summary["checksums"]) == (7, 9, "ok")
    assert main(["convert", str(folder), str(tmp_path / "out.safetensors")]) == 0
    assert_same(checkpoint.load(tmp_path / "out.safetensors"), STATE)


def test_one_ranks_file_is_refused_under_any_name(folder):
    [shard] = folder.glob("*.distcp")
    with pytest.raises(ValueError, match="Pass the checkpoint's folder"):
        interop.load(shard)
    with pytest.raises(ValueError, match="Pass the checkpoint's folder"):
        interop.load(shard.rename(folder / "model.pt"))


def test_a_flipped_byte_is_found_and_its_tensor_named(folder):
    [shard] = folder.glob("*.distcp")
    five, six = (torch.tensor(number).numpy().tobytes() for number in (5.0, 6.0))
    shard.write_bytes(shard.read_bytes().replace(five, six))
    with pytest.raises(ValueError, match=r"distcp: its part of 'model.fc.weight'.*checksum"):
        interop.load(folder, verify=True)


def test_a_cut_off_or_missing_metadata_file_is_named(folder):
    metadata = folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"\.metadata cannot be read: it is cut off"):
        interop.load(folder)
    metadata.unlink()
    with pytest.raises(ValueError, match=r"no \.metadata\. The save did not finish"):
        interop.load(folder)


def chunk(offsets, sizes):
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": (4, 2)}, "hold 6 of its 8 values"),
        ({"size": (2**20, 2**20)}, "memory cap"),
        ({"chunks": [chunk((0, 0), (2, 2)), chunk((1, 0), (1, 2))]}, "overlap"),
        ({"chunks": [chunk((1, 0), (3, 2))]}, "leave its shape"),
        ({"chunks": [chunk((0, 0), (2, 2)), chunk((2, 0), (1, 2))]}, "does not say where"),
        ({"size": (2, 3), "chunks": [chunk((0, 0), (2, 3))]}, "different saves"),
    ],
    ids=["hole", "huge", "overlap", "outside", "unplaced", "other shape"],
)
def test_shards_must_fill_their_tensor_exactly(folder, fields, message):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    vars(metadata.state_dict_metadata["model.fc.weight"]).update(fields)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ValueError, match=rf"'model\.fc\.weight'.*{message}|{message}.*fc\.weight"):
        interop.load(folder)


@pytest.mark.filterwarnings("ignore:.*placeholders")
@effort(100, 3000)
@given(place=st.integers(0, 10_000), byte=st.integers(0, 255))
def test_changed_metadata_loads_or_is_refused_by_name(folder, place, byte):
    metadata = folder / ".metadata"
    whole = metadata.read_bytes()
    changed = bytearray(whole)
    changed[place % len(whole)] = byte
    metadata.write_bytes(changed)
    refusal = "cannot load"
    try:
        interop.load(folder)
    except ValueError as error:
        refusal = str(error)
    finally:
        metadata.write_bytes(whole)
    assert refusal.startswith("cannot load")
