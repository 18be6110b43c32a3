"""Repeated layers with their weights stacked along a new first axis, for `lax.scan`."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any


def stackable(
    tensors: Mapping[str, Any], tied: Collection[str], refused: Collection[str]
) -> dict[str, int]:
    """The outermost containers whose layers have the same weights, and their number of layers."""
    layers: dict[str, dict[str, set[object]]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        parts = name.split(".")
        for depth, part in enumerate(parts[:-1]):
            kind = (*parts[depth + 1 :], tensor.shape, tensor.dtype, tensor.requires_grad)
            weights = layers[".".join(parts[:depth])].setdefault(part, set())
            weights.add(name if name in tied else kind)
        layers[".".join(parts[:-1])][parts[-1]] = {name}
    stacks: dict[str, int] = {}
    for container in sorted(layers, key=len):
        by_number = layers[container]
        is_numbered = set(by_number) == set(map(str, range(len(by_number))))
        if not is_numbered or len(by_number) < 2 or container in refused:
            continue
        is_nested = any(place_of(f"{container}.0", [outer]) for outer in stacks)
        if not is_nested and all(weights == by_number["0"] for weights in by_number.values()):
            stacks[container] = len(by_number)
    return stacks


def place_of(name: str, containers: Iterable[str]) -> tuple[str, int] | None:
    """The name of the stack that has this weight, and the index there."""
    for container in containers:
        prefix = f"{container}." if container else ""
        if name.startswith(prefix):
            number, _, rest = name.removeprefix(prefix).partition(".")
            return prefix + rest, int(number)
    return None


def grouped(names: Iterable[str], containers: Collection[str]) -> dict[str, str | list[str]]:
    """For each array, torch's name for it, or the names of its layers."""
    groups: dict[str, Any] = {}
    for name in names:
        place = place_of(name, containers)
        if place is None:
            groups[name] = name
        else:
            groups.setdefault(place[0], []).append(name)
    for layers in groups.values():
        if isinstance(layers, list):
            layers.sort(key=lambda name: place_of(name, containers) or ("", 0))
    return groups
