"""Times contenders in interleaved rounds, so that a busy moment does not fall on one alone."""

import importlib.metadata
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from tqdm import tqdm


class Timing(NamedTuple):
    """Seconds per call, for each round."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def measure(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int,
    calls: int = 1,
    warmup: int = 1,
    before: Callable[[str], object] = lambda name: None,
    title: str = "",
) -> dict[str, Timing]:
    """Time `calls` calls of each contender a round, until its last result is ready.

    The order rotates from round to round. `before(name)` and the `warmup` rounds are not timed.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_ in tqdm(range(-warmup, rounds), desc=title, leave=False, disable=None):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            before(name)
            start = time.perf_counter()
            for _ in range(calls):
                result = contenders[name]()
            jax.block_until_ready(result)
            if round_ >= 0:
                seconds[name].append((time.perf_counter() - start) / calls)
            del result  # Freed off the clock, and before the next contender needs the memory.
    return {name: Timing(tuple(values)) for name, values in seconds.items()}


def report(title: str, timings: Mapping[str, Timing], *, baseline: str) -> str:
    """A table of medians and ranges, and each median as a multiple of the baseline's."""
    rows = [
        (
            name,
            f"{timing.median * 1e3:,.2f}",
            f"{min(timing.rounds) * 1e3:,.2f} to {max(timing.rounds) * 1e3:,.2f}",
            f"{timing.median / timings[baseline].median:.2f}",
        )
        for name, timing in timings.items()
    ]
    return table((title, "median ms", "range ms", f"time / {baseline}"), rows)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def hardware(*packages: str) -> str:
    """One line on the machine, its load, and the versions of JAX and `packages`."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{p} {importlib.metadata.version(p)}" for p in ("jax", *packages))
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB, "
        f"load {os.getloadavg()[0]:.1f}; {jax.device_count()} x {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, {versions}"
    )
