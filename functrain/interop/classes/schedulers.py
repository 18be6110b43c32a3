"""torch's schedulers: how to recognize each class, and how to read its state.

A state is a scheduler's `state_dict()`, or, for a live one, its attributes with `"class"` added.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from functrain import schedules
from functrain._core.tensors import plain
from functrain.interop.classes.expression import Expression, Table

State = Mapping[str, Any]

_TRANSFORMERS = {
    "_get_constant_lambda": "constant",
    "_get_constant_schedule_with_warmup_lr_lambda": "constant_with_warmup",
    "_get_linear_schedule_with_warmup_lr_lambda": "linear",
    "_get_cosine_schedule_with_warmup_lr_lambda": "cosine",
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": "cosine_with_restarts",
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": "polynomial",
    "_get_inverse_sqrt_schedule_lr_lambda": "inverse_sqrt",
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": "cosine_warmup_with_min_lr",
    "_get_wsd_scheduler_lambda": "warmup_stable_decay",
}
# What torch's classes keep, beside the attributes by which the table tells them apart.
_OTHER_ATTRIBUTES = {
    *("base_lrs", "last_epoch", "verbose", "_step_count", "_last_lr", "_is_initial"),
    *("_get_lr_called_within_step", "T_i", "T_cur", "_anneal_strategy", "_anneal_func_type"),
    *("cycle_momentum", "use_beta1", "base_momentums", "max_momentums", "max_lrs", "mode"),
    *("scale_mode", "_scale_fn_custom"),
}
_NOT_RESTARTED = ("MultiplicativeLR", "SWALR", "ChainedScheduler", "SequentialLR")


class Scheduled(NamedTuple):
    """One `param_group` under one scheduler."""

    state: State
    group: Mapping[str, Any]
    index: int  # type: ignore[assignment]
    total_steps: int | None = None
    """How far to tabulate a Python function."""

    @property
    def lr(self) -> float:
        rate: float = plain(self.state["base_lrs"][self.index])
        return rate


class ScheduleRow(NamedTuple):
    factory: Callable[..., Any]
    class_name: str
    attributes: tuple[str, ...]
    """Those that tell its state from the others'."""
    read: Callable[[Scheduled], Expression] | None = None
    """Not needed if the class keeps each of its arguments under the argument's name."""


def row_of(state: State) -> ScheduleRow | None:
    if "class" in state:
        return next((row for row in SCHEDULERS if row.class_name == state["class"]), None)
    fitting = [row for row in SCHEDULERS if all(key in state for key in row.attributes)]
    return max(fitting, key=lambda row: len(row.attributes), default=None)


def foreign_attributes(state: State) -> list[str]:
    """The attributes that no scheduler of torch's has. They give another class away."""
    known = _OTHER_ATTRIBUTES.union(*(row.attributes for row in SCHEDULERS))
    foreign = [key for key in state if key not in known]
    for inner in state.get("_schedulers", ()):
        foreign += foreign_attributes(inner)
    return foreign


def schedule_for(scheduled: Scheduled) -> Expression:
    row = row_of(scheduled.state)
    if row is None:
        raise ValueError(f"cannot port {scheduled.state.get('class', 'this scheduler')}")
    if row.read is not None:
        return row.read(scheduled)
    names = list(inspect.signature(row.factory).parameters)[1:]
    arguments = {name: plain(scheduled.state[name]) for name in names}
    return Expression(row.factory, scheduled.lr).having(**arguments)


def position_of(state: Any) -> int:
    """How often the scheduler has stepped."""
    if isinstance(state, Mapping) and "last_epoch" in state:
        return int(state["last_epoch"])
    if isinstance(state, Mapping) and state.get("_schedulers"):  # ChainedScheduler
        return position_of(state["_schedulers"][0])
    raise ValueError(f"scheduler must be a torch scheduler's state_dict(), got {state!r:.200}")


def _inner(scheduled: Scheduled) -> list[Expression]:
    states = scheduled.state["_schedulers"]
    return [schedule_for(scheduled._replace(state=state)) for state in states]


def _sequential(scheduled: Scheduled) -> Expression:
    for later in scheduled.state["_schedulers"][1:]:
        row = row_of(later)
        if row is not None and row.class_name in _NOT_RESTARTED:
            raise ValueError(
                f"cannot port a {row.class_name} after a milestone, where torch does not restart it"
            )
    milestones = list(scheduled.state["_milestones"])
    return Expression(schedules.sequential_lr, _inner(scheduled), milestones)


def _chained(scheduled: Scheduled) -> Expression:
    return Expression(schedules.chained_scheduler, _inner(scheduled))


def _multi_step(scheduled: Scheduled) -> Expression:
    milestones = []
    for step, times in sorted(scheduled.state["milestones"].items()):
        milestones += [step] * times
    return Expression(schedules.multi_step_lr, scheduled.lr, milestones, scheduled.state["gamma"])


def _swa(scheduled: Scheduled) -> Expression:
    length, strategy = scheduled.state["anneal_epochs"], scheduled.state["_anneal_strategy"]
    return Expression(schedules.swa_lr, scheduled.lr, scheduled.group["swa_lr"], length, strategy)


def _plateau(scheduled: Scheduled) -> Expression:
    raise ValueError(
        "cannot port ReduceLROnPlateau: it follows a metric. See schedules.reduce_lr_on_plateau"
    )


def _lambda(scheduled: Scheduled) -> Expression:
    function = scheduled.state["lr_lambdas"][scheduled.index]
    known = _from_transformers(function, scheduled.lr)
    if known is not None:
        return known
    table = _table("LambdaLR", function, 0, scheduled.total_steps)
    return Expression(schedules.lambda_lr, scheduled.lr, table, total_steps=scheduled.total_steps)


def _multiplicative(scheduled: Scheduled) -> Expression:
    function, total = scheduled.state["lr_lambdas"][scheduled.index], scheduled.total_steps
    table = _table("MultiplicativeLR", function, 1, total)
    return Expression(schedules.multiplicative_lr, scheduled.lr, table, total_steps=total)


def _one_cycle(scheduled: Scheduled) -> Expression:
    state, group = scheduled.state, scheduled.group
    phases, total = state["_schedule_phases"], state["total_steps"]
    call = Expression(
        schedules.one_cycle_lr,
        group["max_lr"],
        total,
        pct_start=_tidy((phases[0]["end_step"] + 1) / total),
        anneal_strategy=state["_anneal_func_type"],
        div_factor=_tidy(group["max_lr"] / group["initial_lr"]),
        final_div_factor=_tidy(group["initial_lr"] / group["min_lr"]),
        three_phase=len(phases) == 3,
    )
    return _with_momentum(call, scheduled)


def _cyclic(scheduled: Scheduled) -> Expression:
    state, total = scheduled.state, scheduled.total_steps
    up = _tidy(state["step_ratio"] * state["total_size"])
    peak = state["max_lrs"][scheduled.index]
    call = Expression(schedules.cyclic_lr, scheduled.lr, peak, up, state["total_size"] - up)
    if state["_scale_fn_custom"] is None:
        call = call.having(mode=state["mode"], gamma=state["gamma"])
    else:
        first = 1 if state["scale_mode"] == "cycle" else 0
        table = _table("CyclicLR", state["_scale_fn_custom"], first, total)
        call = call.having(scale_fn=table, scale_mode=state["scale_mode"], total_steps=total)
    return _with_momentum(call, scheduled)


def _with_momentum(call: Expression, scheduled: Scheduled) -> Expression:
    if not scheduled.state["cycle_momentum"]:
        return call.having(cycle_momentum=False)
    return call.having(**{key: scheduled.group[key] for key in ("base_momentum", "max_momentum")})


def _from_transformers(function: Any, lr: float) -> Expression | None:
    keywords = dict(function.keywords) if isinstance(function, functools.partial) else {}
    function = getattr(function, "func", function)
    if getattr(function, "__module__", "") != "transformers.optimization":
        return None
    name = _TRANSFORMERS.get(function.__name__)
    if "lr_init" in keywords:
        keywords["lr_end"] *= lr / keywords.pop("lr_init")
    if name == "cosine" and "min_lr_rate" in keywords:
        name = "cosine_with_min_lr"
    return Expression(schedules.from_transformers, name, lr, **keywords) if name else None


def _table(kind: str, function: Any, first: int, total_steps: int | None) -> Table:
    if total_steps is None:
        raise ValueError(
            f"cannot port the Python function of {kind} without total_steps, to tabulate it"
        )
    return Table([1.0] * first + [float(function(step)) for step in range(first, total_steps + 1)])


def _tidy(value: float) -> float:
    """An argument that was worked back from a product, without the last bit's noise."""
    return float(f"{value:.13g}")


SCHEDULERS = (
    ScheduleRow(schedules.step_lr, "StepLR", ("step_size", "gamma")),
    ScheduleRow(schedules.multi_step_lr, "MultiStepLR", ("milestones", "gamma"), _multi_step),
    ScheduleRow(schedules.constant_lr, "ConstantLR", ("factor", "total_iters")),
    ScheduleRow(schedules.linear_lr, "LinearLR", ("start_factor", "end_factor", "total_iters")),
    ScheduleRow(schedules.exponential_lr, "ExponentialLR", ("gamma",)),
    ScheduleRow(schedules.polynomial_lr, "PolynomialLR", ("total_iters", "power")),
    ScheduleRow(schedules.cosine_annealing_lr, "CosineAnnealingLR", ("T_max", "eta_min")),
    ScheduleRow(
        schedules.cosine_annealing_warm_restarts, "CosineAnnealingWarmRestarts", ("T_0", "T_mult")
    ),
    ScheduleRow(
        schedules.one_cycle_lr, "OneCycleLR", ("_schedule_phases", "total_steps"), _one_cycle
    ),
    ScheduleRow(schedules.cyclic_lr, "CyclicLR", ("total_size", "step_ratio"), _cyclic),
    ScheduleRow(schedules.swa_lr, "SWALR", ("anneal_epochs",), _swa),
    ScheduleRow(schedules.lambda_lr, "LambdaLR", ("lr_lambdas",), _lambda),
    ScheduleRow(schedules.multiplicative_lr, "MultiplicativeLR", ("lr_lambdas",), _multiplicative),
    ScheduleRow(
        schedules.sequential_lr, "SequentialLR", ("_schedulers", "_milestones"), _sequential
    ),
    ScheduleRow(schedules.chained_scheduler, "ChainedScheduler", ("_schedulers",), _chained),
    ScheduleRow(
        schedules.reduce_lr_on_plateau, "ReduceLROnPlateau", ("num_bad_epochs", "best"), _plateau
    ),
)
