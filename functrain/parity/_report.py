"""What a comparison found."""

import decimal
import html
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from functrain._core.extras import require

_LEAST, _MOST = 1e-6, 1e9  # the ends of the picture's axis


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
    percent = float(decimal.Context(2, decimal.ROUND_UP).create_decimal(100 * share))
    return f"{percent:g}% of {whole.get(quantity, f'the {quantity}')}"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.8g}"
