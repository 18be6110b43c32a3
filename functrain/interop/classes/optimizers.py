"""The one table of PyTorch's optimizer classes, and how each one's `state_dict()` looks."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from functrain import optim
from functrain._core.stored_types import is_ours
from functrain._core.tensors import plain
from functrain.optim.stages.optimizer import rule_of
from functrain.optim.stages.rule import Rule

FLAG_DEFAULTS = {"foreach": None, "differentiable": False, "capturable": False, "fused": None}
"""The entries of a `param_group` that choose an implementation, and change no number."""

_USUAL = ("foreach", "differentiable", "capturable")
_FUSED = ("foreach", "differentiable", "fused")
_TIMM, _TRANSFORMERS = "timm.optim", "transformers.optimization"


class TorchOptimizer(NamedTuple):
    factory: Callable[..., optim.Optimizer]
    class_name: str | None
    """`None` if the library no longer has the class."""
    flags: tuple[str, ...] = _USUAL
    step: Literal["tensor", "int"] | None = "tensor"
    """How the class holds a number of updates."""
    state_is_eager: bool = False
    """Whether a parameter has a state before its first update."""
    package: str = "torch.optim"
    """Where the class is defined. Other packages have classes of the same names."""
    scratch: tuple[str, ...] = ()
    """Entries of a saved state that no later step reads."""

    @property
    def defaults(self) -> dict[str, Any]:
        """The factory's arguments."""
        parameters = inspect.signature(self.factory).parameters
        return {name: parameter.default for name, parameter in parameters.items()}

    @property
    def rule(self) -> Rule:
        """With the default options, which have the keys of torch's `param_group`."""
        return rule_of(self.factory())


_ROWS = (
    TorchOptimizer(optim.adadelta, "Adadelta"),
    TorchOptimizer(optim.adafactor, "Adafactor", ("foreach",)),
    TorchOptimizer(optim.adagrad, "Adagrad", _FUSED, state_is_eager=True),
    TorchOptimizer(optim.adam, "Adam", (*_USUAL, "fused")),
    TorchOptimizer(optim.adamax, "Adamax"),
    TorchOptimizer(optim.adamw, "AdamW", (*_USUAL, "fused")),
    TorchOptimizer(optim.asgd, "ASGD"),
    TorchOptimizer(optim.hf_adafactor, "Adafactor", (), step="int", package=_TRANSFORMERS),
    TorchOptimizer(optim.hf_adamw, None, (), step="int", package=_TRANSFORMERS),
    TorchOptimizer(optim.lamb, "Lamb", ("foreach",), step="int", package=_TIMM),
    TorchOptimizer(optim.lars, "Lars", ("foreach",), step=None, package=_TIMM),
    TorchOptimizer(optim.lbfgs, "LBFGS", (), step=None, scratch=("al",)),
    TorchOptimizer(optim.lion, "Lion", ("foreach",), step=None, package=_TIMM),
    TorchOptimizer(optim.muon, "Muon", (), step=None),
    TorchOptimizer(optim.nadam, "NAdam"),
    TorchOptimizer(optim.radam, "RAdam"),
    TorchOptimizer(optim.rmsprop, "RMSprop"),
    TorchOptimizer(optim.rmsprop_tf, "RMSpropTF", ("foreach",), package=_TIMM),
    TorchOptimizer(optim.rprop, "Rprop"),
    TorchOptimizer(optim.sgd, "SGD", _FUSED, step=None),
    TorchOptimizer(optim.sparse_adam, "SparseAdam", (), step="int"),
)
OPTIMIZERS = {row.rule.name: row for row in _ROWS}


def row_of_rule(rule: Rule) -> TorchOptimizer | None:
    """`None` for a user's rule, even one that has the name of one of ours."""
    if rule.update is None:  # only `lbfgs` has none
        return OPTIMIZERS[rule.name]
    module = getattr(rule.update, "__module__", None) or ""
    return OPTIMIZERS.get(rule.name) if is_ours(module) else None


def rule_of_class(cls: type) -> str | None:
    """The name of our rule for exactly this class. A subclass may do anything."""
    for name, row in OPTIMIZERS.items():
        if row.class_name == cls.__name__ and cls.__module__.startswith(row.package):
            return name
    return None


def rerunnable_rule(cls: type) -> str | None:
    """As `rule_of_class`, if a step of the rule follows from its gradients."""
    name = rule_of_class(cls)
    return None if name == "lbfgs" else name


def is_lbfgs(group: Mapping[str, Any]) -> bool:
    return "line_search_fn" in group


def rate_of_group(group: Mapping[str, Any]) -> Any:
    """`None` if the rule finds its own rate. A scheduler may still note one in the group."""
    return None if group.get("relative_step") else plain(group["lr"])


def arguments_of(rule: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a `param_group` that the rule's factory takes."""
    if rule == "adamw" and not group.get("decoupled_weight_decay", True):
        raise ValueError("an AdamW whose group turns decoupled_weight_decay off has no counterpart")
    arguments = {key: group[key] for key in OPTIMIZERS[rule].defaults if key in group}
    if group.get("relative_step"):
        arguments["lr"] = None
    return arguments
