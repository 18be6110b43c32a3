"""Two real processes on loopback."""

import signal
import socket
import sys

import jax
import numpy as np
import pytest

pytest.importorskip("orbax.checkpoint")

from examples import many_devices
from functrain import checkpoint
from parity_tests.helpers.pages import ROOT
from parity_tests.helpers.ranks import running_ranks
from parity_tests.processes import training_rank as ranks

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.every_version]


def launch(*arguments):
    """Both ranks' exit codes. As a launcher does, it ends rank 0 if rank 1 dies."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1] - 1  # JAX's coordinator takes the one above MASTER_PORT
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    with running_ranks([command, command], shared, cwd=ROOT) as processes:
        if processes[1].wait(300) == 0:
            processes[0].wait(300)
    return [process.returncode for process in processes]


def test_two_processes_match_ddp_and_resume_after_a_kill(tmp_path):
    assert launch(ranks.__name__, "jax", tmp_path)[1] == -signal.SIGKILL
    assert not list(tmp_path.glob("killed*"))
    assert launch(ranks.__name__, "jax", tmp_path) == [0, 0]
    assert [path.name for path in tmp_path.glob("first*")] == ["first0"]
    for rank in "01":
        unbroken, resumed = (
            np.load(tmp_path / f"{run}{rank}.npz") for run in ("unbroken", "resumed")
        )
        assert resumed["first"] == 10
        assert unbroken["scales"].tolist() == [2**16] * ranks.OVERFLOW + [2**15] * 13
        for key in ("weight", "ema"):
            np.testing.assert_array_equal(resumed[key], unbroken[key])

    alone = checkpoint.load(checkpoint.latest(tmp_path / "run"), ranks.trainer().init(ranks.START))
    np.testing.assert_array_equal(alone.params["weight"], unbroken["weight"])

    pytest.importorskip("torch")
    assert launch(ranks.__name__, "torch", tmp_path) == [0, 0]
    for rank in "01":
        ours, theirs = (np.load(tmp_path / f"{run}{rank}.npz") for run in ("unbroken", "torch"))
        np.testing.assert_allclose(ours["weight"], theirs["weight"], atol=1e-5, rtol=0)
        np.testing.assert_array_equal(ours["scales"], theirs["scales"])
        assert abs(theirs["weight"] - ranks.START["weight"]).max() > 0.05


def test_the_example_gives_one_result_on_this_process_s_devices_and_on_two_hosts(tmp_path, capsys):
    here = many_devices.main(str(tmp_path / "here"))
    assert launch(many_devices.__name__, tmp_path / "hosts") == [0, 0]
    there = many_devices.main(str(tmp_path / "hosts"))
    assert "resumed at step 60" in capsys.readouterr().out
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), here.params, there.params
    )
