"""Rates against the step."""

import copy
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functrain._base import checks
from functrain._base.types import Schedule
from functrain._stages.optimizer import as_stage
from functrain._torch_classes.schedulers import STEP_SCHEDULES
from functrain._torch_classes.sliders import STEPS, with_numbers
from functrain.optim import Optimizer
from functrain.plot._drawing import Array, bucket_edges, new_axes, thinned

_EVERY_STEP = 2**25  # beyond it, a schedule is sampled
_TORCH_STEPS = 100_000  # torch takes them one by one


def schedules(
    schedules: Schedule | Sequence[Schedule] | Mapping[str, Schedule] | Optimizer,
    steps: int,
    *,
    log: bool = False,
    scheduler: Any = None,
    ax: Any = None,
) -> Any:
    """Draw schedules, ours or optax's, or those of an optimizer's groups, for `steps` updates.

    A dict gives the labels. A live torch `scheduler` is laid over them, from where it stands and
    for up to 100,000 steps, with each group's difference from the curve of the same number below;
    the scheduler itself is not advanced.

    >>> from functrain import plot, schedules
    >>> plot.schedules({"cosine": schedules.warmup_cosine(1e-3, 100, 1000)}, 1000).get_xlabel()
    'update'
    """
    steps, named = checks.integer("steps", steps, at_least=1), _named(schedules)
    ax = ax or new_axes()
    for label, schedule in named.items():
        few = {"marker": "."} if steps <= 60 else {}
        ax.plot(*_curve(schedule, steps), label=textwrap.fill(label, 60), **few)
    ax.set(xlabel="update", ylabel="rate", yscale="log" if log else "linear")
    if scheduler is not None:
        _overlay(ax, list(named.values()), scheduler, steps)
    ax.legend(fontsize="small")
    return ax


def gallery(*, axes: Any = None) -> Any:
    """Draw every schedule, at a base rate of 1, and return the grid of axes.

    Args:
        axes: The axes to draw on, one for each schedule. If there are fewer, the last schedules
            are left out. By default they are a new grid of four columns.

    >>> gallery()[0, 0].get_legend().get_texts()[0].get_text()
    'warmup_cosine'
    """
    if axes is None:
        rows = math.ceil(len(STEP_SCHEDULES) / 4)
        axes = new_axes(rows, 4, figsize=(11, 1.8 * rows), sharex=True, sharey=True)
        for unused in axes.flat[len(STEP_SCHEDULES) :]:
            unused.set_axis_off()
    for ax, (name, row) in zip(np.ravel(axes), STEP_SCHEDULES.items(), strict=False):
        schedule = with_numbers(row.example, {}).build()
        schedules({name: schedule}, STEPS, ax=ax).label_outer()
        ax.set_ylim(-0.05, 1.35)
        ax.legend(loc="upper center", frameon=False, handlelength=0, fontsize="small")
    return axes


def _named(given: Any) -> dict[str, Schedule]:
    if isinstance(given, Optimizer):
        named = {group or "lr": rate for group, rate in as_stage(given).schedules().items()}
    elif isinstance(given, Mapping):
        named = {str(label): schedule for label, schedule in given.items()}
    else:
        named = {}
        for schedule in given if type(given) in (list, tuple) else [given]:
            label = getattr(schedule, "__qualname__", repr(schedule)).partition(".<locals>")[0]
            named[f"{label} ({len(named) + 1})" if label in named else label] = schedule
    if not named or not all(map(callable, named.values())):
        raise TypeError(
            f"schedules must be schedules, or one of our optimizers, got {given!r:.200}"
        )
    return named


def _curve(schedule: Schedule, steps: int) -> tuple[Array, Array]:
    if steps <= _EVERY_STEP:
        try:
            return thinned(_rates(schedule, np.arange(steps, dtype=np.int32)))
        except TypeError:  # a Python function that JAX cannot trace
            pass
    sampled = np.arange(steps) if steps <= 10_000 else np.minimum(bucket_edges(steps), steps - 1)
    return sampled, _rates_anyhow(schedule, sampled)


def _rates(schedule: Schedule, steps: Array) -> Array:
    # Compiling pays only for long curves; a slider makes a new schedule at every move.
    at = jax.vmap(schedule)
    return np.asarray((jax.jit(at) if len(steps) > 10_000 else at)(steps), np.float64)


def _rates_anyhow(schedule: Schedule, steps: Array) -> Array:
    try:
        return _rates(schedule, steps)
    except TypeError:
        return np.array([float(schedule(int(step))) for step in steps])


def _overlay(ax: Any, ours: list[Schedule], scheduler: Any, steps: int) -> None:
    first, rates = _torch_rates(scheduler, steps)
    below = ax.inset_axes((0, -0.36, 1, 0.3), sharex=ax)
    for index, theirs in enumerate(rates.T):
        label = "PyTorch" + f", group {index}" * (rates.shape[1] > 1)
        at, shown = thinned(theirs)
        ax.plot(first + at, shown, color="black", linestyle=(0, (2, 3)), label=label)
        mine = _rates_anyhow(ours[min(index, len(ours) - 1)], first + np.arange(len(theirs)))
        at, difference = thinned(mine - theirs)
        below.plot(first + at, difference, linewidth=0.8)
    ax.set_xlabel("")
    ax.tick_params(labelbottom=False)
    below.set(xlabel="update", ylabel="minus\nPyTorch's")
    below.yaxis.set_major_formatter("{x:.1g}")
    # The inset shrinks with `ax`, so one pass of the layout leaves its label outside the figure.
    figure = ax.figure.figure
    if engine := figure.get_layout_engine():
        engine.execute(figure)


def _torch_rates(scheduler: Any, steps: int) -> tuple[int, Array]:
    if not hasattr(scheduler, "get_last_lr") or hasattr(scheduler, "patience"):
        raise TypeError(
            f"scheduler must be a torch scheduler that follows the step, got {scheduler!r}"
        )
    optimizer = scheduler.optimizer
    shared = [optimizer.state, *(p for group in optimizer.param_groups for p in group["params"])]
    twin = copy.deepcopy(scheduler, {id(large): large for large in shared})
    first = (
        getattr(twin, "_schedulers", [twin])[0].last_epoch
        if not hasattr(twin, "last_epoch")
        else twin.last_epoch
    )
    end = min(steps, first + _TORCH_STEPS, getattr(twin, "total_steps", steps))
    if end <= first:
        raise ValueError(f"the scheduler stands at step {first}, past the {end} steps to draw")
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its optimizer has not stepped
        for _ in range(first, end):
            rates.append([float(group["lr"]) for group in twin.optimizer.param_groups])
            twin.step()
    return first, np.array(rates)
