"""What half precision can hold, and what an average remembers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from functrain._core import checks
from functrain._core.leaves import flatten
from functrain._core.types import PyTree
from functrain.plot._drawing import draw_legend, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The largest size that becomes 0, and the least that becomes inf.
# XLA flushes bfloat16's subnormals to 0.
_LIMITS = {
    "float16": (2.0**-25, 65520.0),
    "bfloat16": (math.nextafter(2.0**-126, 0), 2.0**128 - 2.0**119),
}
_CHUNK = 2**22


def gradient_range(grads: PyTree, *, loss_scale: float = 1.0, ax: "Axes | None" = None) -> "Axes":
    """Draw how the sizes of `grads` times `loss_scale` fill the range of float16 and bfloat16.

    The legend has the share that each dtype loses, of the elements that are not 0. An inf counts as
    an overflow.

    Args:
        grads: A tree of unscaled gradients from a float32 pass.
        loss_scale: The scale to try.
        ax: The matplotlib axes to draw on. By default they are those of a new figure.

    >>> ax = gradient_range({"w": jnp.array([1e-9, 1.0])})
    >>> ax.get_legend_handles_labels()[1][-2]
    'float16: 50.0% become 0, 0.0% overflow'
    """
    scale = float(checks.number("loss_scale", loss_scale, above=0))
    edges = np.arange(-300, 300.5, 0.5)
    counts = np.zeros(len(edges) - 1)
    underflows, overflows = Counter[str](), Counter[str]()
    total = nans = infinities = 0
    for grad in flatten(grads).floating().values():
        elements = np.asarray(grad).ravel()
        for start in range(0, elements.size, _CHUNK):
            sizes = np.abs(elements[start : start + _CHUNK].astype(np.float64))
            sizes = sizes[sizes != 0] * scale
            total += sizes.size
            nans += int(np.isnan(sizes).sum())
            infinities += int(np.isinf(sizes).sum())
            logs = np.log2(np.clip(sizes[np.isfinite(sizes)], 2 ** edges[0], 2 ** edges[-1]))
            counts += np.histogram(logs, len(counts), (edges[0], edges[-1]))[0]
            for dtype, (to_zero, to_infinity) in _LIMITS.items():
                underflows[dtype] += int(np.count_nonzero(sizes <= to_zero))
                overflows[dtype] += int(np.count_nonzero(sizes >= to_infinity))
    if total == 0:
        raise ValueError("grads has no element that is finite and not 0")

    def legend(dtype: str) -> str:
        under, over = _share(underflows[dtype], total), _share(overflows[dtype], total)
        return f"{dtype}: {under} become 0, {over} overflow"

    label = f"gradients times {scale:,.10g}"
    if nans or infinities:
        label += f", with {infinities:,} inf and {nans:,} NaN not drawn"
    if ax is None:
        ax = new_axes()
    percents = 100 * counts / total
    ax.stairs(percents, edges, fill=True, zorder=3, label=label)
    ax.axvspan(*np.log2(_LIMITS["float16"]), color="C1", alpha=0.25, label=legend("float16"))
    ax.axvspan(*np.log2(_LIMITS["bfloat16"]), color="grey", alpha=0.1, label=legend("bfloat16"))
    ax.set(xlabel="log2 of the size", ylabel="% of elements")
    occupied = edges[:-1][counts > 0]
    ax.set_xlim(occupied.min(initial=-30) - 4, occupied.max(initial=16) + 4)
    ax.set_ylim(0, 1.45 * percents.max() or 1)
    draw_legend(ax, loc="upper right")
    return ax


def _share(count: int, total: int) -> str:
    """One overflow among millions skips the step, so it must not read as 0.0%."""
    if 0 < count < total / 1000:
        return f"{count:,} of {total:,}"
    return f"{count / total:.1%}"


def ema_memory(decays: ArrayLike | Sequence[float], *, ax: "Axes | None" = None) -> "Axes":
    """Draw how far back averages look: the share `1 - decay**n` that the last `n` updates have.

    Args:
        decays: One decay, or a list or an array of them, each above 0 and below 1.
        ax: The matplotlib axes to draw on. By default they are those of a new figure.

    >>> ema_memory([0.99, 0.9999]).get_legend_handles_labels()[1][0]
    'decay 0.99: half in 69 updates'
    """
    listed = np.ravel(decays)
    if not len(listed):
        raise ValueError("decays is empty")
    for decay in listed.tolist():
        checks.number("decays", decay, above=0, below=1)
    if ax is None:
        ax = new_axes()
    updates = np.geomspace(1, 10 / (1 - float(listed.max())), 400)
    for decay in listed:
        half = max(round(math.log(0.5) / math.log(decay)), 1)
        label = f"decay {decay!s}: half in {half:,} update{'s' * (half != 1)}"
        ax.plot(updates, -np.expm1(updates * math.log(decay)), label=label)
    ax.set(xscale="log", xlabel="last n updates", ylabel="share of the average")
    draw_legend(ax)
    return ax
