"""The gradients of torch's weights and values, for given gradients of its outputs."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from functrain._core.tensors import to_numpy
from functrain._core.types import HostArray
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
        super().__init__(recording, nudge)
        self._seeds = seeds
        self._weights = {name: own for name, own in recording.weights.items() if own in wanted}
        self._values = {value.place: value for value in wanted}
        self._views: list[tuple[Value, Tensor, int]] = []
        self._edges: dict[Value, Any] = {}
        self.gradients: dict[Value, HostArray] = {}

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        super().begin(weights)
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
        found = [None] * len(self._edges)
        if outputs and self._edges:
            edges = list(self._edges.values())
            found = self._torch.autograd.grad(outputs, edges, seeds, allow_unused=True)
        for value, gradient in zip(self._edges, found, strict=True):
            if gradient is None:
                self.gradients[value] = np.broadcast_to(np.float32(0), value.array.shape)
            else:
                self.gradients[value] = as_numbers(to_numpy(gradient))
        # Writing into a view takes it out of the graph.
        for value, tensor, version in self._views:
            if tensor._version != version:
                self.gradients.pop(value, None)

    def _watch(self, value: Value, tensor: Tensor) -> None:
        """The edge stands for the tensor as it is now, whatever is written into it later."""
        if tensor.requires_grad:
            self._edges[value] = self._torch.autograd.graph.get_gradient_edge(tensor)
