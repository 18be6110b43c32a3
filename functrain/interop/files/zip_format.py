"""The format of torch 1.6 and later: a zip archive of one pickle and a record for each storage."""

import io
import struct
import zipfile
import zlib
from collections.abc import Collection, Sequence
from typing import IO, Any

import numpy as np

from functrain._core.progress import Progress
from functrain._core.transfer import release
from functrain._io.streaming import AnyArray, blocks, checksum
from functrain.interop.files.limits import BadFile, Budget, cut_off
from functrain.interop.files.tensors import Array, StorageId
from functrain.interop.files.unpickler import Cursor, Unpickler

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, then the lengths of name and extra field
_EXTRA_HEADER = struct.Struct("<2sH")
_ZIP64_EXTRA_SIZE = 20
_ALIGNMENT = 64
_INFLATE_BYTES = 2048  # deflate expands about 1,000 times at most


class _BufferFile(io.RawIOBase):
    """Lets zipfile read a buffer, which `io.BytesIO` would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}
        if starts[whence] + offset < 0:
            raise OSError("cannot seek before the start")
        self._position = starts[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = self._data[self._position :]
        taken = bytes(rest if size < 0 else rest[:size])
        self._position += len(taken)
        return taken


class Archive:
    """The records of one file, as views of `data`."""

    def __init__(self, data: memoryview, budget: Budget) -> None:
        self._data, self._budget = data, budget
        self._records: dict[str, memoryview] = {}
        try:
            with zipfile.ZipFile(_BufferFile(data)) as archive:
                entries = archive.infolist()
        except (zipfile.BadZipFile, OSError) as error:
            raise cut_off("the zip archive's directory, at its end, cannot be read") from error
        # Every record lies in one folder, which is named after the file as it was first saved.
        self._entries = {entry.filename.partition("/")[2]: entry for entry in entries}
        if "data.pkl" not in self._entries:
            names = [entry.filename for entry in entries[:3]]
            raise BadFile(f"it is a zip archive that torch.save did not write, holding {names}")
        if min(entry.header_offset for entry in entries) > 0:  # zipfile sees only the last one
            raise BadFile(
                "it holds several torch.save files in a row, as one rank's part of a "
                "torch.distributed.checkpoint does. Pass the checkpoint's folder"
            )
        self._charge_for_unpacking()

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def _charge_for_unpacking(self) -> None:
        """All at once, so that a file that will not fit is refused before anything is unpacked."""
        for name, entry in self._entries.items():
            if entry.compress_type == zipfile.ZIP_STORED:
                continue
            what = f"unpacking its record {name!r} of {entry.file_size:,} bytes"
            self._budget.charge(entry.file_size, what)
            if 2 * entry.file_size > self._budget.cap:  # whoever uses a record copies it
                raise self._budget.exceeded(f"{what} and using it")

    def load(self, remember_classes: bool) -> tuple[Any, set[str]]:
        if "byteorder" in self._entries and bytes(self._record("byteorder")[:8]) != b"little":
            raise BadFile("it was saved on a big-endian machine")
        cursor = Cursor(self.checked_record("data.pkl"), self._budget)
        unpickler = Unpickler(cursor, self._storage, remember_classes=remember_classes)
        return unpickler.load(), unpickler.unknown

    def verify(self) -> bool:
        """Raise if a checksum fails. False if torch was told to write none."""
        if sum(entry.compress_size for entry in self._entries.values()) > len(self._data):
            raise cut_off("its records are larger than the file")
        for name in self._entries:
            self.checked_record(name)
        return self._entries["data.pkl"].CRC != 0

    def checked_record(self, name: str) -> memoryview:
        record, expected = self._record(name), self._entries[name].CRC
        if expected and checksum(np.frombuffer(record, np.uint8)) != expected:
            raise BadFile(f"it is damaged: the checksum of its record {name!r} does not hold")
        return record

    def _storage(self, wanted: StorageId) -> Array:
        record = np.frombuffer(self._record(f"data/{wanted.key}"), np.uint8)
        if wanted.nbytes > record.nbytes:
            raise cut_off(f"a storage of {wanted.nbytes:,} bytes has a record of {record.nbytes:,}")
        return record[: wanted.nbytes].view(wanted.dtype)

    def _record(self, name: str) -> memoryview:
        if name not in self._records:
            self._records[name] = self._read(name)
        return self._records[name]

    def _read(self, name: str) -> memoryview:
        if name not in self._entries:
            raise cut_off(f"its record {name!r} is missing")
        entry, cursor = self._entries[name], Cursor(self._data, self._budget)
        cursor.take(entry.header_offset)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(cursor.take(_LOCAL_HEADER.size))
        if magic != MAGIC:
            raise cut_off(f"its record {name!r} is not where the directory says")
        cursor.take(name_size + extra_size)
        stored = cursor.take(entry.compress_size)
        release(np.frombuffer(stored[:1], np.uint8))  # reading the header mapped what lies near it
        if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise BadFile("it is encrypted, or compressed in a way that torch cannot read either")
        if entry.compress_type == zipfile.ZIP_STORED:
            return stored
        return _inflate(stored, entry.file_size, name)


def _inflate(packed: memoryview, size: int, name: str) -> memoryview:
    """Unpack piece by piece: in one call, zlib would hold the result twice."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    unpacked = np.empty(size, np.uint8).data
    written = 0
    for start in range(0, len(packed), _INFLATE_BYTES):
        piece = inflater.decompress(packed[start : start + _INFLATE_BYTES])
        if written + len(piece) > size:
            raise cut_off(f"its record {name!r} is longer than the directory says")
        unpacked[written : written + len(piece)] = piece
        written += len(piece)
        if inflater.eof:
            break
    if written < size:
        raise cut_off(f"its record {name!r} is shorter than the directory says")
    return unpacked


def write(
    file: IO[bytes], pickled: bytes, storages: Sequence[AnyArray], activity: str | None = None
) -> None:
    """Arrays come to the host one at a time. With an `activity`, a long write shows progress."""
    records = _records(pickled, storages)
    total = sum(record.nbytes for record in records.values())
    with Progress(activity, total) as progress, zipfile.ZipFile(file, "w") as archive:
        for name, record in records.items():
            entry = zipfile.ZipInfo(f"archive/{name}")
            zip64 = record.nbytes > 2**30
            # Padding in the extra field aligns the data, so that it can be memory-mapped.
            start = file.tell() + _LOCAL_HEADER.size + len(entry.filename)
            padding = -(start + _EXTRA_HEADER.size + zip64 * _ZIP64_EXTRA_SIZE) % _ALIGNMENT
            entry.extra = _EXTRA_HEADER.pack(b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=zip64) as stream:
                for block in blocks(record):
                    progress.advance(stream.write(block))


def _records(pickled: bytes, storages: Sequence[AnyArray]) -> dict[str, AnyArray]:
    return {
        "data.pkl": np.frombuffer(pickled, np.uint8),
        "byteorder": np.frombuffer(b"little", np.uint8),
        **{f"data/{key}": storage for key, storage in enumerate(storages)},
        "version": np.frombuffer(b"3\n", np.uint8),
    }
