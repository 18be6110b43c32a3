"""Do files that are larger than memory open, and how much memory do the commands need for them?

Run `python -m benchmarks.large_files` on Linux. The files that it reads take almost no room, but
what `convert` writes does: it needs as much free disk as `--gigabytes`.
"""

import argparse
import contextlib
import dataclasses
import io
import math
import os
import pickle
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness, torch_runs
from benchmarks.footprint import Footprint, in_fresh_process, measured
from functrain import cli, interop


def save_distributed(folder: Path, count: int) -> None:
    """`count` matrices from two ranks. torch writes one shard, and the others are links to it."""
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

    with warnings.catch_warnings(action="ignore"):
        half = {"half": torch.zeros(2048, 4096)}
        metadata = checkpoint.save(half, checkpoint_id=folder, no_dist=True)
    entry, place = metadata.state_dict_metadata.pop("half"), metadata.storage_data.popitem()[1]
    offsets = [torch.Size([0, 0]), torch.Size([2048, 0])]
    entry.chunks = [ChunkStorageMetadata(offset, entry.size) for offset in offsets]
    entry.size, metadata.planner_data = torch.Size([4096, 4096]), None
    for number in range(count):
        metadata.state_dict_metadata[f"w{number}"] = entry
        for rank, offset in enumerate(offsets):
            file = f"__{rank}_{number + 1}.distcp"
            os.link(folder / place.relative_path, folder / file)
            index = MetadataIndex(f"w{number}", offset)
            metadata.storage_data[index] = dataclasses.replace(place, relative_path=file)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def load_and_write(path: Path) -> Footprint:
    with measured() as footprint:
        for tensor in interop.load(path)["model"].values():
            tensor.flat[-1] = 1
    return footprint


def command(*arguments: object) -> Footprint:
    with contextlib.redirect_stdout(io.StringIO()), measured() as footprint:
        status = cli.main(list(map(str, arguments)))
    if status:
        raise RuntimeError(f"functrain {arguments[0]} failed")
    return footprint


def row(name: str, source: Path, work: Callable[..., Footprint], *arguments: object) -> list[str]:
    size = sum(file.stat().st_size for file in (source, *source.glob("*")))
    footprint = in_fresh_process(work, *arguments)
    figures = size / 1e9, footprint.seconds, footprint.peak_bytes / 1e9
    return [name, *(f"{figure:.2f}" for figure in figures)]


def one_file(folder: Path, matrices: int) -> list[list[str]]:
    llama, source, ours = folder / "llama.pt", folder / "run.pt", folder / "run.safetensors"
    shapes = {f"layers.{layer}.weight": (4096, 4096) for layer in range(math.ceil(matrices / 3))}
    in_fresh_process(torch_runs.save_sparse, llama, torch_runs.llama())
    in_fresh_process(torch_runs.save_sparse, source, shapes)
    return [
        row("interop.load, and a write to each weight", llama, load_and_write, llama),
        row("inspect, where tensors have no checksums", llama, command, "inspect", llama),
        row("convert to our format", source, command, "convert", source, ours),
        row("inspect that, with checksums", ours, command, "inspect", ours),
    ]


def distributed(folder: Path, matrices: int) -> list[list[str]]:
    shards = folder / "shards"
    in_fresh_process(save_distributed, shards, matrices)
    return [
        row("inspect, with checksums", shards, command, "inspect", shards),
        row("convert to .pt", shards, command, "convert", shards, folder / "joined.pt"),
    ]


def main(arguments: list[str] | None = None) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    parts = ["file", "distributed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes",
        type=float,
        default=1.05 * memory / 1e9,
        help="the size to convert (default: a little over this machine's memory)",
    )
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args(arguments)
    print(harness.hardware("torch"), end="\n\n", flush=True)
    count = math.ceil(options.gigabytes * 1e9 / (4 * 4096**2))
    for part, measure in zip(parts, (one_file, distributed), strict=True):
        if part in options.only:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                rows = measure(Path(folder).absolute(), count)
            print(harness.table((part, "file GB", "seconds", "peak GB"), rows), flush=True)


if __name__ == "__main__":
    main()
