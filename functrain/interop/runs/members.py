"""Which of our leaves each saved `param_group` trains."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from functrain._core.selectors import LeafNames
from functrain._mapping.translation import Translation
from functrain.interop._order import FoundOrder, check_against, find_order, saved_names
from functrain.interop.classes.expression import Expression
from functrain.interop.classes.groups import grouped_call
from functrain.interop.runs.saved_run import SavedRun


def run_order(
    run: SavedRun,
    order: Any,
    first_name: Callable[[str], str | None],
    is_buffer: Callable[[str], bool],
) -> FoundOrder:
    """The names of the optimizers' tensors, spelled as the run's weights are."""
    optimizers = [found.value for found in run.optimizers]

    def spelled(name: str) -> str | None:
        return first_name(run.name_of(name))

    known = None if all(saved_names(optimizers)) else run.known_order()
    is_list = order is not None and not hasattr(order, "named_parameters")
    if known is not None and not is_list:
        return FoundOrder(known.value, known.source)
    found = find_order(optimizers, order, spelled, lambda: run.candidates(is_buffer))
    if known is not None:
        check_against(found.names, known.value, spelled, f"{known.source},")
    return found._replace(names=[run.name_of(name) for name in found.names])


def by_group(run: SavedRun, names: Sequence[str]) -> list[list[str]]:
    sizes = [
        len(group["params"]) for found in run.optimizers for group in found.value["param_groups"]
    ]
    if sizes == [1]:
        return [list(names)]  # which may be one flat parameter
    remaining = iter(names)
    return [list(itertools.islice(remaining, size)) for size in sizes]


def optimizer_call(
    calls: Sequence[Expression],
    tensors: Sequence[Sequence[str]],
    translation: Translation,
    trained: Sequence[str],
) -> Expression:
    """One optimizer from each group's call. Groups whose calls are the same become one."""
    first_alike: dict[str, int] = {}
    group_of: dict[str, int] = {}
    witness: dict[str, str] = {}
    for index, names in enumerate(tensors):
        merged = first_alike.setdefault(calls[index].source(), index)
        for name in filter(None, map(translation.first_name, names)):
            for leaf in translation.leaves_of(name):
                if group_of.setdefault(leaf, merged) != merged:
                    raise ValueError(
                        f"{witness[leaf]!r} and {name!r} are both in the leaf {leaf!r}, but their "
                        "param_groups have different settings. Keep them in leaves of their own."
                    )
                witness[leaf] = name
    members: dict[int, list[str]] = {}
    for leaf in trained:
        members.setdefault(group_of[leaf], []).append(leaf)
    return grouped_call([(calls[index], LeafNames(members[index])) for index in sorted(members)])
