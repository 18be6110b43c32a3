"""The gradients of torch's weights and values, for given gradients of its outputs."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from functrain._base.types import HostArray
from functrain._frameworks.tensors import to_numpy
from functrain.parity._models.reference import as_numbers
from functrain.parity._models.torch_noise import Nudging
from functrain.parity._models.torch_recording import Recording, Value
from functrain.parity._models.torch_runs import Place, Tensor, tensors_in


def torch_gradients(
    recording: Recording,
    seeds: Mapping[str, HostArray],
    wanted: Collection[Value],
    nudge: float = 0.0,
) -> dict[Value, HostArray]:
    """Zeros for what the gradient does not reach, and nothing for what cannot have one."""
    watcher = _Backward(recording, seeds, wanted, nudge)
    recording.run_again(watcher, grad=True)
    return watcher.gradients


class _Backward(Nudging):
    def __init__(
        self,
        recording: Recording,
        seeds: Mapping[str, HostArray],
        wanted: Collection[Value],
        nudge: float,
    ) -> None:
        super().__init__(nudge)
        self._seeds = seeds
        self._weights = {name: own for name, own in recording.weights.items() if own in wanted}
        self._values = {value.place: value for value in wanted}
        self._views: list[tuple[Value, Tensor, int]] = []
        self.gradients: dict[Value, HostArray] = {}

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in self._weights.items():
            self._watch(value, weights[name])

    def passes(self, place: Place, tensor: Tensor) -> None:
        value = self._values.get(place)
        if value is not None and tensor.shape == value.array.shape:
            self._watch(value, tensor)
            if tensor._base is not None:
                self._views.append((value, tensor, tensor._version))

    def end(self, result: Any) -> None:
        outputs, seeds = [], []
        for key, tensor in tensors_in(result):
            if key in self._seeds and tensor.requires_grad:
                outputs.append(tensor)
                seeds.append(self._torch.from_numpy(self._seeds[key]).to(tensor))
        if outputs:
            self._torch.autograd.backward(outputs, seeds)
        # Writing into a view takes it out of the graph, and its hook with it.
        for value, tensor, version in self._views:
            if tensor._version != version:
                self.gradients.pop(value, None)

    def _watch(self, value: Value, tensor: Tensor) -> None:
        if not tensor.requires_grad:
            return
        self.gradients[value] = np.broadcast_to(np.float32(0), value.array.shape)
        if tensor.is_leaf:
            tensor.register_post_accumulate_grad_hook(lambda own: self._keep(value, own.grad))
        else:
            tensor.register_hook(functools.partial(self._keep, value))

    def _keep(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients[value] = as_numbers(to_numpy(gradient))
