"""From the differences of all steps to one report, which claims no more than was compared."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace

from functrain._core.selectors import listed
from functrain.parity._measure import Difference
from functrain.parity._report import Report

_OUTLIER = 10  # times the usual leaf's resolution


class Findings:
    def __init__(self) -> None:
        self.steps = 0
        self.leaves: set[str] = set()
        self.unjudged: set[str] = set()
        """The leaves that were sampled under a rule that needs them whole."""
        self.notes: list[str] = []
        self.not_compared: list[str] = []
        self.errors: dict[str, dict[int, float]] = {}
        self._leaf_errors: dict[str, dict[str, float]] = {}
        self._resolutions: dict[str, dict[str | None, float]] = {}
        self._first: tuple[int, Difference] | None = None

    @property
    def ok(self) -> bool:
        return self._first is None

    def add(self, number: int, differences: Sequence[Difference]) -> None:
        """One step's differences, in the order in which one thing causes the next."""
        self.steps += 1
        for one in differences:
            errors = self.errors.setdefault(one.quantity, {})
            errors[number] = max(errors.get(number, 0.0), one.excess)
            if one.resolution is not None:
                # A fault may first have to cancel the error that is there.
                measured = one.resolution * (1 + min(one.excess, 1))
                coarsest = self._resolutions.setdefault(one.quantity, {})
                coarsest[one.name] = max(coarsest.get(one.name, 0.0), measured)
        if not self.ok:
            return
        first = next((one for one in differences if one.excess > 1), None)
        if first is not None:
            self._first, self._leaf_errors = (number, first), {}
        for one in differences:
            if one.name is not None:
                by_leaf = self._leaf_errors.setdefault(one.quantity, {})
                by_leaf[one.name] = max(by_leaf.get(one.name, 0.0), one.excess)

    def note_leaves(self, everything: Collection[str], sample: int | None) -> None:
        absent = [name for name in everything if name not in self.leaves]
        if absent:
            self.not_compared.append(f"{named(absent)}, not trained or not recorded")
        if sample is not None:
            self.not_compared.append(f"all but {sample:,} elements of each large leaf")
        sampled = [name for name in everything if name in self.leaves and name in self.unjudged]
        if sampled:
            reason = "whose rule needs whole leaves (see whole=)"
            self.not_compared.append(f"the updates of {named(sampled)}, {reason}")

    def note_absent(self, *quantities: str) -> None:
        absent = [quantity for quantity in quantities if quantity not in self.errors]
        if absent:
            self.not_compared.append(f"{', '.join(absent)}, which one side does not tell")

    def report(self) -> Report:
        leaf_errors = {}
        for quantity, errors in self._leaf_errors.items():
            leaf_errors[quantity] = dict(sorted(errors.items(), key=lambda item: -item[1]))
        resolution = {}
        for quantity, by_leaf in self._resolutions.items():
            limit = _OUTLIER * statistics.median_high(by_leaf.values())
            resolution[quantity] = max(share for share in by_leaf.values() if share <= limit)
            coarse = [str(name) for name, share in by_leaf.items() if share > limit]
            if coarse:
                self.not_compared.append(f"the {quantity} of {named(coarse)}, as closely as others")
        report = Report(
            self.steps,
            notes=tuple(self.notes),
            errors=self.errors,
            leaf_errors=leaf_errors,
            compared=tuple(self.errors),
            not_compared=tuple(self.not_compared),
            resolution=resolution,
        )
        if self._first is None:
            return report
        number, first = self._first
        explanation = first.explain()
        quantity = explanation.quantity or first.quantity
        notes = [*_pattern(leaf_errors.get(first.quantity, {})), *explanation.notes, *self.notes]
        if quantity != first.quantity:
            notes.insert(0, f"the values shown are of the {first.quantity}, where it came to light")
        return replace(
            report,
            step=number,
            quantity=quantity,
            name=first.name,
            expected=first.expected,
            found=first.found,
            cause=explanation.cause,
            notes=tuple(notes),
        )


def _pattern(errors: dict[str, float]) -> list[str]:
    wrong = [name for name, excess in errors.items() if excess > 1]
    if len(errors) < 2:
        return []
    if len(wrong) == len(errors):
        return [f"all {len(errors)} leaves differ"]
    if all(name.endswith("bias") for name in wrong):
        return ["only biases differ"]
    return [f"{len(wrong)} of {len(errors)} leaves differ"]


def named(names: Collection[str]) -> str:
    return listed([repr(name) for name in names])
