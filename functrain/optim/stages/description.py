"""The printed table of an optimizer's groups."""

import math
import textwrap

import jax
import numpy as np

from functrain._core.leaves import Leaves, flatten
from functrain._core.tables import aligned
from functrain._core.types import PyTree
from functrain.optim.stages.stage import Stage, parts

_HEADER = ("group", "rule", "leaves", "elements", "window", "weight_decay", "lr")


def table(stage: Stage, params: PyTree) -> str:
    floating = flatten(params).floating()
    trained = stage.trained(floating)
    rows: list[tuple[tuple[str, ...], Leaves]] = []

    def add(group: str, rule: str, leaves: Leaves, *settings: object) -> None:
        if leaves:
            elements = sum(math.prod(np.shape(leaf)) for leaf in leaves.values())
            cells = (group or "-", rule, str(len(leaves)), f"{elements:,}", *map(_text, settings))
            rows.append((cells, leaves))

    state = jax.eval_shape(lambda values: stage.init(trained.holding(values)), dict(trained))
    for part in parts(stage, state, trained):
        if part.rule is not None:
            rule = part.rule
            lr = rule.options.get("lr", "-")
            decay = rule.options.get("weight_decay", 0.0)
            undecayed = part.stage.undecayed(part.params)
            add(part.group, rule.name, part.params.without(undecayed), part.window, decay, lr)
            add(part.group, rule.name, undecayed, part.window, 0.0, lr)
        else:
            add(part.group, "optax", part.params, part.window, "?", "?")
    add("", "frozen", floating.without(trained), "-", "-", "-")

    header, *texts = aligned([_HEADER, *(cells for cells, _ in rows)])
    lines = [header]
    for text, (_, leaves) in zip(texts, rows, strict=True):
        names = textwrap.wrap(", ".join(leaves), 96, break_long_words=False, break_on_hyphens=False)
        lines.append(text)
        for line in names:
            lines.append(f"    {line}")
    return "\n".join(lines)


def _text(setting: object) -> str:
    if isinstance(setting, float):
        return f"{setting:g}"
    return str(getattr(setting, "__name__", setting))
