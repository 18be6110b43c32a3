"""Where a saved `param_group` and our optimizer's options differ."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from functrain._core.leaves import quoted
from functrain._core.selectors import listed
from functrain._core.tensors import plain
from functrain._mapping.translation import Translation
from functrain.interop._optimizer_parts import StateDict
from functrain.interop._saved_parameters import SavedParameter
from functrain.interop.classes.groups import unknown_keys
from functrain.interop.clock import gives_rate
from functrain.optim.stages.stage import Part


def disagreements(
    part: Part, entries: Mapping[str, SavedParameter], translation: Translation
) -> list[str]:
    leaves_by_text: dict[str, list[str]] = {}
    texts: dict[tuple[int, int], list[str]] = {}  # most leaves share their options and their group
    for name, options in part.options_by_leaf().items():
        for tensor in translation.tensors_of(name):
            entry = entries[tensor]
            key = id(options), id(entry.group)
            if key not in texts:
                texts[key] = list(_differences(part, options, entry))
            for text in texts[key]:
                leaves_by_text.setdefault(text, []).append(name)
    notes = []
    for text, names in leaves_by_text.items():
        notes.append(f"{text}, for {listed([*map(quoted, dict.fromkeys(names))], 1)}")
    return notes


def _differences(part: Part, options: StateDict, entry: SavedParameter) -> Iterator[str]:
    group = entry.group
    for key, ours in options.items():
        floor = 1e-6 * plain(group.get("initial_lr", 0)) if key == "lr" else 0
        if key == "lr" and ours is None:  # `relative_step` is compared instead
            continue
        if key not in group or _agree(ours, plain(group[key]), floor):
            continue
        if key != "lr" or not _holds_the_last_rate(part, entry):
            yield f"{key} is {plain(group[key])} there and {ours} here"
    # Only this key tells the two AdamWs apart.
    if "betas" in group and ("correct_bias" in group) != ("correct_bias" in options):
        yield "just one of the two is transformers' AdamW"
    for key in unknown_keys(group, [*options, "correct_bias", *entry.understood]):
        yield f"{key} is {plain(group[key])!r:.60} there, and is not used here"


def _holds_the_last_rate(part: Part, entry: SavedParameter) -> bool:
    """A loop that sets the rate before each update saves the last one, and not the next.

    So does one that saves at the end of an epoch, before its scheduler steps.
    """
    schedule, position = part.rate, part.position()
    return position > 0 and gives_rate(schedule, position - 1, entry.group)


def _agree(ours: Any, saved: Any, floor: float) -> bool:
    if isinstance(ours, tuple) and isinstance(saved, tuple) and len(ours) == len(saved):
        return all(_agree(a, b, floor) for a, b in zip(ours, saved, strict=True))
    if isinstance(ours, float) and isinstance(saved, int | float):
        return math.isclose(ours, saved, rel_tol=2e-6, abs_tol=floor)
    return bool(ours == saved)
