"""The commands, as a user runs them."""

import argparse
import collections
import io
import json
import shlex
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functrain
from functrain import checkpoint, interop, optim
from functrain._core import progress
from functrain._io import safetensors_file
from functrain.cli import _terminal, main
from parity_tests.helpers.pages import ROOT, blocks

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


@pytest.mark.parametrize(
    ("save", "kind", "checksums"),
    [
        (checkpoint.save, "functrain", "ok"),
        (interop.save, "torch zip", "ok"),
        (safetensors_file.write, "safetensors", "none"),
    ],
)
def test_inspect_describes_each_format(run, save, kind, checksums):
    save("file", {"step": np.array(7), "weight": WEIGHT})
    status, out, err = run("inspect file --json")
    assert (status, err) == (0, "")
    assert json.loads(out) == {
        "format": kind,
        "checksums": checksums,
        "step": 7,
        "count": 7,
        "bytes": 32,
        "placeholders": [],
        "arrays": [
            {"name": "step", "shape": [], "dtype": "int64", "count": 1},
            {"name": "weight", "shape": [2, 3], "dtype": "float32", "count": 6},
        ],
    }


@pytest.mark.parametrize("save", [checkpoint.save, interop.save])
@pytest.mark.parametrize("line", ["inspect file", "convert file out.pt"])
def test_a_flipped_byte_fails_the_command(run, tmp_path, save, line):
    save(path := tmp_path / "file", {"weight": WEIGHT})
    path.write_bytes(path.read_bytes().replace(WEIGHT.tobytes(), b"!" + WEIGHT.tobytes()[1:]))
    status, out, err = run(line)
    assert (status, out) == (1, "")
    assert "checksum" in err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("convert page.pt", 2, "OUT"),
        ("inspect missing.pt", 1, "missing.pt: No such file"),
        ("inspect page.pt", 1, "HTML page"),
        ("inspect .", 1, "the folder has no"),
        ("convert page.pt out.npz", 1, "must end in"),
        ("convert page.pt page.pt", 1, "--force"),
    ],
)
def test_errors_are_one_line(run, tmp_path, line, status, message):
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    found, out, err = run(line)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("functrain: error: ")
    assert message in err


def test_names_cannot_drive_the_terminal(run):
    interop.save("file", {"a\x1b[2J": WEIGHT})
    assert "a\\x1b[2J" in run("inspect file")[1]


def test_a_torch_run_goes_to_safetensors_and_back(run):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    model.weight.sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    extras = {"args": argparse.Namespace(tags={"a"}), "recent": collections.deque([1])}
    torch.save({**state, **extras}, "run.pt")
    assert {"step: 1", "placeholders: collections.deque"} <= {*run("inspect run.pt")[1].split("\n")}
    status, _, err = run("convert run.pt run.safetensors")
    assert status == 0
    assert err.startswith("functrain: warning: saved Namespace as dict")
    assert run("convert run.safetensors run.pt --force") == (0, "", "")
    back = torch.load("run.pt", weights_only=True)
    assert (back["args"], back["recent"]) == ({"tags": ["a"]}, [1])
    assert back["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    torch.testing.assert_close(back["model"], state["model"], rtol=0, atol=0)
    torch.testing.assert_close(back["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    "paths",
    [
        "model/a.bin model/a.bin",
        "model/a.bin link.pt",
        "model model/a.bin",
        "model/pytorch_model.bin.index.json link.pt",
    ],
)
def test_convert_does_not_write_over_its_input(run, tmp_path, paths):
    shard = tmp_path / "model" / "a.bin"
    interop.save(shard, {"w": WEIGHT})
    checkpoint.write_json("model/pytorch_model.bin.index.json", {"weight_map": {"w": "a.bin"}})
    (tmp_path / "link.pt").symlink_to(shard)
    before = shard.stat().st_ino
    status, _, err = run(f"convert {paths} --force")
    assert (status, shard.stat().st_ino) == (1, before)
    assert "Write to another name" in err


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_convert_does_not_drop_a_frozen_module_s_weights(run, tmp_path):
    torch = pytest.importorskip("torch")
    torch.jit.freeze(torch.jit.script(torch.nn.Linear(3, 2).eval())).save("frozen.pt")
    status, _, err = run("convert frozen.pt out.safetensors")
    assert status == 1
    assert "would lack data: the tensors that TorchScript made constants" in err
    assert not (tmp_path / "out.safetensors").exists()
    assert run("convert frozen.pt out.safetensors --lossy")[0] == 0


def test_a_trainer_state_with_a_key_is_listed_and_converted(run):
    trainer = functrain.make_trainer(lambda params, batch: 0.0, optim.adamw(0.1))
    state = trainer.init({"w": jnp.asarray(WEIGHT)})
    checkpoint.save("ours", {"state": state, "key": jax.random.key(3)})
    assert "step: 0" in run("inspect ours")[1]
    assert run("convert ours theirs.pt")[0] == 0
    loaded = interop.load("theirs.pt")
    assert loaded["key"].tolist() == [0, 3]
    np.testing.assert_array_equal(loaded["state"]["params"]["w"], WEIGHT)


def test_work_that_lasts_shows_progress(monkeypatch):
    shown = threading.Event()

    class Screen(io.StringIO):
        def write(self, text):
            if "reading file ..." in text:
                shown.set()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setattr(progress, "SECONDS_PER_UPDATE", 0.001)
    with _terminal.progress("reading file"):
        assert shown.wait(60)


def test_the_manual_shows_what_the_commands_print(run, capsys):
    page = ROOT / "docs" / "pytorch-files.md"
    exec(blocks(page)[0], {})
    capsys.readouterr()
    for example in "".join(blocks(page, "console")).split("$ functrain ")[1:]:
        line, _, shown = example.partition("\n")
        status, out, _ = run(line)
        assert (status, out.strip()) == (0, shown.strip())


def test_runs_as_a_module():
    command = [sys.executable, "-m", "functrain", "inspect", "missing.pt"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert done.stderr.endswith("missing.pt: No such file or directory\n")
