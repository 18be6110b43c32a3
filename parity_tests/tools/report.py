"""The report of a parity run, and the manual's tables that come from reports.

A report is a summary, written anew after every case so that a run that is killed loses nothing.
The listing of every case goes to out/reports, which git ignores.
`python -m parity_tests.tools.report` rewrites the tables of docs/parity.md.
"""

import functools
import json
import math
import os
import platform as host
import re
from collections import Counter
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import pytest

from parity_tests.helpers.bounds import BOUNDS, NOT_APPLICABLE, PLATFORMS
from parity_tests.helpers.pages import ROOT

PAGE, REPORTS = ROOT / "docs" / "parity.md", ROOT / "reports"
PACKAGES = ("jax", "jaxlib", "libtpu", "torch", "numpy", "optax", "flax", "equinox", "transformers")
LISTINGS = ROOT / "out" / "reports"
NOT_RUN = "not run"
# A schedule's original is Python code, and the models of imported layers stay on the CPU.
NO_TENSORS = "cpu, if at all"
# What a case was compared with, and the heading of its column.
KINDS = {"live": "Live original", "rewrite": "Our rewrite", "other": "Other checks"}
KINDS_NOTE = (
    "A case counts under *Our rewrite* if it ran any code of `parity_tests/reference/`. *Other "
    "checks* have no figure: they make assertions of their own, or plant a fault.\n"
)


class Recorder:
    """A pytest plugin. It reads test reports only, which is all that xdist's workers send."""

    def __init__(self, config, device, folder):
        self.option, self.device, self.folder = config.option, device, folder
        self.cases, self.left_out, self.written = {}, {}, None

    def pytest_collection_finish(self, session):
        self._expect(
            item.nodeid for item in session.items if item.get_closest_marker("on_platform")
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        if self.option.markexpr == "on_platform":  # otherwise ids cannot tell the parity cases
            self._expect(ids)

    def _expect(self, nodeids):
        if not self.option.collectonly:
            for nodeid in nodeids:
                self._case(nodeid)
            self._write(None)

    def _case(self, nodeid):
        waiting = {"outcome": NOT_RUN, "errors": {}, "rewrites": [], "torch": NO_TENSORS}
        return self.cases.setdefault(nodeid.removeprefix("parity_tests/"), waiting)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.left_out[report.nodeid] = _reason(report)

    def pytest_runtest_logreport(self, report):
        recorded = [value for key, value in report.user_properties if key == "comparisons"]
        # The report of a worker that crashed has no properties.
        if not recorded and report.nodeid.removeprefix("parity_tests/") not in self.cases:
            return
        case, notes = self._case(report.nodeid), recorded[-1] if recorded else []
        if case["outcome"] == NOT_RUN:
            case["outcome"] = "unfinished"
        if not report.passed:
            reason = _reason(report)
            outcome = NOT_APPLICABLE if reason.startswith(NOT_APPLICABLE) else report.outcome
            case.update(outcome=outcome, reason=reason)
            if report.failed:  # pytest prints tracebacks only at the end, which may never come
                case["traceback"] = report.longreprtext
        elif report.when == "call":
            case["outcome"] = "passed"
        case["rewrites"] = sorted(row["rewrite"] for row in notes if "rewrite" in row)
        torch_devices = sorted(row["torch"] for row in notes if "torch" in row)
        case["torch"] = " and ".join(torch_devices) or NO_TENSORS
        figures = [row for row in notes if "worst" in row]
        for row in sorted(figures, key=lambda row: _size(row["worst"])):
            worst, bound = row["worst"], row["bound"]
            # A test that passes beyond a bound has planted a fault.
            if worst <= bound or case["outcome"] != "passed":
                worst = worst if math.isfinite(worst) else str(worst)  # JSON has no NaN
                case["errors"][row["name"]] = {"worst": worst, "bound": bound}
        if report.when != "call":  # a call's figures come with its teardown
            self._write(None)

    def pytest_sessionfinish(self, exitstatus):
        self._write(int(exitstatus))

    def _write(self, exit_status):
        """`exit_status` is None until the run ends."""
        if not self.cases:
            return
        option = self.option
        narrowed = option.keyword or option.file_or_dir or option.deselect
        cases = dict(sorted(self.cases.items()))
        report = {
            "platform": self.device.platform,
            "rehearsed": option.rehearse,
            "date": datetime.now(UTC).date().isoformat(),
            "hardware": _hardware(self.device),
            "torch_device": self.device.torch,
            "versions": _versions(),
            "exit_status": exit_status,
            "whole_suite": not narrowed and option.markexpr in ("", "on_platform"),
            "modules_left_out": dict(sorted(self.left_out.items())),
            **summary(cases),
        }
        self.written = write(report, self.folder)
        listing = _listing(cases)
        for folder in {LISTINGS, self.folder.resolve()} - {REPORTS}:
            _replace(folder / f"{self.written.stem}-cases.md", listing)

    def pytest_terminal_summary(self, terminalreporter):
        if self.written:
            terminalreporter.write_line(f"parity report: {self.written}")


def summary(cases):
    """Counts, the worst case for each bound, and the cases that did not pass."""
    worst, passed, not_passed = {}, {}, {}
    not_run, torch_devices = Counter(), Counter()
    for name, case in cases.items():
        file = name.partition("::")[0]
        for bound, error in case["errors"].items():
            if bound not in worst or _size(error["worst"]) > _size(worst[bound]["worst"]):
                worst[bound] = {**error, "case": name}
        if case["outcome"] == "passed":
            counts = passed.setdefault(file, dict.fromkeys(KINDS, 0))
            counts[_kind(case)] += 1
            torch_devices[case["torch"]] += 1
        elif case["outcome"] == NOT_RUN:
            not_run[file] += 1
        elif case["outcome"] != NOT_APPLICABLE:  # a third of a TPU's cases, so only counted
            not_passed[name] = _outcome(case)
    outcomes = Counter(case["outcome"] for case in cases.values())
    return {
        "outcomes": dict(sorted(outcomes.items())),
        "worst": dict(sorted(worst.items())),
        "passed_by_file": passed,
        "passed_by_torch_device": dict(sorted(torch_devices.items())),
        "not_passed": not_passed,
        "not_run_by_file": not_run,
    }


def write(report, folder):
    """Write `report` as JSON and as Markdown, and return the latter's path."""
    path = folder / f"{stem(report['platform'], report['rehearsed'])}.md"
    _replace(path, markdown(report))
    _replace(path.with_suffix(".json"), json.dumps(report, indent=1, allow_nan=False) + "\n")
    return path


def stem(platform, rehearsed):
    """What a report's files are called. A rehearsal must never pass for the real platform."""
    return f"{platform}-as-{rehearsed}" if rehearsed else platform


def _replace(path, text):
    """Whenever the process is killed, `path` holds the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def read(platform, folder=REPORTS):
    """The platform's report, or None if it has none."""
    path = folder / f"{platform}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def _kind(case):
    if not case["errors"]:
        return "other"
    return "rewrite" if case["rewrites"] else "live"


def _outcome(case):
    return f"{case['outcome']} ({case['reason']})" if "reason" in case else case["outcome"]


def _totals(report):
    by_file = report["passed_by_file"].values()
    return [sum(counts[kind] for counts in by_file) for kind in KINDS]


def _size(error):
    return math.inf if math.isnan(float(error)) else float(error)


def _reason(report):
    if isinstance(report.longrepr, tuple | list):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else str(report.longrepr)).strip().partition("\n")[0]


def _hardware(device):
    if device.platform != "cpu":
        return device.jax.device_kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    return f"{model[1] if model else host.machine()}, {os.cpu_count()} cores"


@functools.cache
def _versions():
    found = {d.name.lower(): d.version for d in reversed(list(metadata.distributions())) if d.name}
    return {"python": host.python_version()} | {p: found[p] for p in PACKAGES if p in found}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _number(value):
    return NOT_APPLICABLE if value is None else f"{float(value):.2g}"


def _result(report):
    parts = [f"{count} {outcome}" for outcome, count in report["outcomes"].items()]
    if report["modules_left_out"]:
        parts.append(f"modules left out: {len(report['modules_left_out'])}")
    if not report["whole_suite"]:
        parts.append("part of the suite")
    if report["exit_status"] in (None, pytest.ExitCode.INTERRUPTED):
        parts.append("the run was cut short")
    elif report["exit_status"]:
        parts.append("the run failed")
    return ", ".join(parts)


def markdown(report):
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    worst = [
        [name, _number(error["worst"]), _number(error["bound"]), f"`{error['case']}`"]
        for name, error in report["worst"].items()
    ]
    files = [[f"`{file}`", *counts.values()] for file, counts in report["passed_by_file"].items()]
    title = f"Parity on {report['platform'].upper()}"
    if report["rehearsed"]:
        title += f", as a rehearsal for a {report['rehearsed'].upper()}"
    parts = [
        f"# {title}\n",
        f"- Result: {_result(report)}\n"
        f"- Date: {report['date']}\n"
        f"- Hardware: {report['hardware']}\n"
        f"- Versions: {versions}\n",
        "## Worst errors\n",
        _table(["Comparison", "Worst error", "Bound", "Case"], worst),
        "## Cases that passed\n",
        KINDS_NOTE,
        _table(["File", *KINDS.values()], [*files, ["All", *_totals(report)]]),
        _table(["Where torch ran", "Cases"], report["passed_by_torch_device"].items()),
    ]
    if report["not_passed"]:
        rows = [[f"`{name}`", outcome] for name, outcome in report["not_passed"].items()]
        parts += ["## Cases that did not pass\n", _table(["Case", "Outcome"], rows)]
    if report["not_run_by_file"]:
        rows = [[f"`{file}`", count] for file, count in report["not_run_by_file"].items()]
        parts += ["## Cases that were not reached\n", _table(["File", "Cases"], rows)]
    if report["modules_left_out"]:
        rows = report["modules_left_out"].items()
        parts += ["## Modules left out\n", _table(["Module", "Reason"], rows)]
    return "\n".join(parts)


def _listing(cases):
    rows = []
    for name, case in cases.items():
        torch_device = case["torch"] if case["outcome"] in ("passed", "failed") else ""
        start = [f"`{name}`", _outcome(case), ", ".join(case["rewrites"])]
        for bound, error in case["errors"].items():
            figures = _number(error["worst"]), _number(error["bound"])
            rows.append([*start, bound, *figures, torch_device])
        if not case["errors"]:
            rows.append([*start, "", "", "", torch_device])
    header = ["Case", "Outcome", "Our rewrites", "Comparison", "Worst error", "Bound", "Torch on"]
    parts = [_table(header, rows)]
    for name, case in cases.items():
        if "traceback" in case:
            parts.append(f"## `{name}`\n\n```text\n{case['traceback']}\n```\n")
    return "\n".join(parts)


def platforms_table(folder=REPORTS):
    header = ["Platform", "Status", *KINDS.values(), "Hardware", "Versions"]
    rows = []
    for platform in PLATFORMS:
        report = read(platform, folder)
        if report is None:
            status = "no report" if platform == "cpu" else "compiled, not run"
            rows.append([platform.upper(), status, *[""] * (len(header) - 2)])
            continue
        found = report["versions"]
        versions = ", ".join(f"{p} {found[p]}" for p in ("python", "jax", "torch") if p in found)
        status = f"[{_result(report)}](../reports/{platform}.md)"
        rows.append([platform.upper(), status, *_totals(report), report["hardware"], versions])
    return _table(header, rows)


def bounds_table():
    worst, rows = read("cpu")["worst"], []
    for name, bound in BOUNDS.items():
        measured = _number(worst[name]["worst"]) if name in worst else "not in the report"
        limits = [_number(bound.on(platform)) for platform in PLATFORMS]
        rows.append([name, bound.dtype, measured, *limits, bound.share_of, bound.reason])
    platforms = map(str.upper, PLATFORMS)
    return _table(["Comparison", "Dtype", "Worst on CPU", *platforms, "Share of", "Reason"], rows)


def page():
    """docs/parity.md with its tables up to date."""
    text = PAGE.read_text(encoding="utf-8")
    for name, table in {"platforms": platforms_table(), "bounds": bounds_table()}.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        text = before + start + table + rest[rest.index("\n<!-- end -->") :]
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
