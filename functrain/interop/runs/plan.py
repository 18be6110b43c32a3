"""From a saved run and the user's keywords to the calls that make its trainer."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from functrain import optim, precision
from functrain._core import checks
from functrain._core.tensors import plain
from functrain._core.types import Schedule
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes import groups
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.optimizers import OPTIMIZERS, rate_of_group
from functrain.interop.runs.averages import diffusers_decay
from functrain.interop.runs.parts import Found
from functrain.interop.runs.rates import UnknownSchedule, given_rate, rate_of
from functrain.interop.runs.report import Fact, RunReport
from functrain.interop.runs.saved_run import SavedRun
from functrain.interop.runs.timing import Timing
from functrain.train import make_trainer

Factory = Callable[..., optim.Optimizer]

_UNLESS_TOLD = {
    "max_grad_norm": "gradients are not clipped; if they were, pass max_grad_norm=",
    "accumulate": "each batch makes one update; if several did, pass accumulate=",
    "dtype": "the forward pass is in the weights' dtype; if not, pass dtype= and autocast=True",
}


@dataclass
class Choices:
    """What the user said."""

    rule: str | Factory | None = None
    schedule: Schedule | None = None
    steps_per_epoch: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """For `make_trainer`."""
    leaves_gaps: bool = False
    """Whether a function that the file lacks is left as a name, for source that is printed."""


class Plan:
    def __init__(self, run: SavedRun, choices: Choices) -> None:
        self.run, self._choices = run, choices
        self.report = RunReport(f"{run.path}: {run.description}")
        self.report.facts["weights"] = Fact(
            f"{len(run.weights())} tensors", ", ".join(found.place for _, found in run.models)
        )
        length = choices.steps_per_epoch
        if length is not None:
            length = checks.integer("steps_per_epoch", length, at_least=1)
        self.timing = Timing(run, length, self.report)

    def group_calls(self) -> list[Expression]:
        """The optimizer of each `param_group`, over all of the run's optimizers."""
        by_optimizer = []
        for number, found in enumerate(self.run.optimizers):
            factory = self._factory(found)
            indices = range(len(found.value["param_groups"]))
            by_optimizer.append([self._group_call(factory, number, index) for index in indices])
        groups.refuse_separate_norms(by_optimizer)
        if len(self.run.optimizers) > 1:
            self.report.assume(
                "all optimizers step on each call, from one loss. For optimizers that take turns, "
                "see the manual's page on taking over a run"
            )
        return list(itertools.chain(*by_optimizer))

    def _group_call(self, factory: Factory, number: int, index: int) -> Expression:
        group = self.run.optimizers[number].value["param_groups"][index]
        saved_rate = rate_of_group(group)
        if saved_rate is None:
            if self._choices.schedule is not None:
                raise ValueError("the saved optimizer has relative_step, so it takes no schedule")
            fact = Fact("none: the rule finds its own rate", "relative_step")
            self.report.facts.setdefault("schedule", fact)
            return groups.rule_call(factory, group, None)
        rate = self._rate(number, index)
        fact = Fact(f"the file's rate is {saved_rate:g}", rate.source)
        self.report.facts.setdefault("schedule", fact)
        return groups.rule_call(factory, group, rate.value)

    def options(self) -> dict[str, Any]:
        """The keywords for `make_trainer`, with a call in place of each object."""
        given, found = self._choices.options, self.run.trainer_options()
        if "microbatches" in given:  # the user's way to accumulate takes the place of the file's
            found["accumulate"] = Fact(1, "microbatches=")
        for name, text in _UNLESS_TOLD.items():
            if name not in found and name not in given:
                self.report.assume(text)
        if "dtype" in found and found["dtype"].value is not None:
            name, source = found["dtype"]
            found["dtype"] = Fact(Given(f"jnp.{name}", jnp.dtype(name)), source)
            if given.get("dtype", name) is not None and "keep_float32" not in given:
                found["autocast"] = Fact(True, source)
            if name == "float16" and not self.run.scalers:
                found["loss_scale"] = Fact(
                    Expression(precision.DynamicScale), "GradScaler's defaults"
                )
        if self.run.scalers and "loss_scale" not in given:
            found["loss_scale"] = self._loss_scale()
        if self.run.averages and "ema_decay" not in given:
            found["ema_decay"] = self._decays()

        defaults, options = inspect.signature(make_trainer).parameters, {}
        for name, fact in found.items():
            is_idle = fact.value == defaults[name].default or (name, fact.value) == (
                "accumulate",
                1,
            )
            if name not in given and not is_idle:
                options[name] = fact.value
                self.report.facts[name] = Fact(_text(fact.value), fact.source)
        for name, value in given.items():
            self.report.facts[name] = Fact(_text(value), f"{name}=")
        return options

    def _rate(self, number: int, index: int) -> Fact:
        if self._choices.schedule is None:
            try:
                return rate_of(self.run, self.timing, self.report, number, index)
            except UnknownSchedule as unknown:
                if not self._choices.leaves_gaps:
                    raise
                self.report.assume(f"you define `schedule`, since {unknown.reason}")
        saved_groups = self.run.optimizers[number].value["param_groups"]
        return given_rate(self._choices.schedule, saved_groups, index)

    def _factory(self, found: Found) -> Factory:
        rule = self._choices.rule
        if callable(rule):
            return rule
        if rule is not None:
            checks.one_of("rule", rule, OPTIMIZERS)
            known = [*OPTIMIZERS[rule].rule.options, *self.understood_keys()]
            unknown = groups.unknown_keys(found.value["param_groups"][0], known)
            if unknown:
                self.report.assume(f"the options {unknown}, which {rule} lacks, change no step")
            return OPTIMIZERS[rule].factory
        saved: StateDict = found.value
        group = saved["param_groups"][0]
        slots = {field for state in saved["state"].values() for field in state} - {"step"}
        names = groups.fitting_rules(group, slots)
        if names == ["adam", "adamw"]:
            names = self._adam_or_adamw(saved["param_groups"])
        ask = "Pass rule=, such as optim.adamw or a function of your own around optim.from_rule"
        if len(names) != 1:
            options = groups.unknown_keys(group, ())
            which = " or ".join(names) if names else "no optimizer that functrain has"
            raise ValueError(
                f"{found.place}, with the options {options} and the slots {sorted(slots)}, "
                f"{'may be' if names else 'is'} {which}. {ask}."
            )
        for one in saved["param_groups"]:
            options = [*OPTIMIZERS[names[0]].rule.options, *self.understood_keys()]
            groups.refuse_other_rules(names[0], one, options)
            # A string is a group's label. Anything else may be part of another rule.
            unknown = [k for k in groups.unknown_keys(one, options) if not isinstance(one[k], str)]
            if unknown:
                raise ValueError(
                    f"{found.place} looks like {names[0]}, but also has the options {unknown}. If "
                    f"they change no step, pass rule={names[0]!r}. If they do: {ask}."
                )
        return OPTIMIZERS[names[0]].factory

    def understood_keys(self) -> list[str]:
        """Keys of a `param_group` that the schedule takes care of."""
        is_timm_s = any(one and "base_values" in one for one in self.timing.schedulers)
        return ["lr_scale"] if is_timm_s or "sched" in self.run.settings() else []

    def _adam_or_adamw(self, saved_groups: Sequence[StateDict]) -> list[str]:
        if not any(plain(group["weight_decay"]) for group in saved_groups):
            return ["adam"]  # without decay they are the same
        named = self.run.rule_name()
        return ["adam", "adamw"] if named is None else [named]

    def _loss_scale(self) -> Fact:
        found, *others = self.run.scalers
        if others:
            raise ValueError(f"{self.run.path} holds several loss scales. Pass loss_scale=.")
        if not isinstance(found.value, Mapping):
            self.report.assume("log_scale grows by 0.001 a step; if not, pass loss_scale=")
            return Fact(Expression(precision.LogScale, found.value), found.place)
        keys = ("growth_factor", "backoff_factor", "growth_interval")
        settings = {key: plain(found.value[key]) for key in keys}
        call = Expression(precision.DynamicScale, plain(found.value["scale"]), **settings)
        return Fact(call, found.place)

    def _decays(self) -> Fact:
        decays = [self._decay(found) for found in self.run.averages]
        if len(decays) == 1:
            return decays[0]
        return Fact(tuple(fact.value for fact in decays), ", ".join(f.source for f in decays))

    def _decay(self, found: Found) -> Fact:
        if "optimization_step" in found.value:
            delay = max(self.timing.step - found.value["optimization_step"], 0)
            return Fact(diffusers_decay(found.value, delay), found.place)
        decay = self.run.average_decay(found, self.timing.steps_per_epoch)
        if decay is None and self._choices.leaves_gaps:
            self.report.assume(f"you define `ema_decay`, which the file lacks for {found.place}")
            return Fact(Given("ema_decay", None), found.place)
        if decay is None:
            raise ValueError(
                f"{self.run.path} holds the average {found.place}, and does not tell how it moves. "
                "Pass ema_decay=, a number or a schedule from ema; or ema_decay=None to go on "
                "without the average."
            )
        return decay


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_text, value))
    return value.source() if isinstance(value, Expression) else str(value)
