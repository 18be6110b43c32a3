"""The report of a parity run, and the manual's tables that come from reports.

`python -m parity_tests.report` rewrites the tables of docs/parity.md.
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

from parity_tests.bounds import BOUNDS, NOT_APPLICABLE, PLATFORMS
from parity_tests.pages import ROOT

PAGE, REPORTS = ROOT / "docs" / "parity.md", ROOT / "reports"
PACKAGES = ("jax", "jaxlib", "libtpu", "torch", "numpy", "optax", "flax", "equinox", "transformers")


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
        case = self.cases.setdefault(report.nodeid, {"outcome": "unfinished", "errors": {}})
        if not report.passed:
            reason = _reason(report)
            outcome = NOT_APPLICABLE if reason.startswith(NOT_APPLICABLE) else report.outcome
            case.update(outcome=outcome, reason=reason)
        elif report.when == "call":
            case["outcome"] = "passed"
        for name, error, bound in sorted(recorded[-1], key=lambda row: _size(row[1])):
            # A test that passes beyond a bound has planted a fault.
            if error <= bound or case["outcome"] != "passed":
                error = error if math.isfinite(error) else str(error)  # JSON has no NaN
                case["errors"][name] = {"worst": error, "bound": bound}

    def pytest_sessionfinish(self, session, exitstatus):
        if not self.cases:
            return
        option = session.config.option
        narrowed = option.keyword or option.file_or_dir or option.deselect
        report = {
            "platform": self.device.platform,
            "date": datetime.now(UTC).date().isoformat(),
            "hardware": _hardware(self.device),
            "torch_device": self.device.torch,
            "versions": _versions(),
            "exit_status": int(exitstatus),
            "whole_suite": not narrowed and option.markexpr in ("", "parity"),
            "modules_left_out": dict(sorted(self.left_out.items())),
            "cases": dict(sorted(self.cases.items())),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        self.written = self.folder / f"{self.device.platform}.md"
        self.written.write_text(markdown(report), encoding="utf-8")
        text = json.dumps(report, indent=1, allow_nan=False) + "\n"
        self.written.with_suffix(".json").write_text(text, encoding="utf-8")

    def pytest_terminal_summary(self, terminalreporter):
        if self.written:
            terminalreporter.write_line(f"parity report: {self.written}")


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
    counts = Counter(case["outcome"] for case in report["cases"].values())
    parts = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    if report["modules_left_out"]:
        parts.append(f"modules left out: {len(report['modules_left_out'])}")
    if not report["whole_suite"]:
        parts.append("part of the suite")
    if report["exit_status"]:
        parts.append("the run failed")
    return ", ".join(parts)


def markdown(report):
    rows, worst = [], {}
    for name, case in report["cases"].items():
        outcome = case["outcome"] + (f" ({case['reason']})" if "reason" in case else "")
        start = [f"`{name.removeprefix('parity_tests/')}`", outcome]
        for kind, error in case["errors"].items():
            row = [kind, _number(error["worst"]), _number(error["bound"])]
            rows.append(start + row)
            worst.setdefault(kind, []).append((_size(error["worst"]), [*row, start[0]]))
        if not case["errors"]:
            rows.append([*start, "", "", ""])
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    columns = ["Comparison", "Worst error", "Bound"]
    parts = [
        f"# Parity on {report['platform'].upper()}\n",
        f"- Result: {_result(report)}\n"
        f"- Date: {report['date']}\n"
        f"- Hardware: {report['hardware']}, with torch on `{report['torch_device']}`\n"
        f"- Versions: {versions}\n",
        _table([*columns, "Case"], [max(worst[kind])[1] for kind in sorted(worst)]),
    ]
    if left_out := report["modules_left_out"]:
        parts += ["## Modules left out\n", _table(["Module", "Reason"], left_out.items())]
    note = "A case that passed without a figure makes assertions of its own.\n"
    return "\n".join([*parts, "## Cases\n", note, _table(["Case", "Outcome", *columns], rows)])


def platforms_table(folder=REPORTS):
    rows = []
    for platform in PLATFORMS:
        path = folder / f"{platform}.json"
        if not path.exists():
            status = "no report" if platform == "cpu" else "compiled, not run"
            rows.append([platform.upper(), status, "", ""])
            continue
        report = json.loads(path.read_text(encoding="utf-8"))
        found = report["versions"]
        versions = ", ".join(f"{p} {found[p]}" for p in ("python", "jax", "torch") if p in found)
        status = f"[{_result(report)}](../reports/{platform}.md)"
        rows.append([platform.upper(), status, report["hardware"], versions])
    return _table(["Platform", "Status", "Hardware", "Versions"], rows)


def bounds_table():
    rows = [
        [name, b.dtype, *(_number(b.on(p)) for p in PLATFORMS), b.share_of, b.reason]
        for name, b in BOUNDS.items()
    ]
    return _table(["Comparison", "Dtype", *map(str.upper, PLATFORMS), "Share of", "Reason"], rows)


def page():
    """docs/parity.md with its tables up to date."""
    text = PAGE.read_text(encoding="utf-8")
    for name, table in {"platforms": platforms_table(), "bounds": bounds_table()}.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        text = before + start + table + rest[rest.index("\n<!-- end -->") :]
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
