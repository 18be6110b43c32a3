"""An export replaces only an earlier export, and does so whole or not at all."""

import builtins
import itertools
import os
import shutil

import jax
import numpy as np
import pytest

from benchmarks.torch_runs import PLAIN, adamw_run
from functrain import interop

SHAPES = {"fc.weight": (2, 3), "fc.bias": (2,)}
LIKE = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
CALLS = ("fsync", "link", "mkdir", "open", "replace", "rmdir", "scandir", "unlink")


def place(kind, folder, name):
    if kind == "several":
        return {"model": folder / f"{name}.safetensors", "optimizer": folder / f"{name}.pt"}
    return folder / name


@pytest.fixture(params=["file", "several", "folder"])
def run(request, tmp_path):
    """A function that exports the run after some updates, its original, and a free place."""
    kind, saved = request.param, adamw_run(SHAPES, lambda shape: np.ones(shape, np.float32))
    original = place(kind, tmp_path, "original")
    if kind == "file":
        interop.save(original, saved)
    elif kind == "several":
        for name, path in original.items():
            interop.save(path, saved[name])
    else:
        interop.save(original / "pytorch_model.bin", saved["model"])
        interop.save(original / "optimizer.bin", saved["optimizer"])
        (original / "notes").mkdir()
        (original / "notes" / "seed.txt").write_text("7")
    trainer, state = imported(original)
    states = [state]
    for _ in range(2):
        states.append(jax.jit(trainer.step)(states[-1], 1.0)[0])

    def export(path, updates, source=original):
        interop.export_run(path, trainer, states[updates], source)

    export.biases = [float(state.params["fc.bias"][0]) for state in states]
    return export, original, place(kind, tmp_path, "back")


def imported(path):
    return interop.import_run(path, lambda params, x: params["fc.bias"].sum() * x, LIKE, **PLAIN)


def updates_in(path, export):
    """By the weights and by the optimizer's count, which must be of one run."""
    state = imported(path)[1]
    updates = int(state.step) - 10
    assert float(state.params["fc.bias"][0]) == export.biases[updates]
    return updates


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_is_in_use_is_refused_before_a_byte_is_written(run, tmp_path):
    export, original, back = run
    export(back, 1)
    copies = place("several" if isinstance(original, dict) else "", tmp_path, "copy")
    pairs = [(original, copies)]
    if isinstance(original, dict):
        pairs = zip(original.values(), copies.values(), strict=True)
    for source, copy in pairs:
        (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    before = contents(tmp_path)
    for path, source, message in (
        (original, original, "is the original"),
        (back, back, "is the original"),
        (copies, original, "no export wrote it"),
    ):
        with pytest.raises(FileExistsError, match=message):
            export(path, 2, source)
    assert contents(tmp_path) == before


def test_an_export_that_the_program_has_saved_over_is_no_longer_ours(run):
    export, _, back = run
    export(back, 1)
    file = back["optimizer"] if isinstance(back, dict) else back
    file = file / "optimizer.bin" if file.is_dir() else file
    interop.save(file, {"mine": 1})
    with pytest.raises(FileExistsError, match=r"no export wrote it|has changed since"):
        export(back, 2)
    assert interop.load(file) == {"mine": 1}


@pytest.mark.parametrize("run", ["folder"], indirect=True)
def test_the_user_s_files_in_an_exported_folder_survive(run, tmp_path):
    export, original, back = run
    export(back, 1)
    (back / "empty").mkdir()
    mine = {back / name: name.encode() for name in ("best.pt", "tokens.bin", "notes/mine.pt")}
    for path, data in mine.items():
        path.write_bytes(data)
    export(back, 2)
    assert updates_in(back, export) == 2
    assert mine.items() <= contents(back).items()
    assert (back / "empty").is_dir()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["back", "original"]
    (original / "tokens.bin").write_bytes(b"other tokens")
    with pytest.raises(FileExistsError, match=r"no export wrote .*tokens.bin"):
        export(back, 1)
    for path in (original / "inside", tmp_path):
        with pytest.raises((ValueError, FileExistsError), match="Choose a path beside it"):
            export(path, 1)


@pytest.mark.parametrize("run", ["several"], indirect=True)
def test_files_of_two_exports_are_not_one_run(run, tmp_path):
    export, _, back = run
    later = place("several", tmp_path, "later")
    export(back, 1), export(later, 2)
    with pytest.raises(ValueError, match="come from different exports"):
        imported({"model": later["model"], "optimizer": back["optimizer"]})


@pytest.mark.parametrize("fault", ["full disk", "interrupt after the call"])
def test_each_call_to_the_file_system_fails_in_turn(run, tmp_path, monkeypatch, fault):
    export, _, back = run
    export(back, 1)
    has_folder = not isinstance(back, dict) and back.is_dir()
    if has_folder:
        (back / "best.pt").write_text("mine")
    outcomes = set()
    for failing in itertools.count():
        calls = itertools.count()

        def faulty(function, failing=failing, calls=calls):
            def call(*arguments, **keywords):
                if next(calls) != failing:
                    return function(*arguments, **keywords)
                if fault == "full disk":
                    raise OSError(28, "No space left on device")
                try:
                    function(*arguments, **keywords)
                finally:
                    raise KeyboardInterrupt

            return call

        notes = None
        with monkeypatch.context() as patch:
            for module, name in [(os, name) for name in CALLS] + [(builtins, "open")]:
                patch.setattr(module, name, faulty(getattr(module, name)))
            try:
                export(back, 2)
            except (OSError, ValueError, KeyboardInterrupt) as error:
                notes = " ".join(getattr(error, "__notes__", ()))
        is_new = notes is None or "The new run is whole" in notes
        assert updates_in(back, export) == (2 if is_new else 1), (failing, notes)
        assert not has_folder or (back / "best.pt").read_text() == "mine"
        outcomes.add((notes is None, is_new))
        if next(calls) <= failing:
            break
        if is_new:
            export(back, 1)
    assert outcomes == {(False, False), (False, True), (True, True)}
