"""What makes a hand-over work at real size, shown without a clock: memory, places and counts."""

import cProfile
import gc
import json
import mmap
import os
import pstats
import re
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import large_files, many_leaves, torch_runs
from benchmarks.torch_runs import PLAIN, STACKED, flax_like, loss_fn
from functrain import checkpoint, cli, interop, optim
from functrain._core import placement, progress, transfer
from functrain._io import safetensors_file, streaming

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LAYERS, SHAPE = 16, (512, 256)
LEAF_BYTES = 4 * 512 * 256
SHAPES = {f"layers.{layer}.fc.weight": SHAPE for layer in range(LAYERS)}


@pytest.fixture(scope="module")
def run():
    random = np.random.default_rng(0)
    return torch_runs.adamw_run(SHAPES, lambda shape: random.random(shape, np.float32))


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.pt"
    interop.save(path, run)
    return path


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:4]), ("devices",))


def host_peak(work):
    """The most that numpy and Python hold during `work`, in leaves. JAX's buffers do not count."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / LEAF_BYTES
    finally:
        tracemalloc.stop()


def resident_bytes(path):
    """How much of the mapped file this process holds."""
    pattern = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss:\s*(\d+)"
    sizes = re.findall(pattern, Path("/proc/self/smaps").read_text())
    assert sizes
    return 1024 * sum(map(int, sizes))


def assert_same_run(found, run):
    np.testing.assert_equal(found["model"], run["model"])
    np.testing.assert_equal(found["optimizer"]["state"], run["optimizer"]["state"])


@pytest.mark.parametrize("spec", [jax.P(None, None, "devices"), jax.P("devices"), jax.P()], ids=str)
def test_a_stack_on_a_mesh_goes_there_and_back_layer_by_layer(run, saved, tmp_path, spec):
    sharding = jax.NamedSharding(mesh(), spec)
    like = {"layers.fc.kernel": jax.ShapeDtypeStruct((LAYERS, 256, 512), "f4", sharding=sharding)}
    trainer, state = interop.import_run(saved, loss_fn, like, STACKED, **PLAIN)
    for tree in (state.params, state.opt_state.exp_avg, state.opt_state.exp_avg_sq):
        assert tree["layers.fc.kernel"].sharding == sharding
    expected = np.stack([weight.T for weight in run["model"].values()])
    np.testing.assert_array_equal(state.params["layers.fc.kernel"] + 0, expected)
    with jax.set_mesh(sharding.mesh):
        interop.export_run(tmp_path / "back.pt", trainer, state, saved)  # compiles
        assert (
            host_peak(lambda: interop.export_run(tmp_path / "back.pt", trainer, state, saved)) < 6
        )
    assert_same_run(interop.load(tmp_path / "back.pt", verify=True), run)


def test_the_host_holds_a_few_leaves_of_48_in_both_directions(run, tmp_path):
    """The file is in half precision, so each leaf must pass through a copy on the host."""
    half = jax.tree.map(lambda x: x.astype("f2") if isinstance(x, np.ndarray) else x, run)
    interop.save(tmp_path / "half.pt", half)
    like, imported = flax_like(SHAPES, mesh()), []

    def take_over():
        imported[:] = interop.import_run(tmp_path / "half.pt", loss_fn, like, **PLAIN)

    take_over()
    assert host_peak(take_over) < 3 * transfer.MOST_AT_ONCE
    back = (tmp_path / "back.pt", *imported, tmp_path / "half.pt")
    assert host_peak(lambda: interop.export_run(*back)) < 6
    assert_same_run(interop.load(tmp_path / "back.pt"), half)


def test_the_devices_never_hold_more_than_the_state(run, tmp_path, monkeypatch):
    interop.save(tmp_path / "run.pt", {**run, "ema": run["model"]})
    held = []

    def live_bytes():
        leaves = [array for array in jax.live_arrays() if array.shape == SHAPE[::-1]]
        shards = [shard.data for leaf in leaves for shard in leaf.addressable_shards]
        return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values())

    def counting_put(values, sharding):
        held.append(live_bytes() + (values.ndim > 1) * values.nbytes)
        return transfer.put(values, sharding)

    monkeypatch.setattr(transfer, "MOST_AT_ONCE", 1)
    monkeypatch.setattr(placement, "put", counting_put)
    gc.collect()
    before = live_bytes()
    interop.import_run(tmp_path / "run.pt", loss_fn, flax_like(SHAPES), ema_decay=0.9, **PLAIN)
    assert max(held) - before == 4 * LAYERS * LEAF_BYTES


def test_a_slot_that_the_file_lacks_is_filled_on_its_mesh(run):
    params = interop.import_weights(run["model"], flax_like(SHAPES, mesh()))
    saved = {**run["optimizer"], "state": {0: run["optimizer"]["state"][0]}}
    state = interop.import_optimizer_state(saved, optim.adamw(1e-4), params, list(SHAPES))
    assert np.any(state.exp_avg["layers.0.fc.kernel"])
    assert not np.any(state.exp_avg["layers.1.fc.kernel"])
    assert state.exp_avg["layers.1.fc.kernel"].sharding == params["layers.1.fc.kernel"].sharding


def test_imported_arrays_are_copies_that_a_step_can_donate(saved):
    """In torch's layout, JAX on CPU would adopt the file's own aligned pages."""
    weights = interop.load(saved)["model"]
    params = interop.import_weights(weights, weights)
    first = next(iter(weights))
    value = weights[first][0, 0].item()
    weights[first][0, 0] = -1
    assert params[first][0, 0] == value
    addresses = {leaf.unsafe_buffer_pointer() for leaf in params.values()}
    doubled = jax.jit(lambda t: jax.tree.map(lambda x: 2 * x, t), donate_argnums=0)(params)
    assert {leaf.unsafe_buffer_pointer() for leaf in doubled.values()} == addresses


def test_the_caller_s_settings_reach_the_threads():
    weights = {"bias": np.full(transfer.LARGE_BYTES, 1 + 2.0**-40)}
    with jax.enable_x64(), jax.default_device(jax.devices()[3]):
        bias = interop.import_weights(weights, weights)["bias"]
    np.testing.assert_array_equal(bias, weights["bias"])
    assert bias.devices() == {jax.devices()[3]}
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        like = jax.eval_shape(lambda: {"bias": jnp.zeros(bias.size, out_sharding=jax.P("x"))})
        bias = interop.import_weights(weights, like)["bias"]
    assert [shard.data.size for shard in bias.addressable_shards] == [bias.size // 4] * 4


@on_linux
def test_a_file_s_pages_are_given_back_unless_the_user_wrote_to_them(tmp_path):
    path, size = tmp_path / "weights.pt", 32 << 20
    interop.save(path, {"large": np.ones(size // 4, "f4"), "changed": np.ones(100_000, "f4")})
    weights = interop.load(path)
    weights["changed"][50_000] = -1
    params = interop.import_weights(weights, weights)
    assert resident_bytes(path) < size / 4
    assert params["changed"][50_000] == weights["changed"][50_000] == -1
    assert weights["large"].all()
    assert resident_bytes(path) >= size


def test_a_donated_state_is_refused_before_any_file_is_written(run, tmp_path):
    paths = {name: tmp_path / f"{name}.pt" for name in ("model", "optimizer")}
    for name, path in paths.items():
        interop.save(path, run[name])
    trainer, state = interop.import_run(paths, loss_fn, flax_like(SHAPES), **PLAIN)
    state.opt_state.exp_avg["layers.5.fc.kernel"].delete()
    back = {name: tmp_path / "back" / name for name in paths}
    with pytest.raises(ValueError, match="the state was donated"):
        interop.export_run(back, trainer, state, paths)
    assert not (tmp_path / "back").exists()


def test_only_long_work_shows_progress(saved, tmp_path, monkeypatch, capsys):
    def there_and_back():
        trainer, state = interop.import_run(saved, loss_fn, flax_like(SHAPES), **PLAIN)
        interop.export_run(tmp_path / "back.pt", trainer, state, saved)
        return {line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if line}

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert there_and_back() == set()
    monkeypatch.setattr(progress, "QUIET_BYTES", LEAF_BYTES)
    loading = {"loading the weights", "loading the optimizer's state"}
    assert there_and_back() == {*loading, "writing back.pt"}


def test_progress_counts_the_bytes(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.Progress("reading", 3 * 10**9) as shown:
        shown.advance(10**9)
        shown.advance(2 * 10**9)
    assert re.match(r"reading: 100%.* 3.00G/3.00G ", capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize("block_bytes", [8, 100, 10_000])
def test_blocks_are_the_bytes_in_row_major_order(monkeypatch, block_bytes):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", block_bytes)
    whole = np.arange(3 * 70 * 5.0).reshape(3, 70, 5)
    views = [whole, whole.swapaxes(1, 2), whole[:, ::-2], whole[:0], whole[0, 0, 0]]
    for array in [*views, whole.astype(">f4"), np.broadcast_to(whole[0], whole.shape)]:
        expected = array.astype(array.dtype.newbyteorder("=")).tobytes()
        assert b"".join(streaming.blocks(array)) == expected


@pytest.fixture
def twice_the_memory():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this kernel reserves memory for every writable mapping")
    kilobytes = re.findall(r"(?:Mem|Swap)Total:\s*(\d+)", Path("/proc/meminfo").read_text())
    return 2 * 1024 * sum(map(int, kilobytes))


@on_linux
def test_safetensors_larger_than_memory_open_and_can_be_written_to(
    twice_the_memory, tmp_path, capsys
):
    path = tmp_path / "huge.safetensors"
    entries = safetensors_file.lay_out({"w": (np.dtype("u1"), (twice_the_memory,))})
    path.write_bytes(safetensors_file.encode_header(entries, {}))
    os.truncate(path, path.stat().st_size + twice_the_memory)
    array = interop.load(path)["w"]
    array[-1] = 7
    assert (array[-1], interop.load(path)["w"][-1]) == (7, 0)
    assert not cli.main(["inspect", "--json", str(path)])
    assert json.loads(capsys.readouterr().out)["bytes"] == twice_the_memory
    path.unlink()


@on_linux
def test_a_torch_file_larger_than_memory_opens(twice_the_memory, tmp_path):
    pytest.importorskip("torch")
    shapes = {f"w{number}": (2**28,) for number in range(twice_the_memory // (12 * 2**28) + 1)}
    torch_runs.save_sparse(tmp_path / "huge.pt", shapes)
    assert (tmp_path / "huge.pt").stat().st_size > twice_the_memory
    array = interop.load(tmp_path / "huge.pt")["model"]["w0"]
    array[-1] = 7
    assert array[-2:].tolist() == [0, 7]
    (tmp_path / "huge.pt").unlink()


def test_the_commands_hold_a_block_and_not_the_file(run, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 16 * mmap.PAGESIZE)
    ours, back = str(tmp_path / "ours.safetensors"), str(tmp_path / "back.pt")
    for command in (["convert", str(saved), ours], ["inspect", ours], ["convert", ours, back]):
        assert host_peak(lambda command=command: cli.main(command)) < 4
    assert_same_run(interop.load(back, verify=True), run)


def test_a_distributed_checkpoint_is_joined_a_tensor_at_a_time(run, tmp_path, monkeypatch):
    distributed = pytest.importorskip("torch.distributed.checkpoint")
    with pytest.warns(UserWarning, match="torch.distributed is"):
        distributed.save(interop.to_torch(run), checkpoint_id=tmp_path / "saved", no_dist=True)
    like, imported = flax_like(SHAPES, mesh()), []

    def take_over():
        imported[:] = interop.import_run(
            tmp_path / "saved", loss_fn, like, order=list(SHAPES), **PLAIN
        )

    assert host_peak(take_over) < 4 * transfer.MOST_AT_ONCE
    back = (tmp_path / "back", *imported, tmp_path / "saved")
    assert host_peak(lambda: interop.export_run(*back)) < 8
    converting = ["convert", str(tmp_path / "back"), str(tmp_path / "back.safetensors")]
    assert host_peak(lambda: cli.main(converting)) < 8
    np.testing.assert_equal(checkpoint.load(tmp_path / "back.safetensors")["model"], run["model"])

    monkeypatch.setattr(
        "functrain.interop.files.distributed.memory_size", lambda: LAYERS * LEAF_BYTES
    )
    loaded = {}
    assert host_peak(lambda: loaded.update(interop.load(tmp_path / "back"))) < 8
    states = loaded["optimizer"]["state"]
    loaded["optimizer"]["state"] = {int(number): state for number, state in states.items()}
    assert_same_run(loaded, run)
    assert all(weight.flags.writeable for weight in loaded["model"].values())


@on_linux
def test_no_shard_stays_open_once_its_tensor_is_joined(tmp_path):
    pytest.importorskip("torch.distributed.checkpoint")
    large_files.save_distributed(tmp_path, 2)
    gc.disable()
    try:
        loaded = interop.load(tmp_path)
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
    assert loaded["w1"].shape == (4096, 4096)


@pytest.mark.filterwarnings("ignore:the saved optimizer and this one disagree")
def test_the_number_of_calls_is_linear_in_the_leaves(tmp_path):
    def calls(work):
        profile = cProfile.Profile()
        profile.runcall(work)
        return pstats.Stats(profile).total_calls

    few, many = (many_leaves.cases(many_leaves.Model(count, tmp_path)) for count in (20, 120))
    for name in few:
        if re.search("resolved|a star|tied|as names|a glob", name):
            few[name](), many[name]()  # fills the caches
            assert calls(many[name]) < 6.3 * calls(few[name]), name


def test_an_unknown_order_among_many_groups_is_refused_without_a_long_search():
    shapes = {f"w{number}": (2,) for number in range(1000)}
    saved = torch_runs.adamw_run(shapes, np.ones)
    group = saved["optimizer"]["param_groups"][0]
    saved["optimizer"]["param_groups"] = [{**group, "params": [key]} for key in group["params"]]
    with pytest.raises(ValueError, match="more than one choice"):
        interop.import_optimizer_state(
            saved["optimizer"], optim.adamw(), saved["model"], state_dict=saved["model"]
        )
