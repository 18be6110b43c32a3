"""Rates against the step."""

import copy
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from functrain._base import checks
from functrain._base.types import HostArray, Schedule
from functrain._stages.optimizer import as_stage
from functrain._torch_classes.schedulers import STEP_SCHEDULES
from functrain._torch_classes.sliders import STEPS, with_numbers
from functrain.optim import Optimizer
from functrain.plot._drawing import bucket_edges, new_axes, thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from torch.optim.lr_scheduler import LRScheduler

_EVERY_STEP = 2**25  # beyond it, a schedule is sampled
_TORCH_STEPS = 100_000  # torch takes them one by one


def schedules(
    schedules: Schedule | Sequence[Schedule] | Mapping[str, Schedule] | Optimizer,
    steps: int,
    *,
    log: bool = False,
    scheduler: "LRScheduler | None" = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw schedules, ours or optax's, or those of an optimizer's groups, for `steps` updates.

    Args:
        schedules: One schedule, a list of them, a dict of them by label, or one of our optimizers.
        steps: How many updates to draw.
        log: Whether to draw the rate on a log scale.
        scheduler: A live torch scheduler to lay over them, from where it stands and for up to
            100,000 steps. Each group's difference from the curve of the same number is drawn below.
            The scheduler itself is not advanced.
        ax: The matplotlib axes to draw on. By default they are those of a new figure.

    >>> from functrain import plot, schedules
    >>> plot.schedules({"cosine": schedules.warmup_cosine(1e-3, 100, 1000)}, 1000).get_xlabel()
    'update'
    """
    steps = checks.integer("steps", steps, at_least=1)
    named = _by_label(schedules)
    if ax is None:
        ax = new_axes()
    marker = "." if steps <= 60 else None
    for label, schedule in named.items():
        ax.plot(*_curve(schedule, steps), label=textwrap.fill(label, 60), marker=marker)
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


def _by_label(given: Any) -> dict[str, Schedule]:
    if isinstance(given, Optimizer):
        named = {group or "lr": rate for group, rate in as_stage(given).schedules().items()}
    elif isinstance(given, Mapping):
        named = {str(label): schedule for label, schedule in given.items()}
    else:
        named = {}
        listed = given if type(given) in (list, tuple) else [given]
        for schedule in listed:
            label = getattr(schedule, "__qualname__", repr(schedule)).partition(".<locals>")[0]
            if label in named:
                label = f"{label} ({len(named) + 1})"
            named[label] = schedule
    if not named or not all(map(callable, named.values())):
        raise TypeError(
            f"schedules must be schedules, or one of our optimizers, got {given!r:.200}"
        )
    return named


def _curve(schedule: Schedule, steps: int) -> tuple[HostArray, HostArray]:
    if steps <= _EVERY_STEP:
        try:
            return thinned(_rates(schedule, np.arange(steps, dtype=np.int32)))
        except TypeError:  # a Python function that JAX cannot trace
            pass
    if steps <= 10_000:
        sampled = np.arange(steps)
    else:
        sampled = np.minimum(bucket_edges(steps), steps - 1)
    return sampled, _rates_traced_or_not(schedule, sampled)


def _rates(schedule: Schedule, steps: HostArray) -> HostArray:
    # Compiling pays only for long curves; a slider makes a new schedule at every move.
    at_each = jax.vmap(schedule)
    if len(steps) > 10_000:
        at_each = jax.jit(at_each)
    return np.asarray(at_each(steps), np.float64)


def _rates_traced_or_not(schedule: Schedule, steps: HostArray) -> HostArray:
    try:
        return _rates(schedule, steps)
    except TypeError:
        return np.array([float(schedule(int(step))) for step in steps])


def _overlay(ax: "Axes", ours: list[Schedule], scheduler: "LRScheduler", steps: int) -> None:
    first, rates = _torch_rates(scheduler, steps)
    below = ax.inset_axes((0, -0.36, 1, 0.3), sharex=ax)
    for index, theirs in enumerate(rates.T):
        label = f"PyTorch, group {index}" if rates.shape[1] > 1 else "PyTorch"
        at, values = thinned(theirs)
        ax.plot(first + at, values, color="black", linestyle=(0, (2, 3)), label=label)
        mine = _rates_traced_or_not(ours[min(index, len(ours) - 1)], first + np.arange(len(theirs)))
        at, difference = thinned(mine - theirs)
        below.plot(first + at, difference, linewidth=0.8)
    ax.set_xlabel("")
    ax.tick_params(labelbottom=False)
    below.set(xlabel="update", ylabel="minus\nPyTorch's")
    below.yaxis.set_major_formatter("{x:.1g}")
    # The inset shrinks with `ax`, so one pass of the layout leaves its label outside the figure.
    figure = ax.figure.figure
    engine = figure.get_layout_engine()
    if engine is not None:
        engine.execute(figure)


def _torch_rates(scheduler: "LRScheduler", steps: int) -> tuple[int, HostArray]:
    if not hasattr(scheduler, "get_last_lr") or hasattr(scheduler, "patience"):
        raise TypeError(
            f"scheduler must be a torch scheduler that follows the step, got {scheduler!r}"
        )
    optimizer = scheduler.optimizer
    shared = [optimizer.state]  # the copy needs no weights or moments of its own
    for group in optimizer.param_groups:
        shared.extend(group["params"])
    copied = copy.deepcopy(scheduler, {id(large): large for large in shared})
    if hasattr(copied, "last_epoch"):
        first = copied.last_epoch
    else:  # a ChainedScheduler
        first = copied._schedulers[0].last_epoch
    end = min(steps, first + _TORCH_STEPS, getattr(copied, "total_steps", steps))
    if end <= first:
        raise ValueError(f"the scheduler stands at step {first}, past the {end} steps to draw")
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its optimizer has not stepped
        for _ in range(first, end):
            rates.append([float(group["lr"]) for group in copied.optimizer.param_groups])
            copied.step()
    return first, np.array(rates)
