"""The picture of a comparison of two models: each value's error against its depth."""

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from functrain.parity._models.report import ModelReport

_MOST_TICKS = 20
_LONGEST_NAME = 26
_LARGEST_ERROR = 1e3


def draw(report: "ModelReport", ax: "Axes") -> None:
    _draw_errors(report, ax)
    if report.first is not None:
        label = f"first difference: {report.name or report.layers[report.first].value}"
        ax.axvline(report.first, color="grey", linestyle=":", label=label)
    _name_modules(report, ax)
    ax.set(yscale="log", ylabel="relative error")
    legend = ax.legend(
        fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False
    )
    for text in [*legend.get_texts(), ax.xaxis.label]:
        text.set_parse_math(False)  # a module's name is no formula


def _draw_errors(report: "ModelReport", ax: "Axes") -> None:
    agreeing, differing, gradients, unmatched = {}, {}, {}, []
    for depth, layer in enumerate(report.layers):
        if layer.error is None or not math.isfinite(layer.error):
            unmatched.append(depth)
        elif layer.agrees:
            agreeing[depth] = layer.error
        else:
            differing[depth] = layer.error
        if layer.gradient_error is not None:
            gradients[depth] = layer.gradient_error
    errors = [*agreeing.values(), *differing.values(), *gradients.values()]
    # A log scale has no place for an error of 0.
    lowest = min((error for error in errors if 0 < error < 1), default=1e-8) / 2

    def dots(by_depth: dict[int, float], label: str, **style: Any) -> None:
        shown = []
        for error in by_depth.values():
            shown.append(max(error, lowest) if error < _LARGEST_ERROR else _LARGEST_ERROR)
        if shown:
            ax.plot(list(by_depth), shown, label=label, linestyle="", **style)

    tolerances = [layer.tolerance or math.nan for layer in report.layers]
    ax.plot(tolerances, color="black", linewidth=0.8, label="tolerance of the values")
    dots(agreeing, "values that agree", color="C0", marker=".")
    dots(differing, "values that differ", color="C3", marker=".")
    dots(gradients, "gradients", color="C2", marker="x", markersize=4)
    if unmatched:
        ax.set_ymargin(0.15)
        ax.plot(
            unmatched,
            [0.96] * len(unmatched),
            "^",
            color="grey",
            markersize=4,
            transform=ax.get_xaxis_transform(),
            label="no JAX value is near",
        )


def _name_modules(report: "ModelReport", ax: "Axes") -> None:
    """Ticks at some of the modules, with the faulty one among them."""
    layers = report.layers
    every = math.ceil(len(layers) / _MOST_TICKS) or 1
    ticks = range((report.first or 0) % every, len(layers), every)
    parent = _common_parent([layer.name for layer in layers if layer.name])
    names = []
    for depth in ticks:
        name = layers[depth].name.removeprefix(f"{parent}.") or layers[depth].value
        if len(name) > _LONGEST_NAME:
            name = f"…{name[1 - _LONGEST_NAME :]}"
        names.append(name)
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "size": "x-small"}
    ax.set_xticks(ticks, names, minor=False, parse_math=False, **style)
    ax.set_xlabel(
        f"torch's modules in {parent}, in order" if parent else "torch's modules, in order"
    )


def _common_parent(names: list[str]) -> str:
    parent = names[0].rpartition(".")[0] if names else ""
    while parent and not all(name.startswith(f"{parent}.") for name in names):
        parent = parent.rpartition(".")[0]
    return parent
