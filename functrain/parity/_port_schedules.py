"""A live torch scheduler, as one of our schedules."""

import functools
import inspect
from typing import Any

from functrain.interop._optimizer_parts import plain
from functrain.parity._expression import Expression, Table
from functrain.parity._torch_optimizers import unwrapped

# Schedulers that keep each of their arguments under its own name.
_PLAIN = {
    "StepLR": "step_lr",
    "ExponentialLR": "exponential_lr",
    "ConstantLR": "constant_lr",
    "LinearLR": "linear_lr",
    "PolynomialLR": "polynomial_lr",
    "CosineAnnealingLR": "cosine_annealing_lr",
    "CosineAnnealingWarmRestarts": "cosine_annealing_warm_restarts",
}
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


def schedule_for(scheduler: Any, optimizer: Any, index: int, total_steps: int | None) -> Expression:
    kind, group = type(scheduler).__name__, optimizer.param_groups[index]
    if not type(scheduler).__module__.startswith("torch.optim"):
        raise ValueError(
            f"cannot port {kind}: it is not torch's own, and a subclass may do anything"
        )
    if kind == "ReduceLROnPlateau":
        raise ValueError(
            "cannot port ReduceLROnPlateau: it follows a metric. See schedules.reduce_lr_on_plateau"
        )
    if unwrapped(scheduler.optimizer) is not optimizer:
        raise ValueError(f"the {kind} belongs to another optimizer")
    if kind in ("SequentialLR", "ChainedScheduler"):
        inner = [schedule_for(one, optimizer, index, total_steps) for one in scheduler._schedulers]
        if kind == "ChainedScheduler":
            return Expression("schedules.chained_scheduler", inner)
        for later in scheduler._schedulers[1:]:
            if (name := type(later).__name__) in (
                "MultiplicativeLR",
                "SWALR",
                "ChainedScheduler",
                "SequentialLR",
            ):
                raise ValueError(
                    f"cannot port a {name} after a milestone, where torch does not restart it"
                )
        return Expression("schedules.sequential_lr", inner, list(scheduler._milestones))

    lr = plain(scheduler.base_lrs[index])
    if kind in _PLAIN:
        call = Expression(f"schedules.{_PLAIN[kind]}", lr)
        keys = list(inspect.signature(call.function).parameters)[1:]
        return call.having(**{key: getattr(scheduler, key) for key in keys})
    if kind == "MultiStepLR":
        return Expression(
            "schedules.multi_step_lr", lr, sorted(scheduler.milestones.elements()), scheduler.gamma
        )
    if kind == "SWALR":
        return Expression(
            "schedules.swa_lr",
            lr,
            group["swa_lr"],
            scheduler.anneal_epochs,
            scheduler._anneal_strategy,
        )
    if kind == "LambdaLR":
        function = scheduler.lr_lambdas[index]
        known = _from_transformers(function, lr)
        return known or Expression(
            "schedules.lambda_lr",
            lr,
            _table(kind, function, 0, total_steps),
            total_steps=total_steps,
        )
    if kind == "MultiplicativeLR":
        table = _table(kind, scheduler.lr_lambdas[index], 1, total_steps)
        return Expression("schedules.multiplicative_lr", lr, table, total_steps=total_steps)
    if kind not in ("OneCycleLR", "CyclicLR"):
        raise ValueError(f"cannot port {kind}")
    momentum = {"cycle_momentum": False}
    if scheduler.cycle_momentum:
        momentum = {key: group[key] for key in ("base_momentum", "max_momentum")}
    if kind == "OneCycleLR":
        return _one_cycle(scheduler, group).having(**momentum)
    return _cyclic(scheduler, lr, index, total_steps).having(**momentum)


def _one_cycle(scheduler: Any, group: Any) -> Expression:
    phases, total = scheduler._schedule_phases, scheduler.total_steps
    return Expression(
        "schedules.one_cycle_lr",
        group["max_lr"],
        total,
        pct_start=_tidy((phases[0]["end_step"] + 1) / total),
        anneal_strategy=scheduler._anneal_func_type,
        div_factor=_tidy(group["max_lr"] / group["initial_lr"]),
        final_div_factor=_tidy(group["initial_lr"] / group["min_lr"]),
        three_phase=len(phases) == 3,
    )


def _cyclic(scheduler: Any, lr: float, index: int, total_steps: int | None) -> Expression:
    up = _tidy(scheduler.step_ratio * scheduler.total_size)
    call = Expression(
        "schedules.cyclic_lr", lr, scheduler.max_lrs[index], up, scheduler.total_size - up
    )
    if scheduler._scale_fn_custom is None:
        return call.having(mode=scheduler.mode, gamma=scheduler.gamma)
    first = int(scheduler.scale_mode == "cycle")
    table = _table("CyclicLR", scheduler._scale_fn_custom, first, total_steps)
    return call.having(scale_fn=table, scale_mode=scheduler.scale_mode, total_steps=total_steps)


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
    return Expression("schedules.from_transformers", name, lr, **keywords) if name else None


def _table(kind: str, function: Any, first: int, total_steps: int | None) -> Table:
    if total_steps is None:
        raise ValueError(
            f"cannot port the Python function of {kind} without total_steps, to tabulate it"
        )
    return Table([1.0] * first + [float(function(step)) for step in range(first, total_steps + 1)])


def _tidy(value: float) -> float:
    """An argument that was worked back from a product, without the last bit's noise."""
    return float(f"{value:.13g}")
