"""What `take_over` needs of a live program."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, Protocol

from functrain._core.types import PyTree
from functrain._take_over.loading import Loader
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.sources import RunPath
from functrain.interop.runs.torch_run import TorchRun


class Stop(BaseException):
    """Ends the original's loop, before any of its code for the end of training runs."""


class Watcher(Protocol):
    """What the original's loop reports to, in `verify`. Its methods may raise `Stop`."""

    def begin(self, optimizers: list[Any]) -> None: ...

    def next_batch(self, own: Any = None) -> PyTree:
        """The batch to use. `own` is the one that the loop has loaded, if it is to be compared."""

    def loss(self, batch: PyTree, original: Callable[[PyTree], Any]) -> Any:
        """`original(batch)`, with the random draws of JAX."""

    def after_backward(self) -> None: ...

    def after_update(self, average: Any = None) -> None: ...


class Program(abc.ABC):
    module: Any
    checkpoint: RunPath | None
    live: TorchRun
    """The objects as they are before the first step, with what is to be confirmed."""
    answers: dict[str, Any]
    """What the program proves, as the keywords of `import_run`."""
    plan: Plan
    """The reading of those two and of the user's answers, once it is made."""
    loader: Loader
    batches_per_epoch: int | None
    total_steps: int
    seed = 0
    processes = 1
    """Of the original. Each one's part of a batch is a microbatch here."""
    loss_factor = 1

    @abc.abstractmethod
    def loss(self, batch: PyTree) -> tuple[Any, dict[str, Any]]:
        """The program's own loss, and what it logs. Call it under `as_in_training`."""

    def prepare(self, window: list[Any]) -> list[Any]:
        """The batches of one update, as `loss` takes them."""
        return window

    @contextlib.contextmanager
    def as_in_training(self) -> Iterator[None]:
        """Sets a borrowed module up as the program does before its first step."""
        yield

    @abc.abstractmethod
    def run_original(self, watcher: Watcher, folder: Path) -> None:
        """The real loop on a borrowed module, from the checkpoint. It may write into `folder`."""

    @abc.abstractmethod
    def save_start(self, folder: Path) -> Path:
        """The checkpoint that the program would save before its next step."""

    def half_masters(self) -> list[Any]:
        """If it trains weights in half precision, all that are, which become float32 here."""
        tensors = [*self.module.parameters(), *self.module.buffers()]
        halves = [one for one in tensors if one.is_floating_point() and one.element_size() < 4]
        return halves if any(one.requires_grad for one in halves) else []


class WithoutProgress:
    """Stands in for an object while the loss is traced, where its counters would be baked in."""

    def __init__(self, real: Any, what: str, moving: tuple[str, ...]) -> None:
        vars(self).update(_real=real, _what=what, _moving=moving)

    def __getattr__(self, name: str) -> Any:
        if name in self._moving:
            refuse_progress(f"{self._what}.{name}")
        return getattr(self._real, name)


def refuse_progress(what: str) -> NoReturn:
    raise TypeError(
        f"the loss reads {what}, which changes as the run goes on and would be fixed in JAX. Put "
        "what the loss needs of it into the batch, or into a buffer that the loss updates"
    )


def split_loss(result: Any) -> tuple[Any, dict[str, Any]]:
    """A loss may come in a dict, beside other values. Those that are single numbers are kept."""
    if not hasattr(result, "items"):
        return result, {}
    if "loss" not in result:
        raise TypeError(f'the loss must be a tensor, or a dict with a "loss"; got {list(result)}')
    numbers = {key: one for key, one in result.items() if getattr(one, "ndim", None) == 0}
    return result["loss"], {key: one.detach() for key, one in numbers.items() if key != "loss"}
