"""Do files that are larger than memory open, and how much memory do the commands need for them?

Run `python -m benchmarks.large_files` on Linux. The files that it reads are sparse, but what
`convert` writes is not: it needs as much free disk as `--gigabytes`.
"""

import argparse
import contextlib
import io
import math
import os
import tempfile
from pathlib import Path

from benchmarks import harness, torch_runs
from benchmarks.footprint import Footprint, in_fresh_process, measured
from functrain import cli, interop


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


def main(arguments: list[str] | None = None) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes",
        type=float,
        default=1.05 * memory / 1e9,
        help="the size to convert (default: a little over this machine's memory)",
    )
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    print(harness.hardware("torch"), end="\n\n", flush=True)
    count = math.ceil(options.gigabytes * 1e9 / 12 / 4096**2)
    shapes = {f"layers.{layer}.weight": (4096, 4096) for layer in range(count)}
    rows = []

    def add(name: str, size: int, footprint: Footprint) -> None:
        figures = size / 1e9, footprint.seconds, footprint.peak_bytes / 1e9
        rows.append((name, *(f"{figure:.2f}" for figure in figures)))

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).absolute()
        source, ours = folder / "run.pt", folder / "run.safetensors"
        in_fresh_process(torch_runs.save_sparse, source, torch_runs.llama())
        size = source.stat().st_size
        add(
            "interop.load, and a write to each weight",
            size,
            in_fresh_process(load_and_write, source),
        )
        add("inspect, without checksums", size, in_fresh_process(command, "inspect", source))

        in_fresh_process(torch_runs.save_sparse, source, shapes)
        size = source.stat().st_size
        add("convert to our format", size, in_fresh_process(command, "convert", source, ours))
        add("inspect that, with checksums", size, in_fresh_process(command, "inspect", ours))
    print(harness.table(("", "file GB", "seconds", "peak GB"), rows))


if __name__ == "__main__":
    main()
