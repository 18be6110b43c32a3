"""From the differences of all steps to one report."""

from collections.abc import Iterable

from functrain.parity._measure import Difference
from functrain.parity._report import Report


class Findings:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._errors: dict[str, dict[int, float]] = {}
        self._first: tuple[int, Difference] | None = None
        self._steps = 0

    def add(self, number: int, differences: Iterable[Difference]) -> None:
        """One step's differences, in causal order."""
        self._steps += 1
        differences = list(differences)
        for one in differences:
            errors = self._errors.setdefault(one.quantity, {})
            errors[number] = max(errors.get(number, 0.0), one.excess)
        first = next((one for one in differences if one.excess > 1), None)
        if self._first is None and first is not None:
            self._first = number, first
            self.notes[:0] = _pattern(
                [one for one in differences if one.quantity == first.quantity]
            )

    def report(self) -> Report:
        if self._first is None:
            return Report(self._steps, notes=tuple(self.notes), errors=self._errors)
        number, first = self._first
        at_fault, cause = first.explain() or (None, None)
        notes = self.notes
        if at_fault not in (None, first.quantity):
            notes = [
                f"the values shown are of the {first.quantity}, where it came to light",
                *notes,
            ]
        quantity = at_fault or first.quantity
        return Report(
            self._steps,
            number,
            quantity,
            first.name,
            first.expected,
            first.found,
            cause,
            tuple(notes),
            self._errors,
        )


def _pattern(differences: list[Difference]) -> list[str]:
    names = {one.name for one in differences if one.name is not None}
    wrong = {one.name for one in differences if one.name is not None and one.excess > 1}
    if len(names) < 2:
        return []
    if wrong == names:
        return [f"all {len(names)} leaves differ"]
    if all(name.endswith("bias") for name in wrong):
        return ["only biases differ"]
    return [f"{len(wrong)} of {len(names)} leaves differ"]
