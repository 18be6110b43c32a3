"""A JAX side under torch's names and layouts, and back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from functrain._base.types import PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.layouts import Layout
from functrain._mapping.translation import Translation
from functrain._trees.leaves import refuse
from functrain.parity._trace import Step, Trace


def placeholders(trace: Trace) -> dict[str, Any]:
    return {name: np.broadcast_to(np.float32(0), shape) for name, shape in trace.shapes.items()}


class Names:
    """Pairs each leaf of a JAX tree with one of torch's. Without a tree, every name stays."""

    def __init__(self, like: PyTree, mapping: NameMapping | None, torch_side: Trace | None) -> None:
        self._to_torch: dict[str, tuple[str, Layout]] = {}
        if like is None:
            return
        translation = Translation(like, mapping)
        shapes = None if torch_side is None else torch_side.shapes
        problems = []
        for ours, link in translation.links.items():
            name = next((n for n in link.names if shapes is None or n in shapes), None)
            if name is None:
                problems.append(translation.only_ours(ours))
                continue
            if shapes is not None and shapes[name] != (found := translation.torch_shape(ours)):
                problems.append(f"{name!r} has shape {shapes[name]} in torch and {found} here")
            self._to_torch[ours] = name, link.layout
        problems += [
            f"only in torch: {name!r}"
            for name in shapes or ()
            if not (translation.is_known(name) or translation.mapping.ignores(name))
        ]
        refuse("the two sides have different parameters; see interop's mapping", problems)

    def to_torch(self, step: Step) -> Step:
        if not self._to_torch:
            return step
        return _moved(
            step, {ours: (n, layout.to_torch) for ours, (n, layout) in self._to_torch.items()}
        )

    def to_ours(self, step: Step) -> Step:
        if not self._to_torch:
            return step
        return _moved(
            step, {n: (ours, layout.from_torch) for ours, (n, layout) in self._to_torch.items()}
        )


def _moved(step: Step, moves: Mapping[str, tuple[str, Callable[[Any], Any]]]) -> Step:
    def moved(value: Any, move: Callable[[Any], Any]) -> Any:
        if isinstance(value, dict):
            return {field: moved(item, move) for field, item in value.items()}
        return move(value) if isinstance(value, np.ndarray) and value.ndim else value

    return replace(
        step,
        **{  # type: ignore[arg-type]
            key: {moves[n][0]: moved(x, moves[n][1]) for n, x in values.items() if n in moves}
            for key, values in vars(step).items()
            if isinstance(values, dict)
        },
    )
