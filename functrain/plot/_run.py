"""The course of a run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from functrain._core.types import HostArray
from functrain.plot._curves import thinned
from functrain.plot._drawing import draw_legend, label_as_text, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = {"loss": "loss", "lr": "rate", "grad_norm": "gradient norm", "loss_scale": "loss scale"}


def run(metrics: Sequence[Mapping[str, Any]] | Mapping[str, Any], *, axes: Any = None) -> Any:
    """Draw a trainer's loss, rate, gradient norm and loss scale, with its skipped steps marked.

    Each NaN or inf gets a cross at the top of its panel, and the legend counts them.

    Args:
        metrics: A list with each step's metrics, or one dict of arrays, as `jax.lax.scan` returns.
        axes: The matplotlib axes to draw on, one for each of the four that the metrics have. By
            default they are those of a new figure.

    >>> axes = run([{"loss": 1.0, "skipped": False}, {"loss": 0.5, "skipped": True}])
    >>> [ax.get_ylabel() for ax in axes]
    ['loss']
    """
    columns = _columns(metrics)
    panels = [key for key in _PANELS if key in columns]
    if not panels:
        raise ValueError(f"metrics must have some of {', '.join(_PANELS)}, got {list(columns)}")
    if axes is None:
        axes = new_axes(len(panels), figsize=(8, 0.8 + 1.5 * len(panels)), sharex=True)
    if np.size(axes) != len(panels):
        raise ValueError(
            f"axes must be {len(panels)}, one for each of {panels}; got {np.size(axes)}"
        )
    skipped_steps = _steps_to_mark(np.asarray(columns.get("skipped", []), bool))
    axes = np.ravel(axes)
    for ax, key in zip(axes, panels, strict=True):
        _draw_panel(ax, key, columns[key], skipped_steps)
    axes[-1].set_xlabel("step")
    return axes


def _draw_panel(
    ax: "Axes", key: str, curves: ArrayLike | Mapping[str, ArrayLike], skipped_steps: HostArray
) -> None:
    if not isinstance(curves, Mapping):  # only the rates of groups come by name
        curves = {_PANELS[key]: curves}
    columns = {str(label): np.asarray(column, np.float64) for label, column in curves.items()}
    for label, values in columns.items():
        if values.ndim != 1:
            raise ValueError(f"{key} must have one number for each step, got shape {values.shape}")
        _draw_curve(ax, label, values)
    if len(skipped_steps):
        along_bottom = ax.get_xaxis_transform()
        ax.vlines(skipped_steps, 0, 0.12, color="tab:red", transform=along_bottom, label="skipped")
    values = np.concatenate(list(columns.values()))
    finite = values[np.isfinite(values)]
    if key == "loss_scale" and np.any(finite > 0):
        ax.set_yscale("log", base=2)
    elif key != "lr" and len(finite) and np.all(finite > 0):  # a log scale would hide a 0
        ax.set_yscale("log")
    ax.set_ylabel(_PANELS[key])
    draw_legend(ax, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_curve(ax: "Axes", label: str, values: HostArray) -> None:
    is_finite = np.isfinite(values)
    steps, shown = thinned(np.where(is_finite, values, np.nan))
    # A value between two gaps is part of no line.
    is_gap = np.isnan(np.pad(shown, 1, constant_values=np.nan))
    is_alone = is_gap[:-2] & ~is_gap[1:-1] & is_gap[2:]
    dots = {"marker": ".", "markevery": is_alone} if is_alone.any() else {}
    (line,) = ax.plot(steps, shown, linewidth=1, **dots)
    label_as_text(line, label)
    if is_finite.all():
        return
    marked = _steps_to_mark(~is_finite)
    count, first = np.count_nonzero(~is_finite), np.argmin(is_finite)
    ax.set_ymargin(0.15)  # room for the crosses
    ax.update_datalim([(0, 1), (len(values) - 1, 1)], updatey=False)
    ax.plot(
        marked,
        np.full(len(marked), 0.95),
        "x",
        color="black",
        markersize=4,
        transform=ax.get_xaxis_transform(),
        label=f"{count:,} NaN or inf,\nfirst at step {first:,}",
    )


def _steps_to_mark(flags: HostArray) -> HostArray:
    steps, is_set = thinned(flags.astype(np.float32))
    marked: HostArray = steps[is_set > 0]
    return marked


def _columns(metrics: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> dict[str, Any]:
    """Each metric's values over all steps."""
    if isinstance(metrics, Mapping):
        return dict(metrics)
    if len(metrics) == 0:
        raise ValueError("metrics is empty")
    rows = []
    for of_step in metrics:
        rows.append({key: of_step[key] for key in (*_PANELS, "skipped") if key in of_step})
    return dict(jax.tree.map(lambda *values: np.array(values), *rows))
