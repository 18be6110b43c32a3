"""What half precision can hold, and what an average remembers."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from functrain._base import checks
from functrain._base.types import PyTree
from functrain._trees.leaves import flatten
from functrain.plot._drawing import new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FLOAT16_LARGEST = math.log2(65504)
_FLOAT16_TO_ZERO = -25  # half of the least subnormal
_BFLOAT16_LEAST = -126
_BFLOAT16_OVERFLOW = 128


def gradient_range(grads: PyTree, *, loss_scale: float = 1.0, ax: "Axes | None" = None) -> "Axes":
    """Draw how the sizes of `grads` times `loss_scale` fill the range of float16 and bfloat16.

    The legend has the share that each dtype loses.

    Args:
        grads: A tree of unscaled gradients from a float32 pass.
        loss_scale: The scale to try.
        ax: The matplotlib axes to draw on. By default they are those of a new figure.

    >>> ax = gradient_range({"w": jnp.array([1e-9, 1.0])})
    >>> ax.get_legend_handles_labels()[1][-2]
    'float16: 50.0% become 0, 0.0% overflow'
    """
    shift = math.log2(checks.number("loss_scale", loss_scale, above=0))
    edges = np.arange(-300, 300.5, 0.5)
    counts = np.zeros(len(edges) - 1)
    underflows = {"float16": 0, "bfloat16": 0}
    overflows = {"float16": 0, "bfloat16": 0}
    for grad in flatten(grads).floating().values():
        sizes = np.abs(np.asarray(grad, np.float32)).ravel()
        logs = np.log2(sizes[np.isfinite(sizes) & (sizes > 0)]) + shift
        counts += np.histogram(logs, len(counts), (edges[0], edges[-1]))[0]
        underflows["float16"] += int(np.count_nonzero(logs <= _FLOAT16_TO_ZERO))
        overflows["float16"] += int(np.count_nonzero(logs > _FLOAT16_LARGEST))
        underflows["bfloat16"] += int(np.count_nonzero(logs < _BFLOAT16_LEAST))
        overflows["bfloat16"] += int(np.count_nonzero(logs >= _BFLOAT16_OVERFLOW))
    total = counts.sum()
    if total == 0:
        raise ValueError("grads has no element that is finite and not 0")

    def legend(dtype: str) -> str:
        under, over = underflows[dtype] / total, overflows[dtype] / total
        return f"{dtype}: {under:.1%} become 0, {over:.1%} overflow"

    if ax is None:
        ax = new_axes()
    percents = 100 * counts / total
    ax.stairs(percents, edges, fill=True, zorder=3, label=f"gradients times {loss_scale:,.10g}")
    ax.axvspan(
        _FLOAT16_TO_ZERO, _FLOAT16_LARGEST, color="tab:orange", alpha=0.25, label=legend("float16")
    )
    ax.axvspan(
        _BFLOAT16_LEAST, _BFLOAT16_OVERFLOW, color="grey", alpha=0.1, label=legend("bfloat16")
    )
    ax.set(xlabel="log2 of the size", ylabel="% of elements")
    occupied = edges[:-1][counts > 0]
    ax.set_xlim(min(occupied[0], -30) - 4, max(occupied[-1], 16) + 4)
    ax.set_ylim(top=1.45 * percents.max())
    ax.legend(fontsize="small", loc="upper right")
    return ax


def ema_memory(decays: float | Sequence[float], *, ax: "Axes | None" = None) -> "Axes":
    """Draw how far back averages look: the share `1 - decay**n` that the last `n` updates have.

    Args:
        decays: One decay or several, each above 0 and below 1.
        ax: The matplotlib axes to draw on. By default they are those of a new figure.

    >>> ema_memory([0.99, 0.9999]).get_legend_handles_labels()[1][0]
    'decay 0.99: half in 69 updates'
    """
    if not isinstance(decays, Sequence):
        decays = [decays]
    checked = [float(checks.number("decays", decay, above=0, below=1)) for decay in decays]
    if ax is None:
        ax = new_axes()
    updates = np.geomspace(1, 10 / (1 - max(checked)), 400)
    for decay in checked:
        label = f"decay {decay}: half in {math.log(0.5) / math.log(decay):,.0f} updates"
        ax.plot(updates, -np.expm1(updates * math.log(decay)), label=label)
    ax.set(xscale="log", xlabel="last n updates", ylabel="share of the average")
    ax.legend(fontsize="small")
    return ax
