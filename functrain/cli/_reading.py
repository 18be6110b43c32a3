"""Any file that functrain reads, with its checksums checked."""

import argparse
import warnings

from functrain.cli._terminal import progress
from functrain.interop.files import limits, loading
from functrain.interop.files.contents import Contents
from functrain.interop.files.placeholder import plain_data


def add_memory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-memory",
        type=int,
        metavar="BYTES",
        help="the most that the file may expand to (default: 2 GiB plus four times its size)",
    )


def read(path: str, max_memory: int | None) -> tuple[Contents, limits.Extent]:
    """The file, and the size that it has with its objects opened and nothing shared."""
    with progress(f"reading {path}"):
        contents = loading.read(
            path, verify=True, max_memory=max_memory, remember_classes=False, passing_through=True
        )
        try:
            extent = limits.measure(contents.value, look_inside=plain_data)
            budget = limits.Budget(limits.memory_cap(contents.size, max_memory))
            budget.charge(extent.text_bytes, "its names and strings, written out,")
        except limits.BadFile as error:
            raise ValueError(f"cannot load {path}: {error}.") from None
    for note in contents.notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return contents, extent
