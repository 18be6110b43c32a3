"""Damaged and hostile files. None of these tests needs torch."""

import io
import pickle
import sys
import zipfile

import numpy as np
import pytest

pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st

from functrain import interop
from functrain.interop.files import legacy_format
from functrain.interop.files.pickler import Pickler


def ops(value):
    """The opcodes that put `value` on the stack."""
    return pickle.dumps(value, 2)[2:-1]


def zipped(opcodes, storage=bytes(16)):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("a/data/0", storage)
    return file.getvalue()


def legacy(opcodes, storage=bytes(16)):
    head = [int.from_bytes(legacy_format.MAGIC, "little"), 1001, {}]
    pickles = [*map(ops, head), opcodes, ops(["0"] if b"Storage" in opcodes else [])]
    tail = (len(storage) // 4).to_bytes(8, "little") + storage
    return b"".join(b"\x80\x02" + each + b"." for each in pickles) + tail


def tensor(offset=0, shape=(4,), strides=(1,), count=4):
    storage = b"(" + ops("storage") + b"ctorch\nFloatStorage\n" + ops("0") + ops("cpu") + ops(count)
    rest = b"".join(map(ops, (offset, shape, strides, False, None)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"tQ" + rest + b"tR"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("refused") / "file.pt"

    def write_and_load(data, **options):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return interop.load(path, **options)

    return write_and_load


@pytest.fixture(params=[zipped, legacy])
def wrap(request):
    return request.param


def test_the_files_of_these_tests_load_when_nothing_is_wrong(load, wrap):
    assert load(wrap(tensor(), np.arange(4, dtype="f4").tobytes())).tolist() == [0, 1, 2, 3]


def test_nothing_is_imported_or_run(load, wrap, tmp_path):
    marker = tmp_path / "marker"
    calls = b"(cbuiltins\nopen\n" + ops((str(marker), "w")) + b"Rcthis\ns\nt"
    with pytest.warns(UserWarning, match=r"builtins\.open, this\.s"):
        opened, _ = load(wrap(calls))
    assert opened.args == (str(marker), "w")
    assert not marker.exists()
    assert "this" not in sys.modules


HOSTILE = {
    "long view": (tensor(shape=(5,)), "leaves its storage"),
    "late view": (tensor(offset=1), "leaves its storage"),
    "wide view": (tensor(strides=(2**62,)), "leaves its storage"),
    "backward view": (tensor(strides=(-1,)), "other than a size"),
    "huge storage": (tensor(count=2**50), "cut off or damaged"),
    "huge expansion": (tensor(shape=(2**50,), strides=(0,)), "memory cap"),
    "huge bytes": (b"\x8e" + (2**50).to_bytes(8, "little"), "bytes are declared"),
    "huge bytearray": (b"\x96" + (2**50).to_bytes(8, "little"), "bytes are declared"),
    "bytearray by size": (b"cbuiltins\nbytearray\n" + ops((2**50,)) + b"R", "where a bytes"),
    "codec": (b"c_codecs\nencode\n" + ops(("a", "idna")) + b"R", "encodes bytes"),
    "deep tuple": (b")" + b"\x85" * 5000, "100 levels"),
    "deep key": (b"})" + b"\x85" * 5000 + b"Ns", "1,000 parts"),
    "doubling key": (b"\x8f()" + b"2\x86" * 60 + b"\x90", "1,000 parts"),
    "doubling value": (b")" + b"2\x86" * 60, "20,000,000 entries"),
    "write to a tensor": (tensor() + b"K\x00K\x01s", "ndarray as a dict"),
    "state of a dtype": (b"ctorch\nfloat32\n}b", "sets the state"),
    "method": (b"ccollections\nOrderedDict\n)R" + ops({"items": 1}) + b"b", "replaces a method"),
    "extension": (b"\x82\x01", "instruction"),
}


@pytest.mark.parametrize(("opcodes", "message"), HOSTILE.values(), ids=HOSTILE)
def test_refuses(load, wrap, opcodes, message):
    with pytest.raises(ValueError, match=f"cannot load .*file.pt: .*{message}"):
        load(wrap(opcodes))


def test_the_memory_cap_counts_objects(load, wrap):
    sets = wrap(b"(" + b"\x8f" * 1000 + b"t")
    assert len(load(sets)) == 1000
    with pytest.raises(ValueError, match="raise max_memory"):
        load(sets, max_memory=200_000)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (b"", "empty"),
        (pickle.dumps(list(range(30))), "plain pickle"),
        (b"some text that is no checkpoint", "neither"),
        (zipped(b"N").replace(b"data.pkl", b"data.npy"), "torch.save did not write"),
    ],
    ids=["lfs", "html", "empty", "pickle", "text", "zip"],
)
def test_says_what_a_file_is(load, data, message):
    with pytest.raises(ValueError, match=message):
        load(data)


def test_every_cut_is_called_one(load, wrap):
    whole = wrap(tensor())
    for size in range(1, len(whole)):
        with pytest.raises(ValueError, match="cut off"):
            load(whole[:size])


def test_verify_finds_a_flipped_bit_in_a_tensor(load):
    damaged = zipped(tensor(), b"0123456789abcdef").replace(b"abcdef", b"abcdeg")
    assert load(damaged).shape == (4,)
    with pytest.raises(ValueError, match="checksum of its record 'data/0'"):
        load(damaged, verify=True)


SAMPLE = Pickler().dumps({"w": np.ones((2, 2), "f4"), "rest": [1, b"a", {2}, (0.5, None)]})[2:-1]


@pytest.mark.filterwarnings("ignore:.*placeholders")
@pytest.mark.parametrize("wrap", [zipped, legacy])
@settings(max_examples=150)
@given(start=st.integers(0, len(SAMPLE)), dropped=st.integers(0, 3), added=st.binary(max_size=3))
def test_a_changed_pickle_loads_or_is_refused_by_name(load, wrap, start, dropped, added):
    refusal = "cannot load"
    try:
        load(wrap(SAMPLE[:start] + added + SAMPLE[start + dropped :]))
    except ValueError as error:
        refusal = str(error)
    assert refusal.startswith("cannot load")
