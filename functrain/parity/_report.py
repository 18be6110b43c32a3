"""What a comparison found."""

import html
import math
from dataclasses import dataclass, field
from typing import Any

from functrain._base.extras import require


@dataclass(frozen=True, repr=False)
class Report:
    """The first difference between a reference run and its port, or that there is none.

    Attributes:
        steps: How many steps were compared.
        step: The step's number, from 0.
        quantity: `"initial weights"`, `"loss"`, `"loss scale"`, `"skip"`, `"gradients"`, `"rate"`,
            `"optimizer state"`, `"weights"` or `"ema"`.
        name: torch's name for the leaf, if the quantity belongs to one.
        expected: The reference's value, at the element that differs most.
        found: The port's value there.
        cause: A cause that reproduces the port's numbers, if one was found. "There" is the
            reference, and "here" the port.
        notes: What else a reader should know.
        errors: For each quantity and step, the largest error as a multiple of its tolerance.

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

    @property
    def ok(self) -> bool:
        return self.step is None

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with this report unless the runs agree."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def plot(self, ax: Any = None) -> Any:
        """Draw each quantity's error against the step, on matplotlib axes, and return them."""
        ax = ax or require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        for quantity, errors in self.errors.items():
            shown = [min(max(error, 1e-6), 1e9) for error in errors.values()]
            ax.plot(list(errors), shown, marker=".", label=quantity)
        ax.axhline(1, color="black", linewidth=0.8, label="tolerance")
        if not self.ok:
            ax.axvline(self.step, color="grey", linestyle=":", label="first difference")
        ax.set(yscale="log", xlabel="step", ylabel="error / tolerance")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend()
        return ax

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            lines = [f"The runs agree for {self.steps} step{'s' * (self.steps != 1)}."]
        else:
            leaf = "" if self.name is None else f" of {self.name!r}"
            lines = [
                f"The runs part at step {self.step}, in the {self.quantity}{leaf}.",
                f"  there (the reference): {_number(self.expected)}",
                f"  here (the port):       {_number(self.found)}",
                f"  cause: {self.cause or 'none of the known ones fits'}",
            ]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        head, _, rest = html.escape(str(self)).partition("\n")
        return f"<pre><b>{head}</b>\n{rest}</pre>"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.8g}" if math.isfinite(value) else str(value)
