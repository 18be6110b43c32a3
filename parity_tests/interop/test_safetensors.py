"""safetensors files, ours and others', through `interop` and `functrain convert`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint, interop, precision
from functrain._io import safetensors_file
from functrain.cli import main

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_library_opens_what_is_saved_under_its_suffix():
    safetensors = pytest.importorskip("safetensors")
    interop.save("model.safetensors", {"transposed": WEIGHT.T, "jax": jnp.arange(2)})
    with safetensors.safe_open("model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        assert file.get_tensor("transposed").tolist() == [[0, 3], [1, 4], [2, 5]]
        assert file.get_tensor("jax").tolist() == [0, 1]


def test_transformers_opens_saved_and_converted_weights():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=5, n_positions=4)
    weights = transformers.GPT2LMHeadModel(config).state_dict()
    interop.save("saved/model.safetensors", weights)
    torch.save(weights, "pytorch_model.bin")
    assert main(["convert", "pytorch_model.bin", "converted/model.safetensors"]) == 0
    for folder in ("saved", "converted"):
        config.save_pretrained(folder)
        assert safetensors_file.read(f"{folder}/model.safetensors")[1]["format"] == "pt"
        loaded = transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"model": {"w": WEIGHT}}, "'model' is a dict"),
        ({"w": WEIGHT, "step": 3}, "'step' is a int"),
        ({0: WEIGHT}, "the key 0"),
        ([WEIGHT], "this is a list"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_by_name(tmp_path, value, message):
    with pytest.raises(TypeError, match=f"{message}.*checkpoint.save"):
        interop.save("model.safetensors", value)
    assert not list(tmp_path.iterdir())


def test_our_checkpoints_give_every_leaf_under_its_name():
    tree = {
        "model": {"w": jnp.asarray(WEIGHT), "packed": jnp.array([-8, 7], jnp.int4)},
        "wide": np.array([1 + 2**-40]),
        "key": jax.random.key(3),
        "epoch": 3,
        "notes": ["é", None],
    }
    checkpoint.save("ours", tree)
    loaded = interop.load("ours", verify=True)
    assert loaded["model.packed"].dtype == jnp.int4
    assert loaded["model.w"].flags.writeable
    assert {name: np.asarray(leaf).tolist() for name, leaf in loaded.items()} == {
        "model.w": WEIGHT.tolist(),
        "model.packed": [-8, 7],
        "wide": [1 + 2**-40],
        "key": [0, 3],
        "epoch": 3,
        "notes.0": "é",
        "notes.1": None,
    }


def test_a_flipped_byte_in_our_checkpoint_is_an_error(tmp_path):
    checkpoint.save(path := tmp_path / "ours", {"w": np.ones(2, np.float32)})
    path.write_bytes(path.read_bytes()[:-2] + b"\x11\x3f")
    with pytest.raises(ValueError, match="'w' fails its checksum"):
        interop.load(path, verify=True)


def test_convert_keeps_metadata_or_says_that_it_cannot(capsys):
    metadata = {"format": "pt", "license": "é"}
    safetensors_file.write("theirs.safetensors", {"w": WEIGHT}, metadata)
    assert main(["convert", "theirs.safetensors", "ours.safetensors"]) == 0
    assert main(["convert", "ours.safetensors", "again.safetensors"]) == 0
    assert capsys.readouterr().err == ""
    assert safetensors_file.read("again.safetensors")[1].items() >= metadata.items()
    np.testing.assert_array_equal(checkpoint.load("again.safetensors")["w"], WEIGHT)
    assert main(["inspect", "again.safetensors"]) == 0
    assert "metadata: format, license" in capsys.readouterr().out
    for source in ("theirs.safetensors", "ours.safetensors"):
        assert main(["convert", source, f"{source}.pt"]) == 1
        assert "no place for the metadata license" in capsys.readouterr().err
        assert main(["convert", source, f"{source}.pt", "--lossy"]) == 0


def test_a_manager_s_checkpoint_is_converted_with_its_loss_scale(capsys):
    with checkpoint.Manager("run") as manager:
        manager.save(1, {"scale": precision.DynamicScale(8.0)}, metric=0.5, force=True)
    source = str(checkpoint.latest("run"))
    assert main(["inspect", source]) == 0
    assert "scale.value " in capsys.readouterr().out
    assert main(["convert", source, "out.pt"]) == 0
    assert interop.load("out.pt")["scale"]["value"] == 8


def test_the_home_folder_is_expanded_and_unknown_urls_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    interop.save("~/a.pt", {"w": WEIGHT})
    assert main(["convert", "~/a.pt", "~/b.safetensors"]) == 0
    np.testing.assert_array_equal(interop.load("~/b.safetensors")["w"], WEIGHT)
    url = "hdfs://cluster/a.pt"
    with pytest.raises(ValueError, match="is a URL"):
        interop.save(url, {})
    with pytest.raises(ValueError, match="is a URL"):
        interop.load(url)
    for line in (
        f"inspect {url}",
        f"convert ~/a.pt {url}",
        f"compare {url} {url}",
        f"compare a b --mapping {url}",
        f"schedule exponential_lr 1 0.5 --steps 2 --plot {url}",
    ):
        assert main(line.split()) != 0
        assert "is a URL" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
