"""A run whose files lie in a bucket, on machines that come and go."""

# ruff: noqa: F811

import collections
import json
import os
import signal
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("lightning")
pytest.importorskip("transformers")

import lightning

import functrain
from functrain._io.files import local_copy
from parity_tests.helpers.pages import PROCESSES
from parity_tests.helpers.programs import Classifier, images, text_trainer, trained
from parity_tests.helpers.stores import bucket, server  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_that_is_stopped_ten_times_ends_with_the_bits_of_an_unbroken_one(server, tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, PROCESSES / "stopped_run.py", server.new_bucket()]
    printed = subprocess.check_output(command, env=os.environ | cache, text=True, timeout=400)
    unbroken, *stopped, last = map(json.loads, printed.splitlines())

    assert [one.get("signal") for one in stopped[1::2]] == [signal.SIGKILL] * 5
    # A SIGTERM that comes before the manager is made ends the process, which has nothing to save.
    assert all(one.get("preempted") or one["signal"] == signal.SIGTERM for one in stopped[::2])
    preempted = [one for one in stopped if one.get("preempted")]
    assert len(preempted) >= 3
    for one, later in zip(preempted, [*preempted[1:], last], strict=True):
        assert later["start"] >= one["end"]  # no batch before a SIGTERM is trained again
    assert 0 < last["start"] < last["end"] == unbroken["end"]
    assert (last["weights"], last["seen"]) == (unbroken["weights"], unbroken["seen"])
    assert collections.Counter(last["seen"]) == dict.fromkeys(range(160), 4)
    assert unbroken["compiled"] > 0 == last["compiled"] < last["cached"]
    assert len(list(tmp_path.glob("jit_step-*-cache"))) == 1


def uploaded(path, bucket):
    pytest.importorskip("fsspec").filesystem("memory").put(str(path), "/bucket/", recursive=True)
    return f"{bucket}/{path.name}"


@pytest.mark.parametrize("bucket", ["memory"], indirect=True)
def test_a_trainer_s_checkpoint_is_taken_from_a_store_and_given_back(bucket, tmp_path):
    text_trainer("llama", tmp_path / "first").train()
    url = uploaded(tmp_path / "first" / "checkpoint-2", bucket)
    run = functrain.take_over(text_trainer("llama", tmp_path / "second"), url)
    run.verify(updates=1).assert_ok()
    run.export(f"{bucket}/checkpoint-4", trained(run, until=4))
    resumed = text_trainer("llama", tmp_path / "third")
    with local_copy(f"{bucket}/checkpoint-4") as folder:
        assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == 4
        assert resumed.train(str(folder)).global_step == 12


@pytest.mark.parametrize("bucket", ["memory"], indirect=True)
def test_lightning_s_checkpoint_is_taken_from_a_store(bucket, tmp_path):
    def trainer(**options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options)

    saver = lightning.pytorch.callbacks.LambdaCallback(
        on_train_epoch_end=lambda own, _: own.save_checkpoint(tmp_path / f"{own.global_step}.ckpt")
    )
    trainer(callbacks=[saver]).fit(Classifier(), images())
    url = uploaded(tmp_path / "6.ckpt", bucket)
    run = functrain.take_over(trainer(), url, module=Classifier(), loader=images())
    assert run.state.step == 6
    run.verify(updates=1).assert_ok()
