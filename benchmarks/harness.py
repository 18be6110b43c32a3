"""Times contenders in interleaved rounds, so that a busy moment does not fall on one alone."""

import importlib.metadata
import math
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
    seconds: float = 0,
    warmup: int = 1,
    before: Callable[[str], object] = lambda name: None,
    title: str = "",
) -> dict[str, Timing]:
    """Time `calls` calls of each contender a round, until its last result is ready.

    With `seconds`, the calls are as many as fill that time, by the pace of the round before. One
    short call on an accelerator would measure little but the wait for its result.

    The order rotates from round to round. `before(name)` and the `warmup` rounds are not timed.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    repeats = dict.fromkeys(names, calls)
    for round_ in tqdm(range(-warmup, rounds), desc=title, leave=False, disable=None):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            before(name)
            start = time.perf_counter()
            for _ in range(repeats[name]):
                result = contenders[name]()
            jax.block_until_ready(result)
            per_call = (time.perf_counter() - start) / repeats[name]
            repeats[name] = max(calls, math.ceil(seconds / per_call))
            if round_ >= 0:
                times[name].append(per_call)
            del result  # Freed off the clock, and before the next contender needs the memory.
    return {name: Timing(tuple(values)) for name, values in times.items()}


def report(title: str, timings: Mapping[str, Timing], *, baseline: str) -> str:
    """A table of medians and ranges, and each median as a multiple of the baseline's."""
    rows = []
    for name, timing in timings.items():
        milliseconds = [1e3 * seconds for seconds in timing.rounds]
        median = digits(1e3 * timing.median)
        rows.append((name, median, span(milliseconds), ratio(timing, timings[baseline])))
    return table((title, "median ms", "range ms", f"time / {baseline} (middle half)"), rows)


def ratio(timing: Timing, baseline: Timing) -> str:
    """The ratio of the medians, and the range that holds half of the rounds' own ratios."""
    by_round = [mine / other for mine, other in zip(timing.rounds, baseline.rounds, strict=True)]
    of_medians = digits(timing.median / baseline.median)
    if timing is baseline or len(by_round) < 2:
        return of_medians
    return f"{of_medians} ({span(statistics.quantiles(by_round, method='inclusive'))})"


def digits(value: float) -> str:
    """A positive number with three significant digits, or all those before the point."""
    decimals = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}"


def span(values: Sequence[float]) -> str:
    least, most = digits(min(values)), digits(max(values))
    return least if least == most else f"{least} to {most}"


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
