"""Rates against the step."""

import copy
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from functrain._core import checks
from functrain._core.types import HostArray, Schedule
from functrain.optim import Optimizer
from functrain.optim.stages.optimizer import as_stage
from functrain.plot._curves import points_of, rates_at, thinned
from functrain.plot._difference import ROUNDING, in_words
from functrain.plot._drawing import draw_legend, label_as_text, new_axes
from functrain.plot._sliders import RunScale, call_for
from functrain.plot.examples import SCHEDULES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from torch.optim.lr_scheduler import LRScheduler

_GALLERY_RUN = RunScale(length=1000, lr=1.0)
_LEAST_SPAN = 0.01  # of the rate: on a finer axis, rounding looks like a difference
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
            100,000 steps. Each group's difference from the curve of the same number is drawn below,
            with the largest one in words. The scheduler itself is not advanced.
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
        points = points_of(schedule, 0, steps)
        (line,) = ax.plot(points.steps, points.values, marker=marker)
        label_as_text(line, textwrap.fill(label, 60))
    ax.set(xlabel="update", ylabel="rate", yscale="log" if log else "linear")
    if scheduler is not None:
        _overlay(ax, list(named.values()), scheduler, steps)
    _widen_if_flat(ax)
    draw_legend(ax)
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
        rows = math.ceil(len(SCHEDULES) / 4)
        axes = new_axes(rows, 4, figsize=(11, 1.8 * rows), sharex=True, sharey=True)
        for unused in axes.flat[len(SCHEDULES) :]:
            unused.set_axis_off()
    for ax, (name, call) in zip(np.ravel(axes), SCHEDULES.items(), strict=False):
        schedule = call_for(call, _GALLERY_RUN).build()
        schedules({name: schedule}, _GALLERY_RUN.length, ax=ax).label_outer()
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


def _widen_if_flat(ax: "Axes") -> None:
    low, high = ax.dataLim.intervaly
    if ax.get_autoscaley_on() and 0 <= high - low < _LEAST_SPAN * high:
        ax.update_datalim([(0, high * (1 - _LEAST_SPAN)), (0, high * (1 + _LEAST_SPAN))])
        ax.autoscale_view()


def _overlay(ax: "Axes", ours: list[Schedule], scheduler: "LRScheduler", steps: int) -> None:
    first, rates = _torch_rates(scheduler, steps)
    below = ax.inset_axes((0, -0.36, 1, 0.3), sharex=ax)
    compared = []
    for index, theirs in enumerate(rates.T):
        label = f"PyTorch, group {index}" if rates.shape[1] > 1 else "PyTorch"
        at, values = thinned(theirs)
        ax.plot(first + at, values, color="black", linestyle=(0, (2, 3)), label=label)
        mine = rates_at(ours[min(index, len(ours) - 1)], first + np.arange(len(theirs)))
        at, difference = thinned(mine - theirs)
        below.plot(first + at, difference, linewidth=0.8)
        compared.append((mine, theirs))
    mine, theirs = max(compared, key=lambda pair: np.abs(pair[0] - pair[1]).max())
    verdict = f"Steps {first:,} to {first + len(rates) - 1:,}. {in_words(mine, theirs, first)}"
    # On an axis of its own size, rounding would fill the strip.
    reach = 20 * ROUNDING * np.abs(rates).max()
    below.update_datalim([(first, -reach), (first, reach)])
    below.autoscale_view()
    ax.set_xlabel("")
    ax.tick_params(labelbottom=False)
    below.set(xlabel="update", ylabel="minus\nPyTorch's")
    below.annotate(
        textwrap.fill(verdict, 85),
        (0.5, 0),
        xycoords=below.xaxis.label,
        xytext=(0, -4),
        textcoords="offset points",
        horizontalalignment="center",
        verticalalignment="top",
        fontsize="small",
    )
    below.yaxis.set_major_formatter("{x:.2g}")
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
