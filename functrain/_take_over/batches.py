"""The program's batches, from the position that a state gives."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain import devices
from functrain._core.types import PyTree
from functrain._take_over.borrowing import borrowed, gradients, seeded
from functrain._take_over.loading import map_batch, seed_of
from functrain._take_over.padding import Padding, may_be_text
from functrain._take_over.programs.program import Program
from functrain.interop.runs.plan import Plan
from functrain.train import TrainerState

_SAMPLED_BATCHES = 24
_CHECKED_ROWS = 2


class DataPosition(NamedTuple):
    step: int
    pending_calls: int
    seed: int


class Feed:
    def __init__(self, program: Program, plan: Plan, mesh: Mesh | None, seed: int | None) -> None:
        self._program, self._loader, self._mesh = program, program.loader, mesh
        self.seed = program.seed if seed is None else seed
        self.axis = "data" if mesh is None or "data" in mesh.axis_names else mesh.axis_names[0]
        self._window = plan.value("accumulate") or 1
        self._closes_epochs = plan.value("batches_per_epoch") is not None
        self._padding: Padding | None = None
        has_begun = any(clock.step for clock in plan.clocks)
        self.has_own_order = self._loader.has_own_order() and (
            not has_begun or self._loader.rewind()
        )
        if not self.has_own_order and seed is None:
            plan.ask(
                "seed",
                "to shuffle anew. The loader draws its order from a generator that other things "
                "use too, so the original's order cannot be reproduced. To keep an order, give the "
                "loader a generator of its own.",
                "0",
            )

    def begin_at(self, step: int) -> PyTree:
        """Chooses the padding from the batches to come, and returns one of them in torch."""
        step = min(step, self._program.total_steps - 1)
        position = DataPosition(step, 0, _seed_of_key(jax.random.key(self.seed)))
        example = next(self._unpadded(position))
        if may_be_text(example):
            sample = [example, *self._sample(position)]
            config = getattr(self._program.module, "config", None)
            self._padding = Padding(sample, config, self._is_harmless)
        return example

    def position_of(self, state: TrainerState) -> DataPosition:
        return DataPosition(int(state.step), int(state.pending_calls), _seed_of_key(state.key))

    def remaining(self, position: DataPosition) -> int:
        done = self._batches_before(position.step) + position.pending_calls
        return max(self._batches_before(self._program.total_steps) - done, 0)

    def in_torch(self, position: DataPosition) -> Iterator[tuple[PyTree, PyTree]]:
        """Each batch as the program has it, and with any further padding."""
        return ((batch, self._padded(batch)) for batch in self._unpadded(position))

    def on_devices(self, position: DataPosition) -> Iterator[PyTree]:
        return devices.prefetch(map(self._padded, self._unpadded(position)), place=self.placed)

    def single(self, batch: Any) -> PyTree:
        (prepared,) = self._program.prepare([batch])
        return self.placed(self._padded(map_batch(lambda path, tensor: tensor, prepared)))

    def placed(self, batch: PyTree) -> PyTree:
        mesh = self._mesh
        if mesh is None:
            return devices.put(batch)

        def place(path: str, tensor: Any) -> Any:
            # A short batch that does not divide goes to each device whole.
            divides = tensor.ndim and len(tensor) % mesh.shape[self.axis] == 0
            spec = PartitionSpec(self.axis) if divides else PartitionSpec()
            return devices.put(tensor, NamedSharding(mesh, spec))

        return map_batch(place, batch)

    def _batches_before(self, step: int) -> int:
        length = self._program.batches_per_epoch
        if length is None or not self._closes_epochs:
            return step * self._window
        epochs, updates = divmod(step, math.ceil(length / self._window))
        return epochs * length + updates * self._window

    def _unpadded(self, position: DataPosition) -> Iterator[PyTree]:
        """A window is loaded whole, since a program may count its labels."""
        batches = self._from_batch(self._batches_before(position.step), position.seed)
        skipped = position.pending_calls
        for step in range(position.step, self._program.total_steps):
            size = self._batches_before(step + 1) - self._batches_before(step)
            for batch in self._program.prepare(list(itertools.islice(batches, size)))[skipped:]:
                yield map_batch(lambda path, tensor: tensor, batch)
            skipped = 0

    def _from_batch(self, first: int, seed: int) -> Iterator[Any]:
        length = self._program.batches_per_epoch
        if length is None:
            return itertools.islice(self._without_length(seed), first, None)
        return self._with_length(*divmod(first, length), length, seed)

    def _with_length(self, first_epoch: int, first: int, length: int, seed: int) -> Iterator[Any]:
        for epoch in itertools.count(first_epoch):
            count = first
            for batch in itertools.islice(self._loader.batches(epoch, first, seed), length - first):
                count += 1
                yield batch
            if count < length:
                raise ValueError(f"the loader has a length of {length}, but gave {count} batches")
            first = 0

    def _without_length(self, seed: int) -> Iterator[Any]:
        for epoch in itertools.count():
            count = 0
            for batch in self._loader.batches(epoch, 0, seed):
                count += 1
                yield batch
            if not count or count % self._window:
                raise ValueError(
                    f"the data ended after {count} batches, which makes no whole windows of "
                    f"{self._window}. Give the dataset a __len__, so that the trainer knows that."
                )

    def _sample(self, position: DataPosition) -> list[Any]:
        """From all over the rest of this epoch, or of the next one if this is nearly over."""
        length = self._program.batches_per_epoch
        if length is None:
            return list(itertools.islice(self._unpadded(position), _SAMPLED_BATCHES))
        epoch, first = divmod(self._batches_before(position.step), length)
        left = self.remaining(position)
        if length - first < min(_SAMPLED_BATCHES, left - (length - first)):
            epoch, first, left = epoch + 1, 0, left - (length - first)
        last = min(length, first + left) - 1
        numbers = np.unique(np.linspace(first, last, _SAMPLED_BATCHES).astype(int)).tolist()
        batches = self._loader.chosen(epoch, numbers, position.seed)
        return [self._program.prepare([batch])[0] for batch in batches]

    def _padded(self, batch: PyTree) -> PyTree:
        return batch if self._padding is None else self._padding(batch)

    def _is_harmless(self, batch: PyTree, padded: PyTree) -> bool:
        """By the original's loss and gradients, on a few rows and with dropout off."""
        module = self._program.module

        def on_first_rows(batch: PyTree) -> tuple[float, dict[str, Any]]:
            rows = map_batch(lambda path, one: one[:_CHECKED_ROWS] if one.ndim else one, batch)
            with borrowed(module), self._program.as_in_training(), seeded(0):
                for layer in module.modules():
                    for name, value in vars(layer).items():
                        is_rate = name == "p" or "drop" in name
                        if is_rate and isinstance(value, float):
                            setattr(layer, name, 0.0)
                return gradients(module, lambda: self._program.loss(rows)[0])

        loss, grads = on_first_rows(batch)
        try:
            other_loss, other_grads = on_first_rows(padded)
        except (RuntimeError, IndexError, ValueError):
            return False  # such as a length that the model has no positions for
        is_half = any(one.element_size() < 4 for one in module.parameters())
        tolerance = 3e-2 if is_half else 1e-4
        size = math.hypot(*(float(grad.norm()) for grad in grads.values()))
        error = math.hypot(*(float((grads[name] - other_grads[name]).norm()) for name in grads))
        return abs(loss - other_loss) <= tolerance * abs(loss) and 0 < size >= error / tolerance


def _seed_of_key(key: jax.Array) -> int:
    return seed_of(*np.asarray(jax.random.key_data(key)).tolist())
