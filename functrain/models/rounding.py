"""Ways to make torch round differently, which show how much of a result is rounding."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from functrain.models._torch.tape import Tensor

_LONG_SUMS = (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default)


def jittered(tensor: Tensor) -> Tensor:
    """`tensor`, changed in its last bits."""
    if not tensor.is_floating_point():
        return tensor
    size = max(torch.finfo(tensor.dtype).eps, 5e-7)
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (tensor * (1 + size * noise.to(tensor.device))).to(tensor.dtype)


class WideSoftmax(TorchDispatchMode):  # type: ignore[misc]
    """Sums each softmax in float64.

    Over a large vocabulary, torch's float32 sum drops the small terms after a large one. That error
    has one sign, so no jitter shows it. It moves SmolLM2's gradients by 4e-4.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _LONG_SUMS and args[0].dtype == torch.float32 and args[0].is_cpu:
            return op(args[0].double(), *args[1:]).float()
        return op(*args, **(kwargs or {}))
