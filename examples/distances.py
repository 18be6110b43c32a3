"""How far a run that crossed to JAX and back has come from one that never left PyTorch."""

import math
from collections.abc import Mapping
from typing import Any

import torch

StateDict = Mapping[str, Any]


def share_of_distance(start: StateDict, unbroken: StateDict, other: StateDict) -> float:
    """The 2-norm of `other - unbroken`, as a share of the distance that `unbroken` travelled."""

    def distance(weights: StateDict) -> float:
        floating = [name for name, tensor in unbroken.items() if tensor.is_floating_point()]
        return math.hypot(*(float((weights[name] - unbroken[name]).norm()) for name in floating))

    return distance(other) / distance(start)


def change_last_bits(weights: StateDict) -> None:
    """Move each weight to the next float above or below, as another order of sums would."""
    for tensor in weights.values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.nextafter(tensor + torch.randn_like(tensor)))
