"""What all matplotlib pictures share."""

import weakref
from typing import TYPE_CHECKING, Any

from functrain._core.extras import require

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_LABELS: "weakref.WeakKeyDictionary[Artist, str]" = weakref.WeakKeyDictionary()


def new_axes(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    options = {"figsize": (7, 3.6), "layout": "constrained", **options}
    _, axes = require("matplotlib.pyplot", "plot").subplots(rows, columns, **options)
    return axes


def label_as_text(artist: "Artist", label: str) -> None:
    """Give `artist` a label that `draw_legend` shows just as it is written."""
    artist.set_label(label)
    _LABELS[artist] = label


def draw_legend(ax: "Axes", **options: Any) -> None:
    """matplotlib's own legend leaves out `_hidden`, and reads `$x$` as a formula."""
    usual, _ = ax.get_legend_handles_labels()
    hidden = [line for line in ax.lines if line in _LABELS and line not in usual]
    order = {artist: index for index, artist in enumerate(ax.get_children())}
    handles = sorted([*usual, *hidden], key=lambda artist: order.get(artist, len(order)))
    legend = ax.legend(handles, [" "] * len(handles), fontsize="small", **options)
    for handle, text in zip(handles, legend.get_texts(), strict=True):
        if handle in _LABELS:
            text.set(text=_LABELS[handle], parse_math=False, usetex=False)
        else:
            text.set_text(handle.get_label())
