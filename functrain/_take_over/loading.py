"""A program's loader, from any batch of any epoch."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from functrain._take_over.borrowing import seeded

Rows = list[list[Any]]
"""For each batch of an epoch, the indices of its rows."""
_MOST_EPOCHS_BACK = 1000


def seed_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def length_of(loader: Any) -> int | None:
    has_none = isinstance(getattr(loader, "dataset", None), IterableDataset) and not isinstance(
        loader.dataset, Sized
    )
    return None if has_none or not isinstance(loader, Sized) else len(loader)


class Loader:
    """Each batch is made under a seed of its own, so random augmentation is the same on a restart.

    `for_rank(batch_sampler, rank)` gives the sampler of one of the original's `processes`. A batch
    here has the rows of all of them, rank after rank.
    """

    def __init__(
        self, loader: Any, processes: int = 1, for_rank: Callable[[Any, int], Any] | None = None
    ) -> None:
        if not hasattr(loader, "__iter__") or isinstance(loader, Iterator | dict):
            raise TypeError(
                "loader must give its batches anew in each epoch, as a DataLoader or a list does; "
                f"got a {type(loader).__name__}"
            )
        self._loader: Any = loader
        self.length = length_of(loader)
        self._has_sampler = (
            isinstance(loader, DataLoader)
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, IterableDataset)
        )
        self._samplers: list[tuple[Any, Any]] = []
        self._running: tuple[int, list[tuple[Any, Any]]] | None = None
        if not self._has_sampler:
            if processes > 1:
                raise ValueError(
                    "the batches of several processes need a DataLoader with a sampler"
                )
            return
        for rank in range(processes):
            sampler, generator = self._copy((self._loader.batch_sampler, self._loader.generator))
            if processes > 1 and for_rank is not None:
                sampler = for_rank(sampler, rank)
            self._samplers.append((sampler, generator))
        self.length = len(self._samplers[0][0])

    def has_own_order(self) -> bool:
        """Whether its order is the same, whatever the global generators hold."""
        if self._has_sampler:
            first, second = (self._rows_of(self._copy(self._samplers), 0, seed) for seed in (1, 2))
            return first == second
        return self.has_own_values()

    def has_own_values(self) -> bool:
        """Whether it draws nothing from the global generators, as far as its first batch shows."""
        first, second = (next(self.batches(0, 0, seed), None) for seed in (1, 2))
        pairs = zip(tensors_in(first).values(), tensors_in(second).values(), strict=False)
        return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in pairs)

    def rewind(self) -> bool:
        """Puts the generators back to where epoch 0 began, if the program has used them since.

        Says whether that has worked. It has not if something else draws from them too.
        """
        used = self._generator_states(self._samplers)
        fresh = self._copy(self._samplers)
        for generator in _generators_in(fresh):
            generator.manual_seed(generator.initial_seed())
        probe = self._copy(fresh)
        is_found = self._generator_states(probe) == used or any(map(_counts_epochs, probe))
        for epoch in range(_MOST_EPOCHS_BACK):
            if is_found:
                break
            opened = self._copy(probe)
            self._rows_of(opened, epoch, 0, count=1)
            self._rows_of(probe, epoch, 0)
            is_found = used in (self._generator_states(opened), self._generator_states(probe))
        if is_found:
            self._samplers, self._running = fresh, None
        return is_found

    def batches(self, epoch: int, first: int, seed: int) -> Iterator[Any]:
        """With a sampler, the rows before batch `first` are not loaded."""
        if self._has_sampler:
            return self.chosen(epoch, range(first, self.length or 0), seed)
        return itertools.islice(self._stream(epoch, seed), first, self.length)

    def chosen(self, epoch: int, numbers: Iterable[int], seed: int) -> Iterator[Any]:
        """The batches with these rising numbers. Without a sampler, as many from the first on."""
        numbers = list(numbers)
        if not self._has_sampler:
            return itertools.islice(self.batches(epoch, numbers[0], seed), len(numbers))
        loader, rows = self._loader, self._rows(epoch, seed)
        _set_epoch(loader.dataset, epoch)
        whole_batches = _WholeBatches(loader.dataset, loader.collate_fn, rows, seed_of(seed, epoch))
        batches: Iterable[Any] = DataLoader(
            whole_batches,
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return iter(batches)

    def _stream(self, epoch: int, seed: int) -> Iterator[Any]:
        _set_epoch(self._loader, epoch)
        _set_epoch(getattr(self._loader, "dataset", None), epoch)
        with seeded(seed_of(seed, epoch)):
            batches = iter(self._loader)
        for number in itertools.count():
            with seeded(seed_of(seed, epoch, number)):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _rows(self, epoch: int, seed: int) -> Rows:
        """A sampler may carry a state from epoch to epoch, so a copy goes through them in turn."""
        if self._running is None or self._running[0] > epoch:
            self._running = 0, self._copy(self._samplers)
        next_epoch, samplers = self._running
        if not all(map(_counts_epochs, samplers)):
            for earlier in range(next_epoch, epoch):
                self._rows_of(samplers, earlier, seed)
        self._running = epoch + 1, samplers
        return self._rows_of(samplers, epoch, seed)

    def _rows_of(
        self, samplers: list[tuple[Any, Any]], epoch: int, seed: int, count: int | None = None
    ) -> Rows:
        by_rank = []
        for sampler, generator in samplers:
            for inner in _nested(sampler):
                _set_epoch(inner, epoch)
            # A DataLoader first draws a seed for its workers, unless they persist.
            if generator is not None and not (epoch and self._loader.persistent_workers):
                torch.empty((), dtype=torch.int64).random_(generator=generator)
            with seeded(seed_of(seed, epoch)):
                by_rank.append(list(itertools.islice(sampler, count)))
        return [list(itertools.chain(*ranks)) for ranks in zip(*by_rank, strict=True)]

    def _copy(self, samplers: Any) -> Any:
        return copy.deepcopy(samplers, {id(self._loader.dataset): self._loader.dataset})

    @staticmethod
    def _generator_states(samplers: list[tuple[Any, Any]]) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in _generators_in(samplers)]


class _WholeBatches:
    """A dataset whose items are batches, so that workers make them as the program's would."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], rows: Rows, seed: int) -> None:
        self._dataset, self._collate, self._rows, self._seed = dataset, collate, rows, seed

    def __getitem__(self, number: int) -> Any:
        with seeded(seed_of(self._seed, number)):
            if getattr(self._dataset, "__getitems__", None):
                return self._collate(self._dataset.__getitems__(self._rows[number]))
            return self._collate([self._dataset[index] for index in self._rows[number]])


def tensors_in(batch: Any) -> dict[str, Any]:
    by_path: dict[str, Any] = {}
    map_batch(by_path.__setitem__, batch)
    return by_path


def map_batch(change: Callable[[str, Any], Any], batch: Any, path: str = "") -> Any:
    """With `change(path, tensor)` for each tensor. JAX takes no text, so that becomes `None`."""
    if hasattr(batch, "items"):
        return {key: map_batch(change, item, f"{path}.{key}") for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        if batch and all(isinstance(item, str) for item in batch):
            return None
        items = [map_batch(change, item, f"{path}.{place}") for place, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if batch is None or isinstance(batch, str):
        return None
    if not isinstance(batch, torch.Tensor | np.ndarray | np.number | int | float):
        raise TypeError(
            f"batch{path} is a {type(batch).__name__}: collate it into a dict or a tuple"
        )
    return change(path, torch.as_tensor(batch))


def _unchanged(batch: Any) -> Any:
    return batch


def _set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)


def _nested(sampler: Any) -> list[Any]:
    inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
    return [sampler, *(one for child in inner if child is not None for one in _nested(child))]


def _counts_epochs(sampler_and_generator: tuple[Any, Any]) -> bool:
    """Whether its order follows from the epoch's number."""
    return hasattr(_nested(sampler_and_generator[0])[-1], "set_epoch")


def _generators_in(samplers: list[tuple[Any, Any]]) -> list[Any]:
    """Those that decide the order. A loader's own does only if its sampler shares it."""
    inner = [one for sampler, _ in samplers for one in _nested(sampler)]
    return [one.generator for one in inner if getattr(one, "generator", None) is not None]
