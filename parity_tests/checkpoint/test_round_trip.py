import collections
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain import checkpoint, make_trainer, optim, precision, schedules
from parity_tests.helpers.stored_trees import Pair, assert_same, version_1


@pytest.mark.parametrize("with_template", [False, True])
def test_every_kind_of_leaf_and_container_comes_back(path, with_template):
    t = version_1()
    checkpoint.save(path, t)
    for each in (path, Path(__file__).with_name("version_1.safetensors")):
        assert_same(checkpoint.load(each, t if with_template else None), t)
    assert list(checkpoint.load(path)) == list(t)


@pytest.mark.parametrize("t", [None, 3, {}, np.float32(1), {(1, "a"): 1.5}, {True: 1}])
def test_small_trees(path, t):
    checkpoint.save(path, t)
    assert_same(checkpoint.load(path), t)


def test_the_safetensors_library_opens_the_file(path):
    checkpoint.save(path, version_1())
    with safetensors.safe_open(path, "np") as file:
        assert file.get_tensor("transposed").tolist() == [[0, 3], [1, 4], [2, 5]]
        assert file.metadata()["functrain.version"] == "2"


def test_a_class_that_the_file_names_is_not_imported(path):
    checkpoint.save(path, collections.namedtuple("Zen", "a b", module="this")(1, None))
    assert checkpoint.load(path)._asdict() == {"a": 1, "b": None}
    assert "this" not in sys.modules


def test_leaves_are_matched_by_name(path):
    checkpoint.save(path, Pair(1, 2))
    later = collections.namedtuple("Later", "second added first")
    assert checkpoint.load(path, later(0, None, 0)) == (2, None, 1)


def test_a_python_counter_fits_the_array_that_jit_made_of_it(path):
    t = jax.jit(lambda step: step + 1)(0)
    checkpoint.save(path, t)
    assert_same(checkpoint.load(path, 0), t)


def test_every_mismatch_is_listed_and_a_partial_load_reports_it(path):
    one = np.ones(2, np.float32)
    checkpoint.save(path, {"w": one, "shape": one, "dtype": one, "old": one, "ema": None})
    ema = {f"w{i}": one for i in range(30)}
    like = {"w": 0 * one, "shape": np.zeros(3, np.float32), "dtype": np.zeros(2), "ema": ema}
    with pytest.raises(ValueError, match="does not fit") as error:
        checkpoint.load(path, like)
    t, left_out = checkpoint.load_partial(path, like)
    assert_same(t, {**like, "w": one})
    assert set(left_out.missing) == {f"ema.{name}" for name in ema}
    assert left_out.unused == {"old": "float32[2]"}
    assert left_out.mismatched == {
        "shape": "expected float32[3], found float32[2]",
        "dtype": "expected float64[2], found float32[2]",
    }
    assert all(line in str(error.value) for line in str(left_out).splitlines())


def test_float64_is_never_narrowed(path):
    with jax.enable_x64():
        checkpoint.save(path, jnp.float64(1 + 2.0**-40))
    assert checkpoint.load(path).item() == 1 + 2.0**-40
    with pytest.raises(ValueError, match="needs jax_enable_x64"):
        checkpoint.load(path, jax.ShapeDtypeStruct((), np.float64))


@pytest.mark.parametrize(
    ("t", "message"),
    [
        ({"a": {1}}, "'a' is a set"),
        ({"a": np.array(["x"])}, "'a' has the dtype"),
        ({"a": jax.ShapeDtypeStruct((), np.int32)}, "no values"),
        ({"a.b": 1, "a": {"b": 2}}, "two leaves have the name"),
        ({"__metadata__": np.ones(1)}, "reserves"),
    ],
)
def test_what_cannot_be_stored_is_refused(path, t, message):
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoint.save(path, t)
    assert not list(path.parent.iterdir())


def test_loaded_arrays_own_their_memory_and_can_be_donated(path):
    t = [jnp.ones(1000 + 4 * i) for i in range(8)]
    checkpoint.save(path, (t, np.ones(5)))
    loaded, host = checkpoint.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    addresses = {leaf.unsafe_buffer_pointer() for leaf in loaded}
    doubled = jax.jit(lambda t: [2 * leaf for leaf in t], donate_argnums=0)(loaded)
    assert {leaf.unsafe_buffer_pointer() for leaf in doubled} == addresses
    assert all((np.asarray(leaf) == 2).all() for leaf in doubled)
    assert host.sum() == 5
    with pytest.raises(ValueError, match="'0' was donated"):
        checkpoint.save(path, loaded)
    assert_same(checkpoint.load_partial(saved(path, t), loaded)[0], t)


def saved(path, t):
    checkpoint.save(path, t)
    return path


def split(devices):
    return NamedSharding(Mesh(jax.devices()[:devices], ("x",)), PartitionSpec("x"))


@pytest.mark.parametrize("devices", [1, 2])
def test_saved_on_eight_devices_and_loaded_on_fewer(path, devices):
    t = {"w": jnp.arange(16.0), "keys": jax.random.split(jax.random.key(0), 8)}
    checkpoint.save(path, jax.device_put(t, split(8)))
    assert_same(checkpoint.load(path), t)
    like = jax.device_put(t, split(devices))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
    )
    for template in (like, shapes):
        loaded = checkpoint.load(path, template)
        assert_same(loaded, like)
        assert all(x.sharding.is_equivalent_to(split(devices), 1) for x in loaded.values())


def test_a_resumed_run_equals_an_unbroken_one_at_every_cut(tmp_path):
    traces = []

    def loss(params, batch, key):
        traces.append(1)
        return ((params["w"] - jax.random.normal(key, (3,))) ** 2 * batch).mean()

    optimizer = optim.accumulate(optim.adamw(schedules.warmup_cosine(0.1, 2, 6)), 3)
    scale = precision.DynamicScale(4.0, growth_interval=2)
    trainer = make_trainer(loss, optimizer, jnp.bfloat16, scale, 1.0, ema_decay=0.9, has_key=True)
    step = jax.jit(trainer.step, donate_argnums=0)
    batches = np.float32([1, 2, 3, 4, np.nan, 5, 6, 7, 8, 9])

    def start(seed):
        return trainer.init({"w": jnp.full(3, seed, jnp.float32)}, key=jax.random.key(seed))

    state = start(0)
    with checkpoint.Manager(tmp_path) as manager:
        for cut, batch in enumerate(batches):
            manager.save(cut, state)
            state, _ = step(state, batch)
    for cut in range(len(batches)):
        for like in (start(1), jax.eval_shape(lambda: start(1)), None):
            resumed = manager.load(like, step=cut)
            for batch in batches[cut:]:
                resumed, _ = step(resumed, batch)
            assert_same(resumed, state)
    assert len(traces) == step._cache_size() == 1


def test_flax_and_equinox_models(path):
    nnx, linen = pytest.importorskip("flax.nnx"), pytest.importorskip("flax.linen")
    eqx = pytest.importorskip("equinox")

    def models(seed):
        module = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        state = nnx.state(module)
        return {
            "module": module,
            "state": state,
            "moments": optim.freeze(optim.adamw(0.1), "bias").init(state),
            "dropout": nnx.state(nnx.Dropout(0.1, rngs=nnx.Rngs(seed))),
            "linen": {"params": {"kernel": linen.Partitioned(jnp.full(2, seed), ("x",))}},
            "equinox": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)),
        }

    t = models(0)
    checkpoint.save(path, t)
    assert_same(checkpoint.load(path, models(1)), t)
    plain = checkpoint.load(path)
    assert_same(plain["state"]["kernel"], t["module"].kernel[...])
    assert_same(plain["equinox"]["layers"][1]["weight"], t["equinox"].layers[1].weight)


def test_write_json_takes_scalars_and_keeps_the_old_file_on_failure(tmp_path):
    path = tmp_path / "new" / "folder" / "metrics.json"
    checkpoint.write_json(path, {np.int64(1): [jnp.bfloat16(0.5), np.bool_(True), Path("a")]})
    with pytest.raises(TypeError, match="set"):
        checkpoint.write_json(path, {"a": {1}})
    assert json.loads(path.read_text()) == {"1": [0.5, True, "a"]}


def test_files_honour_the_umask(path):
    before = os.umask(0o027)
    try:
        checkpoint.save(path, 1)
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640
