"""The words for what a comparison has left out, so that "agree" claims no more than it knows."""

from collections.abc import Collection

from functrain.parity._judging.findings import Findings
from functrain.parity._measure import epsilon

_SHOWN = 3


def listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:_SHOWN]))
    return shown if len(names) <= _SHOWN else f"{shown} and {len(names) - _SHOWN} more"


def note_leaves(
    findings: Findings,
    everything: Collection[str],
    compared: Collection[str],
    unjudged: Collection[str],
    sample: int | None,
) -> None:
    """Of the `compared` leaves, the `unjudged` were sampled under a rule that needs them whole."""
    absent = [name for name in everything if name not in compared]
    if absent:
        findings.not_compared.append(f"{listed(absent)}, not trained or not recorded")
    if sample is not None:
        findings.not_compared.append(f"all but {sample:,} elements of each large leaf")
    sampled = [name for name in everything if name in compared and name in unjudged]
    if sampled:
        findings.not_compared.append(
            f"the updates of {listed(sampled)}, whose rule needs whole leaves (see whole=)"
        )


def note_absent(findings: Findings, *quantities: str) -> None:
    absent = [quantity for quantity in quantities if quantity not in findings.errors]
    if absent:
        findings.not_compared.append(f"{', '.join(absent)}, which one side does not tell")


def note_precision(findings: Findings, precision: str) -> None:
    if findings.ok and epsilon(precision) > epsilon("float32"):
        findings.notes.append(
            f"the forward pass is in {precision}, whose rounding hides small faults such as a "
            "wrong eps. To see those, record both sides in float32"
        )
