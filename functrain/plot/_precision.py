"""What half precision can hold, and what an average remembers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrain._base import checks
from functrain._base.types import PyTree
from functrain._trees.leaves import flatten
from functrain.plot._drawing import new_axes

_FLOAT16_LARGEST = math.log2(65504)
_FLOAT16_TO_ZERO = -25  # half of the least subnormal
_BFLOAT16_LEAST = -126


def gradient_range(grads: PyTree, *, loss_scale: float = 1.0, ax: Any = None) -> Any:
    """Draw how the sizes of `grads` times `loss_scale` fill the range of float16 and bfloat16.

    Give unscaled gradients from a float32 pass. The legend has the share that each dtype loses.

    >>> ax = gradient_range({"w": jnp.array([1e-9, 1.0])})
    >>> ax.get_legend_handles_labels()[1][-2]
    'float16: 50.0% become 0, 0.0% overflow'
    """
    shift = math.log2(checks.number("loss_scale", loss_scale, above=0))
    edges = np.arange(-300, 300.5, 0.5)
    counts, lost = np.zeros(len(edges) - 1), np.zeros(4)
    for grad in flatten(grads).floating().values():
        sizes = np.abs(np.asarray(grad, np.float32)).ravel()
        logs = np.log2(sizes[np.isfinite(sizes) & (sizes > 0)]) + shift
        counts += np.histogram(logs, len(counts), (edges[0], edges[-1]))[0]
        outside = (
            logs <= _FLOAT16_TO_ZERO,
            logs > _FLOAT16_LARGEST,
            logs < _BFLOAT16_LEAST,
            logs >= 128,
        )
        lost += [np.count_nonzero(mask) for mask in outside]
    if not counts.any():
        raise ValueError("grads has no element that is finite and not 0")
    ax, lost, used = ax or new_axes(), lost / counts.sum(), edges[:-1][counts > 0]
    ax.stairs(
        100 * counts / counts.sum(),
        edges,
        fill=True,
        zorder=3,
        label=f"gradients times {loss_scale:,.10g}",
    )
    ranges = {"float16": (_FLOAT16_TO_ZERO, _FLOAT16_LARGEST), "bfloat16": (_BFLOAT16_LEAST, 128)}
    for (name, span), (under, over), color in zip(
        ranges.items(), lost.reshape(2, 2), ("tab:orange", "grey"), strict=True
    ):
        ax.axvspan(
            *span,
            color=color,
            alpha=0.25 if name == "float16" else 0.1,
            label=f"{name}: {under:.1%} become 0, {over:.1%} overflow",
        )
    ax.set(
        xlabel="log2 of the size",
        ylabel="% of elements",
        xlim=(min(used[0], -30) - 4, max(used[-1], 16) + 4),
    )
    ax.set_ylim(top=1.45 * 100 * counts.max() / counts.sum())
    ax.legend(fontsize="small", loc="upper right")
    return ax


def ema_memory(decays: float | Sequence[float], *, ax: Any = None) -> Any:
    """Draw how far back averages look: the share `1 - decay**n` that the last `n` updates have.

    >>> ema_memory([0.99, 0.9999]).get_legend_handles_labels()[1][0]
    'decay 0.99: half in 69 updates'
    """
    given: Any = decays if isinstance(decays, Sequence) else [decays]
    checked = [float(checks.number("decays", decay, above=0, below=1)) for decay in given]
    ax, updates = ax or new_axes(), np.geomspace(1, 10 / (1 - max(checked)), 400)
    for decay in checked:
        label = f"decay {decay}: half in {math.log(0.5) / math.log(decay):,.0f} updates"
        ax.plot(updates, -np.expm1(updates * math.log(decay)), label=label)
    ax.set(xscale="log", xlabel="last n updates", ylabel="share of the average")
    ax.legend(fontsize="small")
    return ax
