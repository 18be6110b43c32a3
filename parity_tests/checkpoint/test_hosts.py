import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint
from parity_tests.helpers.pages import PROCESSES
from parity_tests.helpers.ranks import running_ranks
from parity_tests.helpers.stored_trees import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.every_version]

pytest.importorskip("orbax.checkpoint")


def run_two_hosts(folder, script="checkpoint_host.py"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, PROCESSES / script, folder, address]
    commands = [[*command, rank] for rank in "01"]
    with running_ranks(commands, stdout=subprocess.PIPE, text=True) as hosts:
        return [host.communicate(timeout=90)[0].strip().rpartition("\n")[2] for host in hosts]


def test_a_pytorch_run_is_imported_onto_a_mesh_of_two_processes(tmp_path):
    assert run_two_hosts(tmp_path, "import_host.py") == ["11", "11"]


def test_two_processes_save_in_the_background_by_one_clock_and_stop_at_one_step(tmp_path):
    first, second = run_two_hosts(tmp_path, "preempted_host.py")
    assert first == second
    steps = list(map(int, first.split()))
    assert len(steps) >= 2
    assert steps[0] > 6
    for name in ("run", "unclosed"):
        [path] = (tmp_path / name).iterdir()
        assert path.name == f"step_{steps[-1]}.safetensors"
        assert checkpoint.load(path)["w"].tolist() == [steps[-1]] * 4


def test_state_that_spans_two_processes(tmp_path):
    assert run_two_hosts(tmp_path) == ["[0. 2.] [0 2] 2", "[4. 6.] [0 2] 2"]
    [path] = tmp_path.iterdir()
    [shards] = path.glob("shards-*")
    assert checkpoint.latest(tmp_path) == path

    t = {"w": 2 * jnp.arange(4.0), "key": jax.random.key(2), "rest": (2, None, np.float64(2))}
    assert_same(checkpoint.load(path), t)
    placed = {"w": jax.device_put(t["w"], jax.devices()[1])}
    assert_same(checkpoint.load_partial(path, placed)[0], placed)
    with pytest.raises(ValueError, match=r"'w': expected float32\[3\], found float32\[4\]"):
        checkpoint.load(path, {**t, "w": jnp.zeros(3)})

    store = pytest.importorskip("fsspec").filesystem("memory")
    store.put(str(path), f"/hosts/{path.name}", recursive=True)
    assert_same(checkpoint.Manager("memory://hosts").load(), t)
    with pytest.warns(UserWarning, match="sets aside"):
        checkpoint.Manager("memory://hosts", background=False).save(1, 1)
    assert_same(checkpoint.load(f"memory://hosts/set_aside/1/{path.name}"), t)
    assert not store.exists(f"/hosts/{path.name}/index.safetensors")
    store.rm("/hosts", recursive=True)

    for file in filter(Path.is_file, shards.rglob("*")):
        whole = file.read_bytes()
        file.write_bytes(whole[:-1] + bytes([sum(whole[-1:]) ^ 1]))
        for read in (checkpoint.load, checkpoint.verify):
            with pytest.raises(ValueError, match="fails its checksum"):
                read(path)
        file.write_bytes(whole)
