"""`take_over`, and the run that it returns. The modules that need torch are imported on use."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from functrain import interop, precision
from functrain._core import checks
from functrain._core.extras import require
from functrain._core.types import PyTree
from functrain._io.files import StrPath
from functrain.interop.runs.sources import RunPath
from functrain.models import Model
from functrain.parity import Report
from functrain.train import Trainer, TrainerState

if TYPE_CHECKING:
    from functrain._take_over.batches import Feed
    from functrain._take_over.programs.program import Program


class Batches:
    """The batches from where a state stands to the run's end. It has a length."""

    def __init__(self, feed: "Feed", state: TrainerState) -> None:
        # The state may be donated before the first batch is asked for.
        self._feed, self._position = feed, feed.position_of(state)

    def __len__(self) -> int:
        return self._feed.remaining(self._position)

    def __iter__(self) -> Iterator[PyTree]:
        return self._feed.on_devices(self._position)


class Run:
    """A PyTorch program that goes on in JAX. It prints as each fact, with where it came from.

    Attributes:
        state: The trainer's state where the program stopped. Its `params` have the names of
            `named_parameters()`, and its `step` counts updates.
        model: The converted loss, which returns `(loss, metrics)`. It shares its weights with
            `state`, so they are gone once that is donated.
        trainer: The update.
        total_steps: The number of updates in the whole run.
    """

    def __init__(
        self,
        program: "Program",
        feed: "Feed",
        model: Model,
        trainer: Trainer,
        state: TrainerState,
        report: str,
    ) -> None:
        self._program, self._feed, self._report = program, feed, report
        self.model, self.trainer, self.state = model, trainer, state
        self.total_steps = program.total_steps

    def __repr__(self) -> str:
        return self._report

    def step(self, state: TrainerState, batch: PyTree) -> tuple[TrainerState, dict[str, Any]]:
        """One batch's step. The metrics are the trainer's, and what the program's loss logs.

        Args:
            state: `run.state`, or the state from the step before.
            batch: From `run.batches`.
        """
        state, metrics = self.trainer.step(state, batch)
        logged = jax.tree.map(jnp.mean, metrics.pop("aux"))  # over the original's processes
        return state, logged | metrics

    def batches(self, state: TrainerState) -> Batches:
        """The program's own batches, from where `state` stands to the run's end, prefetched.

        Args:
            state: Any state of this run, also one that a checkpoint has restored in mid-window.
        """
        return Batches(self._feed, state)

    def evaluate(self, state: TrainerState, batch: Any) -> jax.Array:
        """The program's loss of one batch, with the module in `eval()`. It compiles itself.

        Args:
            state: The weights and buffers to use.
            batch: As a loader of the program gives it.
        """
        loss: jax.Array = self._evaluate(state.params, state.buffers, self._feed.single(batch))
        return loss

    @functools.cached_property
    def _evaluate(self) -> Any:
        def loss(params: PyTree, buffers: PyTree, batch: PyTree) -> Any:
            return self.model.apply(params, buffers, (batch,), key=jax.random.key(0))[0][0]

        dtype = self.trainer.settings.dtype
        return jax.jit(loss if dtype is None else precision.autocast(loss, dtype))

    def verify(self, updates: int = 3) -> Report:
        """Run the original and JAX from `run.state`, on the same batches with the same dropout.

        It compares each loss, and each update's gradients, options, weights and buffers. The
        program, its files and this run stay as they were.

        Args:
            updates: How many updates to compare. Fewer are, if the run ends before.
        """
        from functrain._take_over.verifying import verify

        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self.state)):
            raise ValueError("run.state has been donated to a step: call verify before you train")
        updates = checks.integer("updates", updates, at_least=1)
        return verify(self._program, self._feed, self.model, self.trainer, self.state, updates)

    def export(self, path: RunPath, state: TrainerState, **keywords: Any) -> None:
        """Write a checkpoint of the program's own kind, from which the original resumes.

        Args:
            path: As for `interop.export_run`.
            state: With no window of `accumulate` open.
            **keywords: For `interop.export_run`.
        """
        with tempfile.TemporaryDirectory() as folder:
            original = self._program.checkpoint or self._program.save_start(Path(folder))
            interop.export_run(path, self.trainer, state, original, **keywords)

    def to_torch(self, state: TrainerState) -> None:
        """Write the weights and buffers into the live module.

        Args:
            state: Any state of this run.
        """
        self.model.to_torch(self._program.module, state.params, state.buffers)


def take_over(
    program: Any,
    checkpoint: StrPath | RunPath | None = None,
    *,
    module: Any = None,
    loader: Any = None,
    loss: Any = None,
    epochs: int | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    mesh: Mesh | None = None,
    seed: int | None = None,
    ignore: Sequence[str] = (),
    check: bool = True,
    **facts: Any,
) -> Run:
    """Go on with a PyTorch program in JAX, with its own model, loss, update and data.

    What the live objects do not tell, or what cannot be translated, is asked about by one
    `interop.MissingFacts` error. The program is left as it was.

    Args:
        program: A `transformers.Trainer`, a `lightning.Trainer`, or a script's torch module.
        checkpoint: One that the program has saved. Without it, the run goes on from the live
            objects, which for a `Trainer` of either kind is its start.
        module: For Lightning, the `LightningModule`.
        loader: For Lightning and a script, the training data: a `DataLoader`, or a list of batches.
        loss: For a script, `loss(module, batch)` in torch. It returns the loss, or a dict with a
            `"loss"` and other numbers to report.
        epochs: For a script, the length of the whole run.
        optimizer: For a script, its torch optimizer, or a list of them.
        scheduler: For a script, its scheduler, or a list with one for each optimizer.
        scaler: For a script, its `GradScaler`.
        mesh: The devices over which to shard the state and to split each batch.
        seed: For dropout and augmentation, and for the order of a loader that has no seed of its
            own. By default it is the program's, or 0.
        ignore: The callbacks, hooks and entries that may be left aside.
        check: Whether `models.from_torch` checks the conversion.
        **facts: As for `interop.import_run`, such as a script's `max_grad_norm`, `accumulate` and
            `dtype`. They win over the program.

    >>> run = take_over(hf_trainer, "out/checkpoint-500")  # doctest: +SKIP
    >>> run.verify().assert_ok()  # doctest: +SKIP
    """
    require("torch", "torch")
    from functrain._take_over.starting import read_program, start

    parts = {
        "module": module,
        "loader": loader,
        "loss": loss,
        "epochs": epochs,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": scaler,
    }
    answers = {**facts, "ignore": ignore}
    given = {name: part for name, part in parts.items() if part is not None}
    read = read_program(program, checkpoint, given, answers)
    return Run(read, *start(read, answers, mesh, seed, check))
