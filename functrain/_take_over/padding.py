"""A few lengths for padded text, since each new shape compiles the step again."""

import collections
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from functrain._take_over.loading import map_batch, tensors_in

_RUNGS = 4
_MULTIPLE = 8
_IGNORED_LABEL = -100


class _Ladder(NamedTuple):
    """The lengths that one tensor is padded to, along its second axis."""

    rungs: list[int]
    fill: float
    varies: bool

    def length(self, level: int) -> int:
        """Above the sample's longest, there is one small step, and then each doubles."""
        beyond = level - len(self.rungs)
        if beyond < 0:
            return self.rungs[level]
        return _rounded_up(1.25 * self.rungs[-1]) << beyond

    def level(self, length: int) -> int:
        level = 0
        while self.length(level) < length:
            level += 1
        return level


def may_be_text(batch: Any) -> bool:
    tensors = tensors_in(batch).values()
    return any(tensor.ndim == 2 and not tensor.is_floating_point() for tensor in tensors)


class Padding:
    def __init__(
        self, sample: Sequence[Any], config: Any, is_harmless: Callable[[Any, Any], bool]
    ) -> None:
        """`is_harmless(batch, padded)` is asked once for each new shape."""
        self._is_harmless = is_harmless
        self._verdicts: dict[tuple[int, ...], bool] = {}
        self._longest: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        by_path = collections.defaultdict(list)
        for batch in sample:
            for path, tensor in tensors_in(batch).items():
                if tensor.ndim > 1:
                    by_path[path].append(tensor)
        self._ladders = {}
        for path, tensors in by_path.items():
            lengths = [tensor.shape[1] for tensor in tensors]
            if len({tensor.shape[2:] for tensor in tensors}) == 1:
                fill = _fill_of(path, tensors, config)
                self._ladders[path] = _Ladder(_rungs(lengths), fill, len(set(lengths)) > 1)
        self._rows = max((len(one) for own in by_path.values() for one in own), default=0)

    def __call__(self, batch: Any) -> Any:
        tensors = {path: one for path, one in tensors_in(batch).items() if path in self._ladders}
        levels = {path: self._ladders[path].level(one.shape[1]) for path, one in tensors.items()}
        # Tensors that vary share a level, or their shapes would multiply. A short batch takes the
        # top rung for the same reason.
        shared = max((levels[path] for path in tensors if self._ladders[path].varies), default=0)
        if any(len(tensor) < self._rows for tensor in tensors.values()):
            shared = max(shared, _RUNGS - 1)
        lengths = {}
        for path, tensor in tensors.items():
            ladder = self._ladders[path]
            length = ladder.length(shared if ladder.varies else levels[path])
            lengths[path] = max(min(length, self._longest), tensor.shape[1])
        if all(lengths[path] == tensor.shape[1] for path, tensor in tensors.items()):
            return batch

        def pad(path: str, tensor: Any) -> Any:
            if path not in lengths:
                return tensor
            widths = [0, 0] * (tensor.ndim - 2) + [0, lengths[path] - tensor.shape[1]]
            return torch.nn.functional.pad(tensor, widths, value=self._ladders[path].fill)

        padded, shape = map_batch(pad, batch), tuple(lengths.values())
        if shape not in self._verdicts:
            self._verdicts[shape] = self._is_harmless(batch, padded)
            if list(self._verdicts.values()).count(False) == 1 and not self._verdicts[shape]:
                warnings.warn(
                    "more padding would change this loss, so each new length compiles the step "
                    "again. To avoid that, let the collator pad to a few lengths.",
                    stacklevel=2,
                )
        return padded if self._verdicts[shape] else batch


def _rungs(lengths: list[int]) -> list[int]:
    """One of few lengths stays as it is. Among many, each rung takes an equal share of batches."""
    distinct = sorted(set(lengths))
    if len(distinct) <= _RUNGS:
        return [*[distinct[0]] * (_RUNGS - len(distinct)), *distinct]
    shares = np.arange(1, _RUNGS + 1) / _RUNGS
    return [_rounded_up(length) for length in np.quantile(lengths, shares)]


def _rounded_up(length: float) -> int:
    return math.ceil(length / _MULTIPLE) * _MULTIPLE


def _fill_of(path: str, tensors: list[Any], config: Any) -> float:
    if "label" in path and not tensors[0].is_floating_point():
        return _IGNORED_LABEL
    if "mask" in path or "type_ids" in path or tensors[0].is_floating_point():
        return 0
    pad_token = getattr(config, "pad_token_id", None)
    if path.endswith("input_ids") and pad_token is not None:
        return int(pad_token)
    last_values = torch.cat([tensor[:, -1:].flatten() for tensor in tensors])
    return int(last_values.long().mode().values)  # what the collator pads with, most likely
