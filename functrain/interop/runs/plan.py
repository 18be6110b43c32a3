"""The one reading of a `TorchRun`: each fact with where it came from, or a question for it.

The methods note their questions and go on, so that one error can list them all. Call
`plan.questions.raise_if_any()` before building anything that they return.
"""

import math
import re
import textwrap
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from functrain import optim
from functrain._core import checks
from functrain._core.selectors import LeafNames
from functrain._core.tables import aligned, printable
from functrain._core.tensors import plain
from functrain.interop._optimizer_parts import StateDict
from functrain.interop._order import (
    Candidate,
    UnknownOrder,
    check_against,
    find_order,
    saved_names,
    state_dict_candidates,
    told_by_shapes,
)
from functrain.interop._plateau import is_plateau, plateau_call
from functrain.interop._saved_parameters import ticks_of, updates_of
from functrain.interop.classes import groups
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.live import is_torch_module
from functrain.interop.classes.optimizers import OPTIMIZERS, rate_of_group
from functrain.interop.classes.timm_schedulers import is_timm_s
from functrain.interop.clock import Clock, Counts, read_clock, tick_length_of
from functrain.interop.runs import rates
from functrain.interop.runs.questions import Questions
from functrain.interop.runs.torch_run import (
    Entry,
    Fact,
    TorchRun,
    UnknownEpochLength,
    UnknownSchedule,
)
from functrain.optim.stages.optimizer import as_stage

Factory = Callable[..., optim.Optimizer]

_STEP_KEYS = ("global_step", "iter_num", "iteration", "num_updates", "iter", "step", "steps")
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "model_dict", "net")
# The names under which scripts' arguments may hold the answer to a keyword.
_LIKELY_SETTINGS = {
    "max_grad_norm": "clip|grad_norm",
    "accumulate": "accum",
    "dtype": "(^|_)(amp|fp16|bf16|precision|dtype)(_|$)",
    "schedule": "^(lr|learning_rate)$|sched|warmup",
    "ema_decay": "ema_?(decay|rate|beta)",
    "steps_per_epoch": "(steps|iters|updates)_per_epoch",
}
_EPOCH_LENGTH = "with the number of updates in an epoch."
_RULE = "such as optim.adamw or a function of your own around optim.from_rule."


class Plan:
    def __init__(self, run: TorchRun, answers: Mapping[str, Any]) -> None:
        """`answers` are the user's keywords. One that is `...` counts as left out."""
        self.run = run
        self.answers = _checked(answers)
        self.facts: dict[str, Fact] = {}
        """Those that were used, for the report."""
        self.questions = Questions(run.title, self.answers["ignore"])
        _pair_schedulers(run)
        self._has_several_optimizers = len(run.all("optimizer")) > 1
        self._leave_aside(self.answers["ignore"])
        self.optimizers = run.all("optimizer")
        self.clocks = [self._clock(optimizer) for optimizer in self.optimizers]

    def known(self, name: str) -> Fact | None:
        """The user's word wins over the source's."""
        if name in self.answers:
            return Fact(self.answers[name], f"{name}=")
        return self.run.facts.get(name)

    def value(self, name: str) -> Any:
        fact = self.known(name)
        return None if fact is None else fact.value

    def ask(self, keyword: str, text: str, likely: str = "...") -> None:
        """Adds what the source and the run's saved arguments know about it."""
        text, likely = self.run.doubts.get(keyword, (text, likely))
        quoted: dict[str, Any] = {}
        for name, value in self.run.settings().items():
            is_named_so = re.search(_LIKELY_SETTINGS.get(keyword, "$^"), str(name).lower())
            if is_named_so and (value is None or isinstance(value, int | float | str)):
                quoted[name] = value
        if quoted:
            listed = ", ".join(f"{name}={value!r:.40}" for name, value in quoted.items())
            text += f" The file's arguments have {listed}."
        if len(quoted) == 1 and keyword not in ("schedule", "dtype", *self.run.doubts):
            (value,) = quoted.values()
            if type(value) in (int, float) and value > 0:
                likely = repr(value)
        self.questions.ask(keyword, text, likely)

    def report(self) -> str:
        rows = [(name, f"from {printable(fact.source)}") for name, fact in self.facts.items()]
        lines = [f"{printable(self.run.title)}: {self.run.description}"]
        for heading, fact in zip(aligned(rows), self.facts.values(), strict=True):
            text = "\n".join(map(printable, _text_of(fact.value).split("\n")))
            lines += [f"  {heading}", textwrap.indent(text, " " * 6)]
        unused = [
            entry.place for entry in self.run.entries if entry.kind in ("harmless", "ignored")
        ]
        if unused:
            listed = printable(", ".join(unused))
            lines += ["Not used:", textwrap.indent(textwrap.fill(listed, 94), "  ")]
        return "\n".join(lines)

    # Which entries make the run

    def _leave_aside(self, places: list[str]) -> None:
        for entry in self.run.inside(places):
            entry.kind = "ignored"
            if entry.scheduler is not None:
                entry.scheduler.kind = "ignored"
        for optimizer in self.run.all("optimizer"):
            if optimizer.scheduler is not None and optimizer.scheduler.kind == "ignored":
                optimizer.scheduler = None
        for kind in ("optimizer", "weights"):
            if not self.run.all(kind):
                raise ValueError(f"ignore={places} leaves no {kind} in {self.run.title}")

    def check_entries(self, *, is_for_export: bool = False) -> bool:
        """Asks about what is not understood. Says whether the roles of the parts are certain."""
        has_own_rate = self.value("schedule") is not None or "optimizer" in self.answers
        for entry in self.run.all("unknown"):
            is_replaced = has_own_rate and re.search("sched|(^|_)lr(_|$)", entry.key.lower())
            if is_for_export or not is_replaced:
                reason = "may be training state, and functrain does not understand it"
                self.questions.ask_to_ignore(entry.place, reason)
        weights = self.run.all("weights")
        self.facts["weights"] = Fact(
            f"{len(self.run.weights())} tensors", ", ".join(entry.place for entry in weights)
        )
        models = list(dict.fromkeys(entry.model for entry in weights))
        if self.value("together") or len(models) == len(self.optimizers) == 1:
            return True
        places = [*(models if len(models) > 1 else ()), *(one.place for one in self.optimizers)]
        others = [entry.place for entry in weights if entry.key not in _MODEL_KEYS]
        if len(self.optimizers) == 1 and len(others) == len(weights) - 1:
            for place in others:
                reason = (
                    "is a second set of weights, in a role that the file does not tell. If the "
                    "optimizer trains it too, pass together=True instead"
                )
                self.questions.ask_to_ignore(place, reason)
        else:
            self.ask(
                "together",
                f"as True if all of {places} make one model, which steps on one loss. If they "
                "take turns, as in a GAN, take over each network by itself, with the others' "
                "entries in ignore=.",
            )
        return False

    # Where the run stands

    def _clock(self, optimizer: Entry) -> Clock:
        applied, step = updates_of(optimizer.value), self.value("step")
        may_skip = bool(self.run.all("scaler"))
        if self._has_several_optimizers and applied is not None and not may_skip:
            step = self.answers.get("step")  # optimizers that take turns need not step as often
        counters = {entry.key: int(plain(entry.value)) for entry in self.run.all("counter")}
        key = next((key for key in _STEP_KEYS if key in counters), None)
        counts_batches = (self.value("accumulate") or 1) > 1
        # Where the optimizer counts nothing, a counter must say by its name that it counts updates.
        is_named_so = key not in (None, "step", "steps") and not counts_batches
        ticks = ticks_of(optimizer.scheduler_state)
        if step is None and applied is None and key is not None and is_named_so:
            step = ticks if ticks == counters[key] + 1 else counters[key]
        every, advances = self.value("scheduler_every"), self.value("advance_on_skip")
        ours = self._our_tick_length()
        if applied is None and "step" not in self.run.facts and "steps_per_epoch" in self.answers:
            ours = ours or Fraction(self.answers["steps_per_epoch"])  # as its question says
        clock = read_clock(
            Counts(
                ticks=ticks,
                applied=applied,
                step=step,
                tick_length=None if every is None else Fraction(every).limit_denominator(1000),
                steps_per_epoch=self._told_epoch_length(),
                epochs_done=self.value("epochs_done"),
                may_skip=may_skip,
                scheduler_waits=None if advances is None else advances is not True,
                may_precede_tick=self.run.files is not None,
                step_counter=None if key is None or counts_batches else counters[key],
                epoch_counter=counters.get("epoch"),
                our_tick_length=ours,
            )
        )
        self._check_epochs_are_whole(clock)
        return clock

    def _told_epoch_length(self) -> int | None:
        if "steps_per_epoch" not in self.answers and self.answers.get("batches_per_epoch"):
            batches: int = self.answers["batches_per_epoch"]
            return math.ceil(batches / int(self.value("accumulate") or 1))
        length: int | None = self.value("steps_per_epoch")
        return length

    def _our_tick_length(self) -> Fraction | None:
        ours = [self.answers.get("schedule")]
        if "optimizer" in self.answers:
            ours = list(as_stage(self.answers["optimizer"], "optimizer").schedules().values())
        return max(filter(None, map(tick_length_of, ours)), default=None)

    def _check_epochs_are_whole(self, clock: Clock) -> None:
        into_epoch, length = self.value("updates_into_epoch"), clock.steps_per_epoch
        if None not in (into_epoch, length, clock.step) and (clock.step - into_epoch) % length:
            raise ValueError(
                f"in {self.run.title}, an epoch began at update {clock.step - into_epoch}, so not "
                f"all epochs have {length} updates. If one was cut short, give no epoch's length, "
                "and pass a schedule= that counts updates."
            )

    def steps_per_epoch(self) -> int | None:
        length = self.clocks[0].steps_per_epoch
        ours = None if "scheduler_every" in self.answers else self._our_tick_length()
        if length is None and ours is not None and ours > 1 and ours.denominator == 1:
            length = int(ours)
        if length is not None:
            told = self.known("steps_per_epoch") or self.known("batches_per_epoch")
            source = "the counts of updates and epochs" if told is None else told.source
            self.facts["steps per epoch"] = Fact(length, source)
        return length

    def needed_steps_per_epoch(self) -> int:
        length = self.steps_per_epoch()
        if length is None:
            self.ask("steps_per_epoch", _EPOCH_LENGTH)
            raise UnknownEpochLength
        return length

    def step(self, *, is_needed: bool) -> int:
        """The number of updates so far. Where nothing counts them or depends on them, it is 0."""
        steps = [clock.step for clock in self.clocks if clock.step is not None]
        # The answers to these may make the counts enough.
        is_asked = "steps_per_epoch" in self.questions or "advance_on_skip" in self.questions
        if any(clock.may_lack_skips for clock in self.clocks) and not is_asked:
            self._ask_for_step()
        if steps:
            told = self.known("step")
            source = "the saved counts" if told is None or told.value != max(steps) else told.source
            self.facts["step"] = Fact(max(steps), source)
            return max(steps)
        if (is_needed or self.run.all("counter")) and not is_asked:
            self._ask_for_step()
        return 0

    def skipped_steps(self, step: int) -> int:
        counts = [updates_of(optimizer.value) for optimizer in self.optimizers]
        applied = [count for count in counts if count is not None]
        return max(step - max(applied), 0) if applied and self.run.all("scaler") else 0

    def _ask_for_step(self) -> None:
        if self.value("epochs_done") is not None:
            self.ask("steps_per_epoch", _EPOCH_LENGTH)
            return
        counters = [f"{entry.place}={plain(entry.value)}" for entry in self.run.all("counter")]
        text = "with the number of updates so far, skipped ones included."
        self.ask("step", text + (f" The file has {', '.join(counters)}." if counters else ""))

    def tick_length(self, number: int) -> Fraction | None:
        """The updates in one step of an optimizer's scheduler. `None` comes with a question."""
        clock, ticks = self.clocks[number], ticks_of(self.optimizers[number].scheduler_state)
        if clock.tick_length is not None and clock.step is not None:
            return clock.tick_length
        counted = f"The scheduler has stepped {ticks} times"
        applied = updates_of(self.optimizers[number].value)
        updates = applied if clock.step is None else clock.step
        if updates is None:
            self.ask(
                "steps_per_epoch",
                f"{_EPOCH_LENGTH} {counted}, and the optimizer counts no updates. This says that "
                "it steps once an epoch, and that the file was saved after that; in mid-epoch, "
                "pass step= too. If it steps with each update, pass scheduler_every=1 instead.",
            )
        elif clock.steps_per_epoch is None and ticks and ticks < updates:
            self.ask(
                "steps_per_epoch",
                f"{_EPOCH_LENGTH} {counted} in {updates} updates. If it does not step once an "
                "epoch, pass scheduler_every= instead.",
            )
        elif clock.step is None:
            self._ask_for_step()
        else:
            self.ask(
                "scheduler_every",
                "with the number of updates from one step of the scheduler to the next. "
                f"{counted} in {updates} updates.",
            )
        return None

    # The optimizer

    def group_calls(self) -> list[Expression]:
        """The optimizer of each `param_group`, over all of the run's optimizers."""
        by_optimizer, index = [], 0
        for number, optimizer in enumerate(self.optimizers):
            factory, calls = self._factory(optimizer), []
            for own, group in enumerate(optimizer.value["param_groups"]):
                rate = self._rate(number, own, index) if group["params"] else None
                calls.append(groups.rule_call(factory, group, rate))
                index += 1
            by_optimizer.append(calls)
        groups.refuse_separate_norms(by_optimizer)
        return [call for calls in by_optimizer for call in calls]

    def _rate(self, number: int, own: int, index: int) -> Any:
        saved_groups = self.optimizers[number].value["param_groups"]
        given = self.value("schedule") if "schedule" in self.answers else None
        if rate_of_group(saved_groups[own]) is None:
            if given is not None:
                raise ValueError("the saved optimizer has relative_step, so it takes no schedule")
            return None
        if given is not None:
            return self._given_rate(given, number, own, index)
        try:
            rate = self.saved_rate(number, own)
        except UnknownSchedule as unknown:
            group = saved_groups[0]
            text = (
                f"with the first group's rate, a number or a function of the update's number: "
                f"{unknown}. The saved rate is {plain(group['lr']):g}"
            )
            if "initial_lr" in group:
                text += f", and it began at {plain(group['initial_lr']):g}"
            self.ask("schedule", f"{text}.")
            return None
        if rate is not None:
            self.facts.setdefault("schedule", Fact(rate.value, rate.source))
        return None if rate is None else rate.value

    def _given_rate(self, given: Any, number: int, own: int, index: int) -> Any:
        every_group = [group for one in self.optimizers for group in one.value["param_groups"]]
        ratio: float | None
        if isinstance(given, list | tuple):
            if len(given) != len(every_group):
                raise ValueError(f"schedule has {len(given)} rates for {len(every_group)} groups")
            given, name, ratio = given[index], f"schedule[{index}]", 1.0
        else:
            name, ratio = "schedule", rates.ratio_to_first(every_group, index)
        if ratio is None:
            text = "as a list with a rate for each group, since the first group's rate is 0."
            self.ask("schedule", text)
            return None
        self.facts.setdefault("schedule", Fact(given, "schedule="))
        if isinstance(given, int | float):
            return given * ratio
        if self.clocks[number].position is None and ticks_of(
            self.optimizers[number].scheduler_state
        ):
            self.tick_length(number)
        elif self.clocks[number].position is None:
            self._ask_for_step()
        return rates.scaled(given if isinstance(given, Expression) else Given(name, given), ratio)

    def saved_rate(self, number: int, index: int) -> Fact | None:
        """A number or a call, for one group of one optimizer. `None` comes with a question."""
        saved_groups = self.optimizers[number].value["param_groups"]
        group, scheduler = saved_groups[index], self.optimizers[number].scheduler_state
        if scheduler is not None and is_plateau(scheduler):
            return Fact(plateau_call(scheduler, index, plain(group["lr"])), "the scheduler's state")
        try:
            recipe = None
            if self.run.recipe is not None:
                recipe = self.run.recipe(group, scheduler, self.needed_steps_per_epoch)
            if recipe is None and scheduler is None:
                return self._constant_rate(group)
            length = Fraction(1) if ticks_of(scheduler) is None else self.tick_length(number)
            if recipe is None:
                assert scheduler is not None
                recipe = rates.recipe_of(scheduler, saved_groups, index, self._total_ticks(length))
            if recipe.counts_epochs:
                length = Fraction(self.needed_steps_per_epoch())
        except UnknownEpochLength:
            return None
        position = self.clocks[number].position
        if length is not None and position is None:
            self._ask_for_step()
        if length is None or position is None:
            return None
        try:
            return Fact(rates.checked_call(recipe, group, position, length), recipe.source)
        except UnknownSchedule:
            if ticks_of(scheduler) is not None or self.known("step") is not None:
                raise
            self._ask_for_step()  # the optimizer's count may lack skipped updates
            return None

    def _constant_rate(self, group: StateDict) -> Fact:
        if "initial_lr" in group:
            raise UnknownSchedule("a scheduler has set the rate, but its state is not here")
        if "schedule" in self.answers:  # which is None
            return Fact(plain(group["lr"]), "schedule=")
        if "constant_rate" in self.run.facts:
            return Fact(plain(group["lr"]), self.run.facts["constant_rate"].source)
        raise UnknownSchedule("there is no scheduler, and the loop may set the rate by hand")

    def _total_ticks(self, length: Fraction | None) -> int | None:
        total = self.value("total_steps")
        if total is None or "total_ticks" in self.run.facts:
            ticks: int | None = self.value("total_ticks")
            return ticks
        return math.ceil(Fraction(total) / (length or int(total)))

    def _factory(self, optimizer: Entry) -> Factory:
        """After a question, it is any factory."""
        rule = self.answers.get("rule")
        if callable(rule):
            factory: Factory = rule
            return factory
        if rule is None:
            try:
                if optimizer.is_live:
                    rule = groups.live_rule(optimizer.value, optimizer.rule)
                else:
                    rule = groups.saved_rule(
                        optimizer.value, optimizer.rule, self.understood_keys()
                    )
            except groups.UnknownRule as unknown:
                self.ask("rule", f"{_RULE} {optimizer.place} {unknown}.")
                return optim.sgd
        checks.one_of("rule", rule, OPTIMIZERS)
        return OPTIMIZERS[rule].factory

    def understood_keys(self) -> list[str]:
        """Keys of a `param_group` that the schedule takes care of."""
        has_timm_s = any(is_timm_s(entry.value) for entry in self.run.all("scheduler"))
        return ["lr_scale"] if has_timm_s or "sched" in self.run.settings() else []

    # Which tensors it holds

    def order(
        self, first_name: Callable[[str], str | None], is_buffer: Callable[[str], bool]
    ) -> list[str] | None:
        """The optimizers' tensors, spelled as the weights are. `None` comes with a question."""
        saved, given = [entry.value for entry in self.optimizers], self.answers.get("order")

        def spelled(name: str) -> str | None:
            return first_name(self.run.name_of(name))

        proved = None if all(saved_names(saved)) else self.run.facts.get("order")
        is_list = given is not None and not is_torch_module(given)
        if proved is not None and not is_list:
            names, source = proved
        else:
            try:
                names, source = find_order(
                    saved, given, spelled, lambda: self.parameters(is_buffer)
                )
            except UnknownOrder as unknown:
                self.ask("order", f"with the optimizer's parameters, or the module: {unknown}")
                return None
            if proved is not None:
                check_against(names, proved.value, spelled, f"{proved.source},")
        names = [self.run.name_of(name) for name in names]
        self.facts["order"] = Fact(LeafNames(names), source)
        return names

    def parameters(self, is_buffer: Callable[[str], bool]) -> list[Candidate]:
        """The tensors that the optimizers may hold, in the module's order where that matters."""
        if self.run.parameters is None or isinstance(self.run.parameters, str):
            candidates = state_dict_candidates(self.run.weights(), is_buffer)
            if self.run.parameters is None:
                return candidates
            saved = [entry.value for entry in self.optimizers]
            return told_by_shapes(saved, candidates, self.run.parameters)
        return [one._replace(name=self.run.name_of(one.name)) for one in self.run.parameters]

    def by_group(self, order: list[str]) -> list[list[str]]:
        sizes = [len(g["params"]) for one in self.optimizers for g in one.value["param_groups"]]
        if sizes == [1]:
            return [order]  # which may be one flat parameter
        members, start = [], 0
        for size in sizes:
            members.append(order[start : start + size])
            start += size
        return members


def _checked(answers: Mapping[str, Any]) -> dict[str, Any]:
    checked = {name: value for name, value in answers.items() if value is not ...}
    for name in ("optimizer", "order", "rule", "step", "steps_per_epoch", "scheduler_every"):
        if checked.get(name) is None:  # for these, it is no answer
            checked.pop(name, None)
    for name, least in (("step", 0), ("steps_per_epoch", 1), ("batches_per_epoch", 1)):
        if checked.get(name) is not None:
            checked[name] = checks.integer(name, checked[name], at_least=least)
    if checked.get("accumulate") is not None:
        checks.integer("accumulate", checked["accumulate"], at_least=1)
    if "scheduler_every" in checked:
        checks.number("scheduler_every", float(checked["scheduler_every"]), above=0)
    if not checked.get("together"):
        checked.pop("together", None)
    ignored = checked.get("ignore") or []
    checked["ignore"] = [ignored] if isinstance(ignored, str) else list(ignored)
    return checked


def _pair_schedulers(run: TorchRun) -> None:
    """A scheduler that cannot be given to one optimizer is not understood."""
    optimizers = run.all("optimizer")
    paired = [optimizer.scheduler for optimizer in optimizers]
    schedulers = [entry for entry in run.all("scheduler") if entry not in paired]
    in_step = len(schedulers) == len(optimizers) and all(map(_may_drive, schedulers, optimizers))
    for number, scheduler in enumerate(schedulers):
        driven = [optimizer for optimizer in optimizers if _may_drive(scheduler, optimizer)]
        if in_step or len(optimizers) == 1:  # whether its rates fit is checked, and worded, later
            driven = [optimizers[number if in_step else 0]]
        if len(driven) == 1 and driven[0].scheduler is None:
            driven[0].scheduler = scheduler
        else:
            scheduler.kind = "unknown"


def _may_drive(scheduler: Entry, optimizer: Entry) -> bool:
    saved_groups = optimizer.value["param_groups"]
    if not is_plateau(scheduler.value) and "initial_lr" not in saved_groups[0]:
        return False
    current = [plain(group["lr"]) for group in saved_groups]
    return [plain(rate) for rate in scheduler.value.get("_last_lr", current)] == current


def _text_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(_text_of, value))
    return value.source() if isinstance(value, Expression) else str(value)
