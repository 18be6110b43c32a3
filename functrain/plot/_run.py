"""The course of a run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from functrain._base.types import HostArray
from functrain.plot._drawing import new_axes, thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = {"loss": "loss", "lr": "rate", "grad_norm": "gradient norm", "loss_scale": "loss scale"}


def run(metrics: Sequence[Mapping[str, Any]] | Mapping[str, Any], *, axes: Any = None) -> Any:
    """Draw a trainer's loss, rate, gradient norm and loss scale, with its skipped steps marked.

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
    steps, was_skipped = thinned(np.asarray(columns.get("skipped", []), np.float32))
    axes = np.ravel(axes)
    for ax, key in zip(axes, panels, strict=True):
        _draw_panel(ax, key, columns[key], skipped_steps=steps[was_skipped > 0])
    axes[-1].set_xlabel("step")
    return axes


def _draw_panel(
    ax: "Axes", key: str, curves: ArrayLike | Mapping[str, ArrayLike], skipped_steps: HostArray
) -> None:
    if not isinstance(curves, Mapping):  # only the rates of groups come by name
        curves = {_PANELS[key]: curves}
    for label, column in curves.items():
        values = np.asarray(column, np.float32)
        with_gaps = np.where(np.isfinite(values), values, np.nan)
        ax.plot(*thinned(with_gaps), linewidth=1, label=label)
    if len(skipped_steps):
        along_bottom = ax.get_xaxis_transform()
        ax.vlines(skipped_steps, 0, 0.12, color="tab:red", transform=along_bottom, label="skipped")
    if key == "loss_scale":
        ax.set_yscale("log", base=2)
    elif key != "lr" and np.any(values > 0) and not np.any(values < 0):
        ax.set_yscale("log")
    ax.set_ylabel(_PANELS[key])
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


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
