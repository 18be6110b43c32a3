"""Runs the parity cases and then the benchmarks on a GPU or a TPU, within a time limit.

It needs no network, make or install. Results are written as they come, so a run that is stopped
keeps all that it has found. See docs/parity.md.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from parity_tests.helpers import rehearsal
from parity_tests.helpers.bounds import PLATFORMS
from parity_tests.helpers.pages import ROOT
from parity_tests.tools import report

# The most telling first. At the default width, an H100 spends much of an update on dispatch.
BENCHMARKS = (
    "update --processes 0",
    "update --processes 0 --dtypes bfloat16 --width 1536",
    "training_step",
    "update --processes 1 --dtypes bfloat16",
    "plain_steps",
    "scaling",
)
NEEDS = {"training_step": "flax"}
PARITY_SHARE = 0.6  # of the time. The benchmarks get the rest, and the device to themselves.
SECONDS_TO_STOP = 10  # between an interrupt and a kill
JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}


def run(arguments, variables, log, deadline):
    """Python's exit status, or None if the deadline stopped it. Its output is added to `log`."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with log.open("a", encoding="utf-8") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,  # so that its workers can be stopped with it
        )
    try:
        return process.wait(deadline - SECONDS_TO_STOP - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def default_workers(platform):
    if platform == "tpu" or importlib.util.find_spec("xdist") is None:
        return 1  # one process holds a TPU at a time
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count()
    return min(cores, 12)  # each takes a GB or two of the GPU's memory


def run_parity(options, deadline):
    """Prints the outcome, and returns whether cases ran and none failed."""
    stem, log = report.stem(options.platform, options.rehearse), options.out / "pytest.log"
    for stale in (f"{stem}.json", f"{stem}.md", f"{stem}-cases.md", log.name):
        (options.out / stale).unlink(missing_ok=True)
    arguments = ["-m", "pytest", "-m", "on_platform", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ["--platform", options.platform, f"--report={options.out}"]
    arguments += ["--continue-on-collection-errors", *options.pytest_arguments]
    if options.rehearse:
        arguments += ["--rehearse", options.rehearse]
    workers = options.workers or default_workers(options.platform)
    if workers > 1:
        arguments += ["-n", str(workers), "--maxschedchunk", "1"]  # one at a time keeps the order
    print(f"Parity cases: follow them in {log}")
    with tempfile.TemporaryDirectory() as cache:
        shared = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        status = run(arguments, shared, log, deadline)
    written = report.read(stem, options.out)
    if written is None:
        print(f"No case was run. pytest said:\n{log.read_text(encoding='utf-8')[-3000:]}")
        return False
    print(report.markdown(written))
    outcomes = written["outcomes"]
    return status in (0, None) and "passed" in outcomes and "failed" not in outcomes


def run_benchmarks(options, deadline):
    """Prints each one's outcome, and returns whether none failed."""
    log, all_well = options.out / "benchmarks.md", True
    log.write_text(f"# Benchmarks on {options.platform.upper()}\n", encoding="utf-8")
    variables = {
        "JAX_PLATFORMS": JAX_PLATFORMS[options.platform],
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # some of them time the compiler
    }
    for command in BENCHMARKS:
        _append(log, f"\n## {command}\n\n")
        if deadline - time.monotonic() < 2 * SECONDS_TO_STOP:
            outcome = "Skipped: no time was left."
        elif command in NEEDS and importlib.util.find_spec(NEEDS[command]) is None:
            outcome = f"Skipped: {NEEDS[command]} is not installed."
        else:
            print(f"Benchmark {command}")
            status = run(["-m", *f"benchmarks.{command}".split()], variables, log, deadline)
            outcome = {0: "Finished.", None: "Stopped at the time limit."}.get(status, "Failed.")
            all_well &= status in (0, None)
        _append(log, f"\n{outcome}\n")
    print(log.read_text(encoding="utf-8"))
    return all_well


def _append(path, text):
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def find_platform():
    """Asks another process, since this one must not hold the device."""
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    found = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True).stdout.split()
    if not found or found[-1] not in ("gpu", "tpu"):
        sys.exit("JAX finds no GPU or TPU. Pass --platform cpu, or --rehearse gpu or tpu.")
    return found[-1]


def parse(arguments):
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--platform", choices=PLATFORMS, help="default: the one that JAX finds")
    where.add_argument("--rehearse", choices=rehearsal.PLATFORMS, help="imitate it on the CPU")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    parser.add_argument("--only", choices=("parity", "benchmarks"), help="give it all the time")
    parser.add_argument("--workers", type=int, help="processes for the parity cases")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "accelerator", metavar="FOLDER")
    parser.add_argument("pytest_arguments", nargs="*", help="for pytest, after --")
    options = parser.parse_args(arguments)
    if not 0.5 <= options.minutes < float("inf"):
        parser.error(f"--minutes must be at least 0.5, got {options.minutes}")
    return options


def main(arguments=None):
    start, options = time.monotonic(), parse(arguments)
    seconds = 60 * options.minutes
    sys.stdout.reconfigure(line_buffering=True)
    # So that `run` stops its processes, which would inherit a background job's ignored SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(f"Stopped. The results are in {options.out}"))
    if options.rehearse:
        options.platform = "cpu"
    elif options.platform is None:
        options.platform = find_platform()
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)

    all_well = True
    if options.only != "benchmarks":
        share = 1 if options.only else PARITY_SHARE
        all_well &= run_parity(options, start + share * seconds)
    if options.only != "parity":
        all_well &= run_benchmarks(options, start + seconds)
    print(f"That took {time.monotonic() - start:.0f} s. The results are in {options.out}")
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(main())
