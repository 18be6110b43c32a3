"""Files that live torch wrote, and files that live torch opens."""

import argparse
import collections
import enum
import json
import pathlib
import random
import subprocess
import sys
import warnings
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("hypothesis")

from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from safetensors.torch import save_file

from functrain import interop
from functrain._core.tensors import to_numpy
from functrain.interop.files.tensors import DTYPES, STORAGE_CLASSES

FIELDS = "model_dict optimizer_dict scheduler_dict offset epoch encoder_params"
CheckpointState = collections.namedtuple("CheckpointState", FIELDS)
Pair = collections.namedtuple("Pair", "step weight")
Mode = enum.Enum("Mode", "TRAIN EVAL")


class Config(dict):
    pass


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor | np.ndarray | jax.Array):
        found, expected = (
            to_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in (found, expected)
        )
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
        return
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@pytest.fixture(params=[(z, p) for z in ("zip", "legacy") for p in (2, 3, 4, 5)], ids=str)
def through_torch(request, path):
    def write_and_load(value):
        is_zip, protocol = request.param[0] == "zip", request.param[1]
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        return interop.load(path)

    return write_and_load


def every_dtype():
    bits = torch.arange(96, dtype=torch.uint8)
    tensors = {n: bits.clone().view(getattr(torch, n)).reshape(2, -1).T[1:] for n in DTYPES}
    return {**tensors, "bool": torch.tensor([True, False])}


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.arange(12.0).reshape(4, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer, scheduler


def test_reads_every_dtype_and_kind_of_view(through_torch):
    base = torch.arange(24.0).reshape(4, 6)
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    saved = {
        **every_dtype(),
        "views": [base, base.T, base[1:, ::2], base[2, 3], base[:0], base[0].expand(5, 6)],
        "windows": base.flatten().unfold(0, 4, 2),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "tagged": tagged,
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": torch.sparse_coo_tensor(
            [[0, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True
        ),
        "empty": torch.empty(0, 3),
    }
    loaded = through_torch(saved)
    assert_same(loaded, saved)
    assert np.shares_memory(loaded["views"][0], loaded["views"][1])
    assert loaded["views"][-1].strides == (0, 4)


def test_reads_what_scripts_put_beside_the_weights(through_torch):
    shared = np.arange(3)
    saved = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a")),
        "numpy": [np.float32(0.5), np.int64(3), np.bool_(True), np.str_("é"), np.dtype("int8")],
        "arrays": [shared, shared, np.ones((2, 3)).T, np.array(["a", "bc"]), np.zeros((0, 2))],
        "permuted": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        "bf16": np.array([1.5], jnp.bfloat16),
        "rng": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "plain": [None, 2**70, 1j, b"\xff", b"", bytearray(b"a"), {1}, frozenset({(1, 2)})],
    }
    extras = [torch.Size([2]), torch.device("cuda:1"), torch.float16, torch.__version__]
    extras += [collections.defaultdict(list, a=[1]), np.array([{"a": 1}, None])]
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded, others = through_torch((saved, extras))
    assert_same(loaded, saved)
    assert others[:5] == [(2,), "cuda:1", np.float16, str(torch.__version__), {"a": [1]}]
    assert others[5].tolist() == [{"a": 1}, None]


def test_reads_the_checkpoints_of_dpr_and_the_detector(through_torch):
    state = CheckpointState(*(part.state_dict() for part in training_state()), 5, 1, {"dim": 8})
    assert_same(through_torch(state._asdict()), state._asdict())
    loaded = through_torch(state)
    assert_same(loaded._asdict(), state._asdict())
    assert loaded.model_dict._metadata == state.model_dict._metadata


def test_other_classes_keep_their_data_as_placeholders(through_torch):
    model = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match=r"Config, .*Mode, .*Pair, .*linear\.Linear"):
        pair, config, mode, module = through_torch(
            [Pair(3, model.bias), Config(a=1), Mode.EVAL, model]
        )
    assert_same(tuple(pair), (3, model.bias))
    assert config["a"] == 1
    assert mode.args == (2,)
    assert_same(module["_parameters"]["weight"], model.weight)


@pytest.mark.parametrize("is_zip", [False, True])
def test_the_oldest_protocols_are_read_as_far_as_torch_reads_them(path, is_zip):
    def load(value, protocol):
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        return interop.load(path)

    plain = {"args": argparse.Namespace(lr=0.1), "text": "é" * 2000, "rest": [True, 2**70, b"a"]}
    state = {**plain, "parts": [part.state_dict() for part in training_state()]}
    assert_same(load(state, 1), state)
    assert_same(load(plain, 0), plain)
    with pytest.raises(ValueError, match=r"protocol 0.*torch\.load cannot read it either"):
        load(state, 0)
    with pytest.raises((AssertionError, RuntimeError, TypeError, ValueError)):
        torch.load(path, weights_only=False)


def test_arrays_are_mapped_and_writing_to_them_leaves_the_file(through_torch, path):
    loaded = through_torch(torch.zeros(100_000))
    loaded += 1
    assert not interop.load(path, max_memory=50_000).any()


def test_reads_an_archive_that_was_compressed_afterwards(path, tmp_path):
    torch.save(saved := torch.ones(100_000), path)
    packed = tmp_path / "packed.pt"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(interop.load(packed, verify=True), saved)
    with pytest.raises(ValueError, match="memory cap of 50,000"):
        interop.load(packed, max_memory=50_000)


def test_reads_and_writes_with_torch_blocked(path):
    saved = {"w": torch.tensor([1.0, -0.0, 1e30], dtype=torch.bfloat16), **every_dtype()}
    torch.save(saved, path)
    code = (
        "import sys; sys.modules['torch'] = None; from functrain import interop;"
        "interop.save(sys.argv[1] + '.copy', interop.load(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert_same(torch.load(f"{path}.copy", weights_only=True), saved)


@pytest.mark.parametrize(
    ("name", "write"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_reads_hugging_face_folders(tmp_path, name, write):
    weights = {"a": torch.ones(2, dtype=torch.bfloat16), "b": torch.arange(3)}
    with pytest.raises(FileNotFoundError, match="the folder has no"):
        interop.load(tmp_path)
    write({"a": weights["a"]}, tmp_path / name)
    assert_same(interop.load(tmp_path), {"a": weights["a"]})
    (tmp_path / name).rename(tmp_path / "1")
    write({"b": weights["b"]}, tmp_path / "2")

    def load_with(**places):
        (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
        return interop.load(tmp_path)

    assert_same(load_with(a="1", b="2"), weights)
    for shard, message in [
        ("3", "missing:\n  3"),
        ("1", "'b' is not in 1"),
        ("../2", "its folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_with(a="1", b=shard)


@pytest.mark.filterwarnings("ignore")
def test_says_what_it_cannot_read(path):
    for tensor, message in [
        (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "QInt8Storage"),
        (torch.zeros(2, dtype=torch.complex32), "complex32"),
        (torch.eye(2).to_sparse_csr(), "to_dense"),
    ]:
        torch.save(tensor, path)
        with pytest.raises(ValueError, match=message):
            interop.load(path)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_opens_what_we_save(path, mmap):
    matrix = np.arange(6).reshape(2, 3)
    saved = {
        "torch": every_dtype(),
        "numpy": {name: to_numpy(tensor) for name, tensor in every_dtype().items()},
        "views": [matrix.T, matrix[::-1], np.broadcast_to(matrix, (4, 2, 3)), np.zeros((0, 2))],
        "jax": (jnp.float32(2), jnp.ones((2, 3), jnp.bfloat16).T, np.array(7)),
        "plain": [None, True, -(2**31), 2**70, 0.1, 1j, "é", b"\xff", b"", bytearray(b"a"), {1}],
        (1, "key"): collections.Counter([3, 3]),
    }
    interop.save(path, saved)
    assert_same(torch.load(path, weights_only=True, mmap=mmap), saved)
    assert_same(interop.load(path, verify=True), saved)


def test_saved_storages_are_aligned_and_written_once(path):
    weight = np.ones(1000, np.float32)
    interop.save(path, [np.ones(3, "int8"), weight, weight[:], np.broadcast_to(weight, (99, 1000))])
    assert path.stat().st_size < 3 * weight.nbytes
    assert all(array.ctypes.data % 64 == 0 for array in interop.load(path))
    _, first, tied, _ = torch.load(path, weights_only=True)
    assert first.data_ptr() == tied.data_ptr()


def test_saves_scalars_dtypes_and_swapped_bytes(path):
    interop.save(path, [np.float32(0.5), np.dtype("int8"), torch.half, np.array([1, 2], ">i4")])
    expected = [0.5, torch.int8, torch.half, torch.tensor([1, 2], dtype=torch.int32)]
    assert_same(torch.load(path, weights_only=True), expected)


def test_a_loaded_file_can_be_saved_over_itself_and_resumed(path):
    parts = training_state()
    states = [part.state_dict() for part in parts]
    looped = Config()
    looped["parent"] = looped
    extras = [argparse.Namespace(out=pathlib.Path("a")), Pair(1, 2), {Mode.EVAL: 1}, looped]
    torch.save([states, extras], path)
    with pytest.warns(UserWarning, match="placeholders"):
        loaded = interop.load(path)
    with pytest.warns(UserWarning, match="Namespace as dict"):
        interop.save(path, loaded)
    again, extras = torch.load(path, weights_only=True)
    assert extras[:3] == [{"out": "a"}, (1, 2), {(f"{__name__}.Mode", 2): 1}]
    assert extras[3]["parent"] is extras[3]
    assert again[0]._metadata == states[0]._metadata
    for part, state, expected in zip(training_state(), again, states, strict=True):
        part.load_state_dict(state)
        assert_same(part.state_dict(), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "'a.0' is a object"),
        (lambda: jax.random.key(0), "'a.0' has dtype key.*key_data"),
        (lambda: np.zeros(1, "datetime64[s]"), "which torch lacks"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), "'a.0' is a masked array"),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, make, message):
    interop.save(path, 1)
    with pytest.raises(TypeError, match=message):
        interop.save(path, {"a": [make()]})
    assert interop.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    strides = [draw(st.integers(0, 5)) for _ in shape]
    dtype = getattr(torch, draw(st.sampled_from(sorted(STORAGE_CLASSES))))
    return torch.arange(40).to(dtype).as_strided(shape, strides, draw(st.integers(0, 9)))


NESTS = st.recursive(
    views() | st.none() | st.integers() | st.floats(allow_nan=False) | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner),
    max_leaves=8,
)


@given(NESTS)
def test_any_nest_goes_there_and_back(tmp_path_factory, nest):
    path = tmp_path_factory.mktemp("nest") / "file.pt"
    torch.save(nest, path)
    interop.save(path, interop.load(path))
    assert_same(torch.load(path, weights_only=True), nest)
