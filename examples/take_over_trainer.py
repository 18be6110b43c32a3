"""Fine-tune SmolLM2 with Hugging Face's Trainer, go on in JAX, and resume in Trainer.

python -m examples.take_over_trainer
"""

import copy
import functools
import inspect
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import torch
import transformers

from examples import llama
from examples.distances import share_of_distance
from functrain import interop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAVES_AT, RETURNS_AT, STEPS = 3, 6, 9
BATCH, WINDOW, LENGTH = 2, 2, 32
# All rows have as many labels, and they come without a length.
WINDOWS: dict[str, Any] = {"reduce": "mean", "batches_per_epoch": None}


class InOrder(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Trainer does not shuffle these, so JAX can be given the same batches."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({"input_ids": row, "labels": row} for row in self.rows)


def train(model: Any, rows: Any, folder: Path, resume: Path | None = None, **changes: Any) -> Any:
    """The PyTorch script. It saves one checkpoint, at step `LEAVES_AT`."""

    class SaveOnce(transformers.TrainerCallback):  # type: ignore[misc]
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
    began = time.perf_counter()
    trainer, state = run = interop.import_run(original, loss_fn, like, llama.MAPPING, **WINDOWS)
    print(f"{run}\nimport_run took {time.perf_counter() - began:.1f} s")

    step = jax.jit(trainer.step, donate_argnums=0)
    for batch in rows.numpy().reshape(-1, BATCH, LENGTH)[LEAVES_AT * WINDOW : RETURNS_AT * WINDOW]:
        state, _ = step(state, batch)

    jax.block_until_ready(state)
    began = time.perf_counter()
    interop.export_run(back, trainer, state, original)
    print(f"export_run took {time.perf_counter() - began:.1f} s")


def main(model: Any, rows: Any, folder: Path) -> float:
    start = copy.deepcopy(model.state_dict())
    unbroken = copy.deepcopy(train(model, rows, folder))
    back = folder / f"checkpoint-{RETURNS_AT}"
    through_jax(model.config, rows, folder / f"checkpoint-{LEAVES_AT}", back)
    share = share_of_distance(start, unbroken, train(model, rows, folder, resume=back))
    print(f"the weights differ from the unbroken run's by {share:.1e} of the distance travelled")
    return share


if __name__ == "__main__":
    text = inspect.getsource(inspect)[:20_000]  # any text will do
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    with tempfile.TemporaryDirectory() as scratch:
        main(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            tokens[0, : STEPS * WINDOW * BATCH * LENGTH].reshape(-1, LENGTH),
            Path(scratch),
        )
