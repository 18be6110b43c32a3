import collections
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain import devices


class Pair(NamedTuple):
    ids: object
    label: object


@dataclasses.dataclass(frozen=True)
class Sample:
    ids: object
    label: str


@pytest.mark.parametrize("empty", [[], (), {}, None, "", collections.OrderedDict()])
def test_empty_batch_keeps_its_type(empty):
    moved = devices.put(empty)
    assert (type(moved), moved) == (type(empty), empty)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: (x, "cat"), lambda t: t[0]),
        (lambda x: [{"boxes": x}], lambda t: t[0]["boxes"]),
        (lambda x: Pair(x, "cat"), lambda t: t.ids),
        (lambda x: Sample(x, "cat"), lambda t: t.ids),
        (lambda x: collections.OrderedDict(z=x, a=1), lambda t: t["z"]),
        (lambda x: collections.defaultdict(list, z=x), lambda t: t["z"]),
    ],
)
def test_containers_keep_their_type(wrap, unwrap):
    batch, target = wrap(np.arange(3)), jax.devices("cpu")[1]
    moved = devices.put(batch, target)
    assert type(moved) is type(batch)
    assert (unwrap(moved).devices(), unwrap(moved).tolist()) == ({target}, [0, 1, 2])
    assert isinstance(unwrap(batch), np.ndarray)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_keys_keep_their_order_and_may_be_of_mixed_types(kind):
    moved = devices.put(kind({"z": np.ones(1), 3: np.ones(1), "a": np.ones(1)}))
    assert list(moved) == ["z", 3, "a"]
    assert all(isinstance(leaf, jax.Array) for leaf in moved.values())


def test_defaultdict_keeps_its_order_and_factory():
    moved = devices.put(collections.defaultdict(list, {"z": np.ones(1), "a": 1, 3: None}))
    assert (list(moved), moved.default_factory) == (["z", "a", 3], list)


def test_subclass_of_list_is_entered():
    class Targets(list):
        pass

    moved = devices.put(Targets([np.ones(1)]))
    assert (type(moved), isinstance(moved[0], jax.Array)) == (Targets, True)


def test_plain_values_stay():
    values = [3, 0.5, True, "cat", b"raw", None, np.array(["a"]), np.array([None]), Sample, len]
    assert all(a is b for a, b in zip(devices.put(values), values, strict=True))


def test_jax_arrays_and_keys_move():
    target = jax.devices("cpu")[2]
    moved = devices.put((jnp.ones(2), jax.random.key(0)), target)
    assert [leaf.devices() for leaf in moved] == [{target}] * 2


def test_sharding_splits_the_batch_and_names_what_does_not_fit():
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:4], ("x",)), PartitionSpec("x"))
    assert devices.put({"x": np.ones((8, 3))}, sharding)["x"].sharding == sharding
    with pytest.raises(ValueError, match=r"'batch\.y'"):
        devices.put({"batch": {"x": np.ones(8), "y": np.ones(6)}}, sharding)


@pytest.mark.parametrize("target", ["cuda", 0])
def test_what_is_no_device_is_refused(target):
    with pytest.raises(TypeError, match="device must be"):
        devices.put({"x": np.ones(2)}, target)


def test_loader_may_reuse_its_buffer():
    buffers = [np.ones(4096, np.float32) for _ in range(8)]  # JAX aliases the aligned ones
    moved = devices.put(buffers)
    for buffer in buffers:
        buffer[:] = 0
    assert all(leaf.all() for leaf in moved)


@pytest.mark.parametrize(
    "array", [np.arange(6).reshape(2, 3).T, np.arange(4)[::-1], np.arange(3, dtype=">f4")]
)
def test_any_memory_layout(array):
    assert devices.put(array).tolist() == array.tolist()


@pytest.mark.parametrize("value", [2**40, -(2**40), 1e300])
def test_64_bit_value_is_kept_or_refused(value):
    batch = {"ids": np.array([0, value])}
    with pytest.raises(OverflowError, match="'ids' holds"):
        devices.put(batch)
    with jax.enable_x64(True):
        assert devices.put(batch)["ids"].tolist() == [0, value]


def test_values_that_are_not_finite_pass():
    array = np.array([np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(devices.put(array), array)


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "uint8", "bool"]
)
def test_torch_tensor_keeps_its_bits(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[1.0, -0.0, 0.3], [100.0, 2.0, 3.0]]).to(getattr(torch, dtype)).T
    moved = devices.put({"x": tensor})["x"]
    assert (moved.dtype.name, moved.shape) == (dtype, (3, 2))
    assert moved.tobytes() == tensor.contiguous().view(torch.uint8).numpy().tobytes()


def test_torch_parameters_scalars_and_sparse_tensors():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(2))
    scalar = torch.tensor(2.0, dtype=torch.bfloat16)
    moved = devices.put([weight, scalar, torch.tensor(3), torch.eye(2).to_sparse()])
    weight.data.zero_()
    assert [leaf.tolist() for leaf in moved] == [[1, 1], 2, 3, [[1, 0], [0, 1]]]
