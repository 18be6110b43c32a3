"""A fault, as each stage of the comparison hands it to the report."""

from dataclasses import dataclass

from functrain.parity._models.source_lines import Line
from functrain.parity._models.torch_recording import Call, Value


@dataclass(frozen=True)
class Finding:
    """Where the models part.

    Attributes:
        quantity: `"inputs"`, `"activations"` or `"gradients"`.
        call: The call at fault. None if the inputs are.
        value: The first value that shows the fault.
        before: The error of what comes before, in the direction in which the error spreads.
        after: The error of `value`. None if JAX has nothing of its size.
        pair: torch's number and JAX's at the element that differs most.
    """

    quantity: str
    call: Call | None
    value: Value
    line: Line | None
    before: float | None
    after: float | None
    tolerance: float
    pair: tuple[float, float] | None = None
    cause: str | None = None
