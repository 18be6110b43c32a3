"""The report of a parity run, and the manual's tables that come from reports.

A report is a summary. The listing of every case goes to out/reports, which git ignores.
`python -m parity_tests.tools.report` rewrites the tables of docs/parity.md.
"""

import json
import math
import os
import platform as host
import re
from collections import Counter
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from parity_tests.helpers.bounds import BOUNDS, NOT_APPLICABLE, PLATFORMS
from parity_tests.helpers.pages import ROOT

PAGE, REPORTS = ROOT / "docs" / "parity.md", ROOT / "reports"
PACKAGES = ("jax", "jaxlib", "libtpu", "torch", "numpy", "optax", "flax", "equinox", "transformers")
LISTINGS = ROOT / "out" / "reports"
# What a case was compared with, and the heading of its column.
KINDS = {"live": "Live original", "rewrite": "Our rewrite", "other": "Other checks"}
KINDS_NOTE = (
    "A case counts under *Our rewrite* if it ran any code of `parity_tests/reference/`. *Other "
    "checks* have no figure: they make assertions of their own, or plant a fault.\n"
)


class Recorder:
    """A pytest plugin. It reads test reports only, which is all that xdist's workers send."""

    def __init__(self, device, folder):
        self.device, self.folder = device, folder
        self.cases, self.left_out, self.written = {}, {}, None

    def pytest_collectreport(self, report):
        if not report.passed:
            self.left_out[report.nodeid] = _reason(report)

    def pytest_runtest_logreport(self, report):
        recorded = [value for key, value in report.user_properties if key == "comparisons"]
        if not recorded:
            return
        unfinished = {"outcome": "unfinished", "errors": {}, "rewrites": []}
        case = self.cases.setdefault(report.nodeid.removeprefix("parity_tests/"), unfinished)
        if not report.passed:
            reason = _reason(report)
            outcome = NOT_APPLICABLE if reason.startswith(NOT_APPLICABLE) else report.outcome
            case.update(outcome=outcome, reason=reason)
        elif report.when == "call":
            case["outcome"] = "passed"
        case["rewrites"] = sorted(row["rewrite"] for row in recorded[-1] if "rewrite" in row)
        figures = [row for row in recorded[-1] if "worst" in row]
        for row in sorted(figures, key=lambda row: _size(row["worst"])):
            worst, bound = row["worst"], row["bound"]
            # A test that passes beyond a bound has planted a fault.
            if worst <= bound or case["outcome"] != "passed":
                worst = worst if math.isfinite(worst) else str(worst)  # JSON has no NaN
                case["errors"][row["name"]] = {"worst": worst, "bound": bound}

    def pytest_sessionfinish(self, session, exitstatus):
        if not self.cases:
            return
        option = session.config.option
        narrowed = option.keyword or option.file_or_dir or option.deselect
        cases = dict(sorted(self.cases.items()))
        report = {
            "platform": self.device.platform,
            "date": datetime.now(UTC).date().isoformat(),
            "hardware": _hardware(self.device),
            "torch_device": self.device.torch,
            "versions": _versions(),
            "exit_status": int(exitstatus),
            "whole_suite": not narrowed and option.markexpr in ("", "on_platform"),
            "modules_left_out": dict(sorted(self.left_out.items())),
            **summary(cases),
        }
        self.written = write(report, self.folder)
        LISTINGS.mkdir(parents=True, exist_ok=True)
        listing = LISTINGS / f"{self.device.platform}-cases.md"
        listing.write_text(_listing(cases), encoding="utf-8")

    def pytest_terminal_summary(self, terminalreporter):
        if self.written:
            terminalreporter.write_line(f"parity report: {self.written}")


def summary(cases):
    """Counts, the worst case for each bound, and the cases that did not pass."""
    worst, passed, not_passed = {}, {}, {}
    for name, case in cases.items():
        for bound, error in case["errors"].items():
            if bound not in worst or _size(error["worst"]) > _size(worst[bound]["worst"]):
                worst[bound] = {**error, "case": name}
        if case["outcome"] == "passed":
            counts = passed.setdefault(name.partition("::")[0], dict.fromkeys(KINDS, 0))
            counts[_kind(case)] += 1
        elif case["outcome"] != NOT_APPLICABLE:  # a third of a TPU's cases, so only counted
            not_passed[name] = _outcome(case)
    outcomes = Counter(case["outcome"] for case in cases.values())
    return {
        "outcomes": dict(sorted(outcomes.items())),
        "worst": dict(sorted(worst.items())),
        "passed_by_file": passed,
        "not_passed": not_passed,
    }


def write(report, folder):
    """Write `report` as JSON and as Markdown, and return the latter's path."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{report['platform']}.md"
    path.write_text(markdown(report), encoding="utf-8")
    text = json.dumps(report, indent=1, allow_nan=False) + "\n"
    path.with_suffix(".json").write_text(text, encoding="utf-8")
    return path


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
    if report["exit_status"]:
        parts.append("the run failed")
    return ", ".join(parts)


def markdown(report):
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    worst = [
        [name, _number(error["worst"]), _number(error["bound"]), f"`{error['case']}`"]
        for name, error in report["worst"].items()
    ]
    files = [[f"`{file}`", *counts.values()] for file, counts in report["passed_by_file"].items()]
    parts = [
        f"# Parity on {report['platform'].upper()}\n",
        f"- Result: {_result(report)}\n"
        f"- Date: {report['date']}\n"
        f"- Hardware: {report['hardware']}, with torch on `{report['torch_device']}`\n"
        f"- Versions: {versions}\n",
        "## Worst errors\n",
        _table(["Comparison", "Worst error", "Bound", "Case"], worst),
        "## Cases that passed\n",
        KINDS_NOTE,
        _table(["File", *KINDS.values()], [*files, ["All", *_totals(report)]]),
    ]
    if report["not_passed"]:
        rows = [[f"`{name}`", outcome] for name, outcome in report["not_passed"].items()]
        parts += ["## Cases that did not pass\n", _table(["Case", "Outcome"], rows)]
    if report["modules_left_out"]:
        rows = report["modules_left_out"].items()
        parts += ["## Modules left out\n", _table(["Module", "Reason"], rows)]
    return "\n".join(parts)


def _listing(cases):
    rows = []
    for name, case in cases.items():
        start = [f"`{name}`", _outcome(case), ", ".join(case["rewrites"])]
        for bound, error in case["errors"].items():
            rows.append([*start, bound, _number(error["worst"]), _number(error["bound"])])
        if not case["errors"]:
            rows.append([*start, "", "", ""])
    return _table(["Case", "Outcome", "Our rewrites", "Comparison", "Worst error", "Bound"], rows)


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
