"""The time and the peak memory of one piece of work, in a fresh process. It needs Linux."""

import contextlib
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")


@dataclass
class Footprint:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_bytes: int = 0
    """The rise of resident memory at its highest. It counts the pages of mapped files too."""


@contextlib.contextmanager
def measured() -> Iterator[Footprint]:
    footprint = Footprint()
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    start_bytes, start_cpu, start = _resident("VmRSS"), time.process_time(), time.perf_counter()
    yield footprint
    footprint.seconds = time.perf_counter() - start
    footprint.cpu_seconds = time.process_time() - start_cpu
    footprint.peak_bytes = _resident("VmHWM") - start_bytes


def in_fresh_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Memory that earlier work has freed would hide a rise, and its caches would save time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["functrain.interop", "functrain.cli", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    median = f"{statistics.median(values):.2f}"
    return median if len(values) == 1 else f"{median} ({min(values):.2f} to {max(values):.2f})"


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
