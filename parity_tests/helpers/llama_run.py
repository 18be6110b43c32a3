"""A Llama under Trainer, and its way through a JAX model that is written by hand."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import torch
import transformers

from examples import llama
from functrain import interop

LEAVES_AT, RETURNS_AT, STEPS = 3, 6, 9
BATCH, WINDOW, LENGTH = 2, 2, 32
# All rows have as many labels, and they come without a length.
WINDOWS: dict[str, Any] = {"reduce": "mean", "batches_per_epoch": None}


class InOrder(torch.utils.data.IterableDataset):
    """Trainer does not shuffle these, so JAX can be given the same batches."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({"input_ids": row, "labels": row} for row in self.rows)


def train(model: Any, rows: Any, folder: Path, resume: Path | None = None, **changes: Any) -> Any:
    """The PyTorch script. It saves one checkpoint, at step `LEAVES_AT`."""

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = state.global_step == LEAVES_AT

    arguments = {
        "max_steps": STEPS,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": WINDOW,
        "use_cpu": True,
        "disable_tqdm": True,
        **changes,
    }
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **arguments),
        train_dataset=InOrder(rows),
        callbacks=[SaveOnce()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def through_jax(config: Any, rows: Any, original: Path, back: Path) -> None:
    loss_fn, like = functools.partial(llama.loss, config), llama.template(config)
    trainer, state = run = interop.import_run(original, loss_fn, like, llama.MAPPING, **WINDOWS)
    print(run)

    step = jax.jit(trainer.step, donate_argnums=0)
    for batch in rows.numpy().reshape(-1, BATCH, LENGTH)[LEAVES_AT * WINDOW : RETURNS_AT * WINDOW]:
        state, _ = step(state, batch)

    interop.export_run(back, trainer, state, original)
