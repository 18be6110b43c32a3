"""The one table of schedules: an example of each, and how to read torch's class if it has one.

A state is a scheduler's `state_dict()`, or, for a live one, its attributes with `"class"` added.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from functrain import schedules
from functrain._core.tensors import plain
from functrain.interop.classes.expression import Expression, Lambda, Table
from functrain.interop.classes.sliders import (
    LENGTH,
    LR,
    Choice,
    Count,
    Decay,
    Milestones,
    Rate,
    Slider,
    Steps,
)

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
    example: Expression
    """A call with `LR` and `LENGTH` for those of a run, and a slider for each other number."""
    class_name: str | None = None
    attributes: tuple[str, ...] = ()
    """Those that tell its state from the others'."""
    read: Callable[[Scheduled], Expression] | None = None
    """Not needed if the class keeps each of its arguments under the argument's name."""
    follows_metric: bool = False

    @property
    def factory(self) -> Callable[..., Any]:
        return self.example.function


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


_WARMUP_STEPS = Steps("warmup_steps", 0.1, least=0)
_STEP_SIZE = Steps("step_size", 0.3)
_GAMMA = Slider("gamma", 0.5)
_SLOW_GAMMA = Decay("gamma", 0.05)
_ETA_MIN = Rate("eta_min", 0)
_STRATEGY = Choice("anneal_strategy", ("cos", "linear"))
_LINEAR_WARMUP = Expression(
    schedules.linear_lr,
    LR,
    start_factor=Slider("start_factor", 0.01, least=0.01),
    total_iters=Steps("warmup_steps", 0.2),
)

# The gallery draws them in this order, so a new row goes last.
_TABLE = (
    ScheduleRow(
        Expression(
            schedules.warmup_cosine,
            LR,
            warmup_steps=_WARMUP_STEPS,
            total_steps=LENGTH,
            min_ratio=Slider("min_ratio", 0.1),
        )
    ),
    ScheduleRow(Expression(schedules.linear_warmup, LR, warmup_steps=_WARMUP_STEPS)),
    ScheduleRow(
        Expression(
            schedules.linear_warmup_decay, LR, warmup_steps=_WARMUP_STEPS, total_steps=LENGTH
        )
    ),
    ScheduleRow(
        Expression(
            schedules.switch,
            Expression(schedules.linear_warmup_decay, LR, _WARMUP_STEPS, LENGTH),
            mult=Slider("mult", 0.3),
            switch_step=Steps("switch_step", 0.4),
        )
    ),
    ScheduleRow(Expression(schedules.from_transformers, "inverse_sqrt", LR, _WARMUP_STEPS)),
    ScheduleRow(
        Expression(schedules.from_timm, "cosine", LR, t_initial=LENGTH, warmup_t=_WARMUP_STEPS)
    ),
    ScheduleRow(
        Expression(
            schedules.per_epoch,
            Expression(schedules.cosine_annealing_lr, LR, T_max=Count("T_max", 10, 1, 100)),
            steps_per_epoch=Steps("steps_per_epoch", 0.1),
        )
    ),
    ScheduleRow(
        Expression(schedules.step_lr, LR, step_size=_STEP_SIZE, gamma=_GAMMA),
        "StepLR",
        ("step_size", "gamma"),
    ),
    ScheduleRow(
        Expression(
            schedules.multi_step_lr,
            LR,
            milestones=Milestones("milestones", (0.5, 0.75)),
            gamma=Slider("gamma", 0.3),
        ),
        "MultiStepLR",
        ("milestones", "gamma"),
        _multi_step,
    ),
    ScheduleRow(
        Expression(
            schedules.constant_lr,
            LR,
            factor=Slider("factor", 0.3, least=0.01),
            total_iters=Steps("total_iters", 0.3),
        ),
        "ConstantLR",
        ("factor", "total_iters"),
    ),
    ScheduleRow(
        Expression(
            schedules.linear_lr,
            LR,
            start_factor=Slider("start_factor", 0.1, least=0.01),
            end_factor=Slider("end_factor", 1.0),
            total_iters=Steps("total_iters", 0.4),
        ),
        "LinearLR",
        ("start_factor", "end_factor", "total_iters"),
    ),
    ScheduleRow(
        Expression(schedules.exponential_lr, LR, gamma=_SLOW_GAMMA), "ExponentialLR", ("gamma",)
    ),
    ScheduleRow(
        Expression(
            schedules.polynomial_lr,
            LR,
            total_iters=Steps("total_iters", 1),
            power=Slider("power", 2.0, 0.1, 5, 0.1),
        ),
        "PolynomialLR",
        ("total_iters", "power"),
    ),
    ScheduleRow(
        Expression(schedules.cosine_annealing_lr, LR, T_max=Steps("T_max", 1), eta_min=_ETA_MIN),
        "CosineAnnealingLR",
        ("T_max", "eta_min"),
    ),
    ScheduleRow(
        Expression(
            schedules.cosine_annealing_warm_restarts,
            LR,
            T_0=Steps("T_0", 0.15),
            T_mult=Count("T_mult", 2, 1, 4),
            eta_min=_ETA_MIN,
        ),
        "CosineAnnealingWarmRestarts",
        ("T_0", "T_mult"),
    ),
    ScheduleRow(
        Expression(
            schedules.one_cycle_lr,
            LR,
            total_steps=LENGTH,
            pct_start=Slider("pct_start", 0.3, 0.01, 0.99),
            anneal_strategy=_STRATEGY,
            div_factor=Slider("div_factor", 25, 1, 100, 1),
            final_div_factor=Slider("final_div_factor", 10_000, 100, 10_000, 100),
        ),
        "OneCycleLR",
        ("_schedule_phases", "total_steps"),
        _one_cycle,
    ),
    ScheduleRow(
        Expression(
            schedules.cyclic_lr,
            Rate("base_lr", 0.1),
            LR,
            step_size_up=Steps("step_size_up", 0.15),
            mode=Choice("mode", ("triangular2", "triangular")),
        ),
        "CyclicLR",
        ("total_size", "step_ratio"),
        _cyclic,
    ),
    ScheduleRow(
        Expression(
            schedules.swa_lr,
            LR,
            swa_lr=Rate("swa_lr", 0.3),
            anneal_epochs=Steps("anneal_epochs", 0.5),
            anneal_strategy=_STRATEGY,
        ),
        "SWALR",
        ("anneal_epochs",),
        _swa,
    ),
    ScheduleRow(
        Expression(
            schedules.lambda_lr,
            LR,
            Lambda(
                "1 / (1 + step / {half_life})",
                lambda step, half_life: 1 / (1 + step / half_life),
                half_life=Steps("half_life", 0.2),
            ),
        ),
        "LambdaLR",
        ("lr_lambdas",),
        _lambda,
    ),
    ScheduleRow(
        Expression(
            schedules.multiplicative_lr,
            LR,
            Lambda(
                "1 if step < {hold} else {gamma}",
                lambda step, hold, gamma: 1 if step < hold else gamma,
                hold=Steps("hold", 0.3),
                gamma=_SLOW_GAMMA,
            ),
            total_steps=LENGTH,
        ),
        "MultiplicativeLR",
        ("lr_lambdas",),
        _multiplicative,
    ),
    ScheduleRow(
        Expression(
            schedules.sequential_lr,
            [_LINEAR_WARMUP, Expression(schedules.exponential_lr, LR, gamma=_SLOW_GAMMA)],
            milestones=[_LINEAR_WARMUP.keywords["total_iters"]],
        ),
        "SequentialLR",
        ("_schedulers", "_milestones"),
        _sequential,
    ),
    ScheduleRow(
        Expression(
            schedules.chained_scheduler,
            [_LINEAR_WARMUP, Expression(schedules.step_lr, LR, step_size=_STEP_SIZE, gamma=_GAMMA)],
        ),
        "ChainedScheduler",
        ("_schedulers",),
        _chained,
    ),
    ScheduleRow(
        Expression(schedules.reduce_lr_on_plateau, LR),
        "ReduceLROnPlateau",
        ("num_bad_epochs", "best"),
        _plateau,
        follows_metric=True,
    ),
)

SCHEDULERS = tuple(row for row in _TABLE if row.class_name is not None)
"""The rows that have a class in torch."""

STEP_SCHEDULES = {row.factory.__name__: row for row in _TABLE if not row.follows_metric}
"""The rows whose rate is a function of the step, by the name of our function."""
