"""What a comparison of two runs found, from the differences of all their steps."""

import decimal
import html
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from functrain._core.extras import require
from functrain._core.selectors import listed
from functrain.parity._measure import Difference

_LEAST, _MOST = 1e-6, 1e9  # the ends of the picture's axis
_OUTLIER = 10  # times the usual leaf's resolution


@dataclass(frozen=True, repr=False)
class Report:
    """The first difference between a reference run and its port, or that there is none.

    Attributes:
        steps: How many steps were compared.
        step: The step's number, from 0.
        quantity: `"initial weights"`, `"initial buffers"`, `"initial optimizer state"`, `"loss"`,
            `"loss scale"`, `"skip"`, `"gradients"`, `"buffers"`, `"rate"`, `"optimizer state"`,
            `"weights"`, `"hyperparameters"` or `"ema"`.
        name: torch's name for the leaf, if the quantity belongs to one.
        expected: The reference's value, at the element that differs most.
        found: The port's value there.
        cause: A cause that reproduces the port's numbers, if one was found. "There" is the
            reference, and "here" the port.
        notes: What else a reader should know.
        errors: For each quantity and step, the largest error as a multiple of its tolerance.
        leaf_errors: The same for each quantity and leaf, worst first. They are those of the step
            at which the runs part, or else the largest of all steps.
        compared: What was compared.
        not_compared: What was not, so that agreement says nothing of it.
        resolution: For each quantity, the smallest fault that would have shown at every step, as
            a share of its size. For the weights it is a share of their update. It holds for each
            leaf but those that `not_compared` names.

    >>> print(Report(steps=20))
    The runs agree for 20 steps.
    """

    steps: int
    step: int | None = None
    quantity: str | None = None
    name: str | None = None
    expected: float | None = None
    found: float | None = None
    cause: str | None = None
    notes: tuple[str, ...] = ()
    errors: dict[str, dict[int, float]] = field(default_factory=dict)
    leaf_errors: dict[str, dict[str, float]] = field(default_factory=dict)
    compared: tuple[str, ...] = ()
    not_compared: tuple[str, ...] = ()
    resolution: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no difference was found."""
        return self.step is None and self.quantity is None

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with this report unless the runs agree."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def plot(self, ax: Any = None) -> Any:
        """Draw each quantity's error against the step, and return the axes.

        An error above 1e9 tolerances, or one that is NaN, is drawn at 1e9.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """
        ax = ax or require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        for quantity, errors in self.errors.items():
            shown = np.nan_to_num(np.clip(list(errors.values()), _LEAST, _MOST), nan=_MOST)
            ax.plot(list(errors), shown, marker=".", label=quantity)
        ax.axhline(1, color="black", linewidth=0.8, label="tolerance")
        if self.step is not None:
            ax.axvline(self.step, color="grey", linestyle=":", label="first difference")
        ax.set(yscale="log", xlabel="step", ylabel="error / tolerance")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join([*self._verdict(), *(f"  note: {note}" for note in self.notes)])

    def _verdict(self) -> list[str]:
        """The lines above the notes. A subclass for another kind of comparison has its own."""
        if self.ok:
            return [
                f"The runs agree for {self.steps} step{'s' * (self.steps != 1)}.",
                *self._scope(),
            ]
        leaf = "" if self.name is None else f" of {self.name!r}"
        return [
            f"The runs part at step {self.step}, in the {self.quantity}{leaf}.",
            f"  there (the reference): {_number(self.expected)}",
            f"  here (the port):       {_number(self.found)}",
            f"  cause: {self.cause or 'none of the known ones fits'}",
        ]

    def _scope(self) -> list[str]:
        lines = []
        if self.compared:
            lines.append(f"  compared: {', '.join(self.compared)}")
        if self.not_compared:
            lines.append(f"  not compared: {'; '.join(self.not_compared)}")
        if self.resolution:
            shares = [_share(quantity, share) for quantity, share in self.resolution.items()]
            lines.append(f"  smallest fault that would show: {', '.join(shares)}")
        return lines

    def _repr_html_(self) -> str:
        head, _, rest = html.escape(str(self)).partition("\n")
        return f"<pre><b>{head}</b>\n{rest}</pre>"


def _share(quantity: str, share: float) -> str:
    whole = {"gradients": "a gradient", "weights": "an update", "buffers": "a buffer's change"}
    if not share < math.inf:
        return f"none in the {quantity}"
    percent = float(decimal.Context(2, decimal.ROUND_UP).create_decimal(100 * share))
    return f"{percent:g}% of {whole.get(quantity, f'the {quantity}')}"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.8g}"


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
