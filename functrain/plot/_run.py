"""The course of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functrain.plot._drawing import Array, new_axes, thinned

_PANELS = {"loss": "loss", "lr": "rate", "grad_norm": "gradient norm", "loss_scale": "loss scale"}


def run(metrics: Sequence[Mapping[str, Any]] | Mapping[str, Any], *, axes: Any = None) -> Any:
    """Draw a trainer's loss, rate, gradient norm and loss scale, with its skipped steps marked.

    `metrics` is a list with each step's metrics, or one dict of arrays, as `jax.lax.scan` returns.
    There is one of `axes` for each of the four that the metrics have.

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
    marked, was_skipped = thinned(np.asarray(columns.get("skipped", []), np.float32))
    axes = np.ravel(axes)
    for ax, key in zip(axes, panels, strict=True):
        curves = columns[key] if isinstance(columns[key], Mapping) else {_PANELS[key]: columns[key]}
        for label, column in curves.items():
            values: Array = np.asarray(column, np.float32)
            ax.plot(
                *thinned(np.where(np.isfinite(values), values, np.nan)), linewidth=1, label=label
            )
        if was_skipped.any():
            marks = {"color": "tab:red", "transform": ax.get_xaxis_transform(), "label": "skipped"}
            ax.vlines(marked[was_skipped > 0], 0, 0.12, **marks)
        if key == "loss_scale":
            ax.set_yscale("log", base=2)
        elif key != "lr" and np.any(values > 0) and not np.any(values < 0):
            ax.set_yscale("log")
        ax.set_ylabel(_PANELS[key])
        ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes[-1].set_xlabel("step")
    return axes


def _columns(metrics: Any) -> dict[str, Any]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    if not len(metrics):
        raise ValueError("metrics is empty")
    rows = [{key: row[key] for key in (*_PANELS, "skipped") if key in row} for row in metrics]
    return dict(jax.tree.map(lambda *values: np.array(values), *rows))
