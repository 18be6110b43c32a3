"""An example of each schedule, for the gallery, the explorer and `functrain schedule`."""

from functrain import schedules
from functrain.interop.classes.expression import Expression, Lambda
from functrain.plot._sliders import (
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

# The gallery draws them in this order, so a new one goes last.
_CALLS = (
    Expression(
        schedules.warmup_cosine,
        LR,
        warmup_steps=_WARMUP_STEPS,
        total_steps=LENGTH,
        min_ratio=Slider("min_ratio", 0.1),
    ),
    Expression(schedules.linear_warmup, LR, warmup_steps=_WARMUP_STEPS),
    Expression(schedules.linear_warmup_decay, LR, warmup_steps=_WARMUP_STEPS, total_steps=LENGTH),
    Expression(
        schedules.switch,
        Expression(schedules.polynomial_lr, LR, LENGTH),
        mult=Slider("mult", 0.3, least=0.01),
        switch_step=Steps("switch_step", 0.4),
    ),
    Expression(schedules.from_transformers, "inverse_sqrt", LR, _WARMUP_STEPS),
    Expression(schedules.from_timm, "cosine", LR, t_initial=LENGTH, warmup_t=_WARMUP_STEPS),
    Expression(
        schedules.per_epoch,
        Expression(schedules.cosine_annealing_lr, LR, T_max=Count("T_max", 10, 1, 100)),
        steps_per_epoch=Steps("steps_per_epoch", 0.1),
    ),
    Expression(schedules.step_lr, LR, step_size=_STEP_SIZE, gamma=_GAMMA),
    Expression(
        schedules.multi_step_lr,
        LR,
        milestones=Milestones("milestones", (0.5, 0.75)),
        gamma=Slider("gamma", 0.3),
    ),
    Expression(
        schedules.constant_lr,
        LR,
        factor=Slider("factor", 0.3, least=0.01),
        total_iters=Steps("total_iters", 0.3),
    ),
    Expression(
        schedules.linear_lr,
        LR,
        start_factor=Slider("start_factor", 0.1, least=0.01),
        end_factor=Slider("end_factor", 1.0),
        total_iters=Steps("total_iters", 0.4),
    ),
    Expression(schedules.exponential_lr, LR, gamma=_SLOW_GAMMA),
    Expression(
        schedules.polynomial_lr,
        LR,
        total_iters=Steps("total_iters", 1),
        power=Slider("power", 2.0, 0.1, 5, 0.1),
    ),
    Expression(schedules.cosine_annealing_lr, LR, T_max=Steps("T_max", 1), eta_min=_ETA_MIN),
    Expression(
        schedules.cosine_annealing_warm_restarts,
        LR,
        T_0=Steps("T_0", 0.15),
        T_mult=Count("T_mult", 2, 1, 4),
        eta_min=_ETA_MIN,
    ),
    Expression(
        schedules.one_cycle_lr,
        LR,
        total_steps=LENGTH,
        pct_start=Slider("pct_start", 0.3, 0.01, 0.99),
        anneal_strategy=_STRATEGY,
        div_factor=Slider("div_factor", 25, 1, 100, 1),
        final_div_factor=Slider("final_div_factor", 10_000, 100, 10_000, 100),
    ),
    Expression(
        schedules.cyclic_lr,
        Rate("base_lr", 0.1),
        LR,
        step_size_up=Steps("step_size_up", 0.15),
        mode=Choice("mode", ("triangular2", "triangular")),
    ),
    Expression(
        schedules.swa_lr,
        LR,
        swa_lr=Rate("swa_lr", 0.3),
        anneal_epochs=Steps("anneal_epochs", 0.5),
        anneal_strategy=_STRATEGY,
    ),
    Expression(
        schedules.lambda_lr,
        LR,
        Lambda(
            "1 / (1 + step / {half_life})",
            lambda step, half_life: 1 / (1 + step / half_life),
            half_life=Steps("half_life", 0.2),
        ),
    ),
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
    Expression(
        schedules.sequential_lr,
        [_LINEAR_WARMUP, Expression(schedules.exponential_lr, LR, gamma=_SLOW_GAMMA)],
        milestones=[_LINEAR_WARMUP.keywords["total_iters"]],
    ),
    Expression(
        schedules.chained_scheduler,
        [_LINEAR_WARMUP, Expression(schedules.step_lr, LR, step_size=_STEP_SIZE, gamma=_GAMMA)],
    ),
)

SCHEDULES = {call.function.__name__: call for call in _CALLS}
"""Calls with `LR` and `LENGTH` for those of a run, and a slider for each other number."""
