"""Generated optimizers. Each describes itself once, and builds both our side and torch's."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
from hypothesis import strategies as st

from functrain import optim
from parity_tests.helpers.optimizer_arguments import number, options_of
from parity_tests.helpers.rule_cases import ROWS
from parity_tests.helpers.torch_rules import TORCH
from parity_tests.reference import wrappers

SCHEDULE_LENGTH = 4


def selector(names):
    return lambda name, leaf: name in names


@dataclass
class Rule:
    name: str
    options: dict
    factors: list | None  # what a schedule multiplies the rate by, over and over
    no_decay: set
    as_arrays: bool  # as in a sweep, where the rule cannot see that a number is 0

    def converted_options(self, convert):
        if not self.as_arrays:
            return dict(self.options)
        return jax.tree.map(lambda x: convert(x) if type(x) is float else x, self.options)

    def ours(self):
        options = self.converted_options(jnp.asarray)
        if self.factors:
            rates = jnp.array([self.options["lr"] * factor for factor in self.factors])
            options["lr"] = lambda count: rates[count % SCHEDULE_LENGTH]
            if options.get("corrected_weight_decay"):
                options["max_lr_snapshot"] = self.options["lr"]
        if self.no_decay:
            options["no_decay"] = selector(self.no_decay)
        return getattr(optim, self.name)(**options)

    def theirs(self, params):
        return TorchRule(self, params)


class TorchRule:
    """A torch optimizer and its scheduler, in the form that the reference wrappers take."""

    def __init__(self, rule, params):
        decayed = [param for name, param in params.items() if name not in rule.no_decay]
        groups = [{"params": decayed}]
        if rule.no_decay:
            groups.append({"params": [params[name] for name in rule.no_decay], "weight_decay": 0})
        options = rule.converted_options(lambda x: torch.tensor(x).item())  # rounded as ours are
        self.params, self.optimizer = params, TORCH[rule.name](groups, **options)
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"] or 0.0  # a scheduler needs a number, even if no rule reads it
        factors = rule.factors or [1] * SCHEDULE_LENGTH
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda count: factors[count % SCHEDULE_LENGTH]
        )

    def frozen(self):
        return set()

    def step(self, grads, skipped, held):
        for name, grad in grads.items():
            # Muon and Adafactor divide by the size of an empty tensor, which has nothing to move.
            if grad.numel():
                self.params[name].grad = grad.clone()
        if not skipped:
            self.optimizer.step()
        if not held:
            self.scheduler.step()
        self.optimizer.zero_grad()

    def flush(self):
        pass


@dataclass
class Accumulate:
    inner: object
    every: int
    reduce: str
    first: int | None

    def ours(self):
        return optim.accumulate(self.inner.ours(), self.every, self.reduce, self.first)

    def theirs(self, params):
        return wrappers.Accumulate(self.inner.theirs(params), self.every, self.reduce, self.first)


@dataclass
class Clipped:
    inner: object
    max_norm: float
    norm_type: float

    def ours(self):
        return optim.clipped(self.inner.ours(), self.max_norm, norm_type=self.norm_type)

    def theirs(self, params):
        return wrappers.Clipped(self.inner.theirs(params), self.max_norm, self.norm_type)


@dataclass
class Freeze:
    inner: object
    names: set
    until: int | None

    def ours(self):
        return optim.freeze(self.inner.ours(), selector(self.names), self.until)

    def theirs(self, params):
        return wrappers.Freeze(self.inner.theirs(params), self.names, self.until)


@dataclass
class Groups:
    names: set
    chosen: object
    default: object

    def ours(self):
        chosen = (selector(self.names), self.chosen.ours())
        return optim.groups({"chosen": chosen}, self.default.ours())

    def theirs(self, params):
        chosen = {name: param for name, param in params.items() if name in self.names}
        others = {name: param for name, param in params.items() if name not in self.names}
        return wrappers.Groups(
            (set(chosen), self.chosen.theirs(chosen)), (set(others), self.default.theirs(others))
        )


@dataclass
class MasterWeights:
    inner: object

    def ours(self):
        return optim.master_weights(self.inner.ours())

    def theirs(self, params):
        return wrappers.MasterWeights(self.inner.theirs, params)


@dataclass
class SkipNonfinite:
    inner: object
    advance_schedule: bool

    def ours(self):
        return optim.skip_nonfinite(self.inner.ours(), self.advance_schedule)

    def theirs(self, params):
        return wrappers.SkipNonfinite(self.inner.theirs(params), self.advance_schedule)


def subsets(names):
    return st.sets(st.sampled_from(sorted(names))) if names else st.just(set())


@st.composite
def rules(draw, name, leaves):
    """The rule `name` for the leaves that have the names in `leaves`."""
    factor = number(0.1, 2, 0.0, 1.0)
    schedule = st.lists(factor, min_size=SCHEDULE_LENGTH, max_size=SCHEDULE_LENGTH)
    no_decay = draw(subsets(leaves)) if "weight_decay" in ROWS[name].ranges else set()
    options, factors = draw(options_of(name)), draw(schedule | st.none())
    if options["lr"] is None:
        factors = None
    return Rule(name, options, factors, no_decay, as_arrays=draw(st.booleans()))


@st.composite
def stacks(draw, name, leaves, depth):
    """The rule `name` inside `depth` wrappers. A group may have Adam or SGD in its place."""
    if depth == 0:
        return draw(rules(name, leaves))
    kind = draw(
        st.sampled_from([Accumulate, SkipNonfinite, Freeze, Clipped, Groups, MasterWeights])
    )
    if kind is Groups:
        names = draw(subsets(leaves))
        # Each group is an optimizer of its own in torch, and two groups of lamb share a norm.
        other = draw(st.sampled_from(["adam", "sgd"] if name == "lamb" else [name, "adam", "sgd"]))
        chosen = draw(stacks(other, names, draw(st.integers(0, depth - 1))))
        return Groups(names, chosen, draw(stacks(name, leaves - names, depth - 1)))
    inner = draw(stacks(name, leaves, depth - 1))
    if kind is Accumulate:
        every, reduce = draw(st.sampled_from([2, 3, 1])), draw(st.sampled_from(["mean", "sum"]))
        return Accumulate(inner, every, reduce, first=draw(st.none() | st.integers(1, 4)))
    if kind is SkipNonfinite:
        return SkipNonfinite(inner, advance_schedule=draw(st.booleans()))
    if kind is Freeze:
        return Freeze(inner, draw(subsets(leaves)), until=draw(st.none() | st.integers(0, 6)))
    if kind is Clipped:
        max_norm = draw(number(0.01, 3, 0, 1e-8, math.inf))
        return Clipped(inner, max_norm, norm_type=draw(st.sampled_from([2, 1, math.inf, 3, 0.5])))
    return MasterWeights(inner)
