"""One file, whatever its format. The format is told from the content, never from the name."""

import contextlib
import pickle
import struct
import zlib
from collections.abc import Iterator

from functrain._io import safetensors_file
from functrain._io.files import AnyPath, foreign_format, mapped
from functrain.interop.files import legacy_format, modules, own_format, zip_format
from functrain.interop.files.contents import Contents, Options
from functrain.interop.files.limits import BadFile, Budget, cut_off, measure, memory_cap

_HEAD = 512
# What pickle, zipfile, numpy and our stand-ins raise when they are given the wrong thing.
MALFORMED = (
    *(pickle.UnpicklingError, struct.error, zlib.error, EOFError, NotImplementedError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
)


def read_file(path: AnyPath, options: Options) -> Contents:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    budget = Budget(memory_cap(path.stat().st_size, options.max_memory))
    writable = not options.passing_through
    if head[8:9] != b"{" or head.startswith(zip_format.MAGIC):
        with refusals_naming(path):
            return read_torch(mapped(path, writable=writable), options, budget)
    with path.open("rb") as file:
        header = safetensors_file.read_header(file, path)
        if own_format.is_ours(header.metadata):
            return own_format.read(path, header.metadata)
        arrays = safetensors_file.mapped_arrays(file, path, header, writable=writable)
    return Contents(arrays, "safetensors", path.stat().st_size, metadata=header.metadata)


@contextlib.contextmanager
def refusals_naming(path: AnyPath) -> Iterator[None]:
    """Turn whatever a bad file makes a reader raise into one `ValueError` that names the file."""
    try:
        yield
    except BadFile as error:
        raise ValueError(f"cannot load {path}: {error}.") from error.__cause__
    except MALFORMED as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise ValueError(f"cannot load {path}: it is damaged ({cause}).") from error


def read_torch(data: memoryview, options: Options, budget: Budget) -> Contents:
    """What `torch.save` or `torch.jit.save` wrote as `data`."""
    head = bytes(data[:_HEAD])
    if head.startswith(zip_format.MAGIC):
        archive = zip_format.Archive(data, budget)
        kind, verified = "torch zip", options.verify and archive.verify()
        value, unknown = archive.load(options.remember_classes)
        if modules.is_torchscript(archive):
            weights = modules.torchscript_state_dict(archive, value, budget)
            remarks = tuple(modules.torchscript_notes(archive))
            return Contents(weights, "TorchScript", len(data), verified=verified, notes=remarks)
    elif legacy_format.is_legacy(head):
        kind, verified = "torch legacy", False
        value, unknown = legacy_format.load(data, budget, options.remember_classes)
    else:
        raise _unknown(head)
    measure(value)
    notes: list[str] = []
    if unknown:
        value, notes = modules.with_state_dicts(value, budget)
        measure(value)
    return Contents(value, kind, len(data), frozenset(unknown), verified, notes=tuple(notes))


def _unknown(head: bytes) -> BadFile:
    if what := foreign_format(head):
        return BadFile(f"it is {what}")
    if len(head) < 24:
        return cut_off(f"it has only {len(head)} bytes")
    if head[0] == pickle.PROTO[0] and head[1] <= pickle.HIGHEST_PROTOCOL:
        return BadFile("it is a plain pickle, which torch.save did not write")
    if head[257:262] == b"ustar":
        return BadFile("it is a tar archive. Unpack it, or if torch wrote it, save it again there")
    return BadFile(f"it is neither a torch.save nor a safetensors file (it starts {head[:16]!r})")
