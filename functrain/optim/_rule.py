"""What an update rule states, and the checks of the options that rules share."""

import abc
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

import jax

from functrain._core import checks
from functrain._core.types import Arrays, Scalar, Schedule

Options = SimpleNamespace
"""A rule's options as attributes, with each schedule replaced by its value for this update."""


class Slot(NamedTuple):
    """One array of a leaf's state. By default it has the leaf's shape."""

    fill: Scalar = 0.0
    shape: tuple[int, ...] | None = None


class Leaf(NamedTuple):
    """One leaf as a rule sees it, in at least float32."""

    name: str
    """Only the part that tells its layout: `kernel`, `bias`, or nothing."""
    param: jax.Array
    grad: jax.Array
    state: Arrays


class Rule(abc.ABC):
    """The arithmetic for one leaf. The driver does everything else.

    `options` has the keys of a torch `param_group`.
    """

    state_type: ClassVar[type[Any]]
    """A NamedTuple of `count`, `step` and one field for each slot that the rule may have."""

    needs_whole_leaf: ClassVar[bool] = False
    """Whether an element's update depends on the others."""

    takes_rows: ClassVar[bool] = False
    """Whether the driver keeps the result only in the rows that the gradient touched."""

    # How torch's `state_dict()` of this rule looks, beyond the options and the slots.
    torch_flags: ClassVar[tuple[str, ...]] = ("foreach", "differentiable", "capturable")
    torch_step: ClassVar[Literal["tensor", "int"] | None] = "tensor"
    torch_state_is_eager: ClassVar[bool] = False

    def __init__(self, name: str, **options: Any) -> None:
        self.name = name
        self.options: dict[str, Any] = {
            key: _SHARED_CHECKS[key](value) if key in _SHARED_CHECKS else value
            for key, value in options.items()
        }
        if (momentum := getattr(options["lr"], "momentum", None)) is not None:
            self._cycle(momentum)

    def _cycle(self, momentum: Schedule) -> None:
        """As in torch, a schedule that cycles the momentum overrides the optimizer's own."""
        if "betas" in self.options:
            self.options["betas"] = momentum, self.options["betas"][1]
        elif "momentum" in self.options:
            self.options["momentum"] = momentum
        else:
            raise ValueError(
                f"{self.name} has no momentum for lr={self.options['lr']!r} to cycle. "
                "Give the schedule cycle_momentum=False."
            )

    @property
    def decay(self) -> Literal["gradient", "weight", "own"]:
        """Whether the driver adds `weight_decay * p` to the gradient, first shrinks the weight by
        `1 - lr * weight_decay`, or leaves decay to the rule."""
        return "weight" if self.options.get("decoupled_weight_decay") else "gradient"

    @abc.abstractmethod
    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        """The state of a leaf, under torch's names."""

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        """Numbers that depend on `t`, the vector of all leaves' update numbers, counted from 1.

        They are computed once for all leaves. `update` finds its leaf's values among the options.
        """
        return {}

    @abc.abstractmethod
    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        """The new weight and the new state."""


def pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, got {value!r}")
    return value[0], value[1]


def _check_betas(betas: Any) -> tuple[Any, Any]:
    betas = pair("betas", betas)
    return (
        checks.number_or_schedule("betas[0]", betas[0], at_least=0, below=1),
        checks.number("betas[1]", betas[1], at_least=0, below=1),
    )


_SHARED_CHECKS: dict[str, Any] = {
    "lr": lambda value: checks.number_or_schedule("lr", value, at_least=0),
    "momentum": lambda value: checks.number_or_schedule("momentum", value, at_least=0),
    "weight_decay": lambda value: checks.number_or_schedule("weight_decay", value, at_least=0),
    "betas": _check_betas,
    "eps": lambda value: checks.number("eps", value, at_least=0),
}
