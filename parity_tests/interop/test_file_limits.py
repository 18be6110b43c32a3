"""Small files that ask for much are refused before the work is done or the memory is taken."""

import contextlib
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

pytest.importorskip("hypothesis")

from functrain import interop
from functrain.cli import _convert, _inspect, main
from functrain.interop.files import limits, unpickler
from parity_tests.interop.test_files_refused import legacy, ops, tensor, zipped


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@pytest.fixture
def reads(monkeypatch):
    """The size of every read that an unpickler makes."""
    sizes, read = [], unpickler.Cursor.read

    def counted(cursor, size):
        sizes.append(size)
        assert len(sizes) < 1000
        return read(cursor, size)

    monkeypatch.setattr(unpickler.Cursor, "read", counted)
    return sizes


@contextlib.contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def write_compressed(path, opcodes, storage=b"", declared_size=None):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("a/data/0", storage)
    if declared_size is not None:
        data = bytearray(path.read_bytes())
        struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, declared_size)
        path.write_bytes(data)


def test_thirty_million_entries_are_refused_before_one_is_built(path, reads):
    write_compressed(path, b"](" + b"N" * 30_000_000 + b"e")
    assert path.stat().st_size < 30_000
    with pytest.raises(ValueError, match="more than 20,000,000 entries"):
        interop.load(path)
    assert not reads


@pytest.mark.parametrize("wrap", [zipped, legacy])
@pytest.mark.parametrize("entry", [b"K\x01", b"X\x01\0\0\0.", b"ca\nb\n", b"\x8c\x01.", b"I1\n"])
def test_entries_of_any_kind_are_counted_first(path, reads, monkeypatch, wrap, entry):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 50_000)
    path.write_bytes(wrap(b"](" + entry * 100_001 + b"e"))
    with pytest.raises(ValueError, match="more than 50,000 entries"):
        interop.load(path)


def test_instructions_that_build_nothing_are_counted_first(path, reads):
    write_compressed(path, b"N" + b"q\x00" * 300_000)
    with pytest.raises(ValueError, match="its pickle would pass the memory cap"):
        interop.load(path, max_memory=10_000_000)
    assert not reads


@pytest.mark.parametrize("verify", [False, True])
def test_a_member_of_one_and_a_half_gigabytes_is_not_unpacked(path, verify):
    size = 1_500_000_000
    write_compressed(path, tensor(count=size // 4), bytes(10_000_000), declared_size=size)
    with (
        memory_below(1_000_000),
        pytest.raises(ValueError, match=r"1,500,000,000 bytes.*memory cap"),
    ):
        interop.load(path, verify=verify)


def test_a_member_that_fits_is_unpacked_once_and_held_once(path):
    size = 20_000_000
    write_compressed(path, tensor(count=size // 4), bytes(size))
    with memory_below(1.5 * size):
        loaded = interop.load(path, verify=True, max_memory=2 * size)
    assert loaded.tolist() == [0] * 4
    assert loaded.flags.writeable


@pytest.mark.parametrize(("declared", "message"), [(16, "longer"), (30_000_000, "shorter")])
def test_a_member_must_have_the_size_that_it_declares(path, declared, message):
    write_compressed(path, tensor(), bytes(20_000_000), declared_size=declared)
    with memory_below(declared + 10_000_000), pytest.raises(ValueError, match=message):
        interop.load(path)


def overlapping_windows():
    return [tensor(start, (20_000, 25_000), (1, 1), count=50_000) for start in range(200)]


@pytest.mark.parametrize(
    ("tensors", "target"),
    [
        ([tensor(shape=(500_000_000,), strides=(0,))] * 200, "out.safetensors"),
        (overlapping_windows(), "out.safetensors"),
        (overlapping_windows(), "out.pt"),
    ],
    ids=["expanded", "windows", "windows for torch"],
)
def test_convert_does_not_start_on_400_gigabytes(path, capsys, tensors, target):
    write_compressed(path, b"](" + b"".join(tensors) + b"e", bytes(200_000))
    with memory_below(20_000_000):
        assert main(["convert", str(path), str(path.with_name(target))]) == 1
    assert "would take 400,000,000,000 bytes" in capsys.readouterr().err
    assert list(path.parent.iterdir()) == [path]


def test_the_limit_of_convert_can_be_raised(path, capsys):
    interop.save(path, dict.fromkeys("abcd", np.ones(100_000, np.float32)))
    line = ["convert", str(path), str(path.with_suffix(".safetensors")), "--max-memory"]
    assert main([*line, "1000000"]) == 1
    assert "raise --max-memory" in capsys.readouterr().err
    assert main([*line, "1600000"]) == 0


NAMESPACE = b"cargparse\nNamespace\n)\x81}" + ops("a")
LONG_TEXT = pickle.BINUNICODE + struct.pack("<I", 50_000) + b"a" * 50_000


@pytest.mark.parametrize(
    ("opcodes", "command", "message"),
    [
        (NAMESPACE + b")" + b"2\x86" * 60 + b"sb", "inspect", "20,000,000 entries"),
        (NAMESPACE + b")" + b"2\x86" * 60 + b"sb", "convert", "20,000,000 entries"),
        (b"}" + LONG_TEXT + tensor() + b"2\x86" * 20 + b"s", "inspect", "its names and strings"),
        (LONG_TEXT + b"2\x86" * 20, "convert", "its names and strings"),
        (b"K\x01" + b"2\x86" * 22, "convert", "the header of"),
    ],
    ids=["object listed", "object converted", "names", "strings", "header"],
)
def test_commands_measure_before_they_walk(path, capsys, monkeypatch, opcodes, command, message):
    monkeypatch.delattr(_inspect, "_leaves")
    monkeypatch.delattr(_convert, "_changed")
    path.write_bytes(zipped(opcodes))
    targets = [str(path.with_suffix(".safetensors"))] if command == "convert" else []
    assert main([command, str(path), *targets]) == 1
    assert message in capsys.readouterr().err
