"""Fine-tune SmolLM2 in JAX, from an ordinary Trainer. A restart goes on where it stopped.

python -m examples.fine_tune
"""

from pydoc_data.topics import topics
from typing import Any

import jax
import torch
import transformers
from tqdm import tqdm

import functrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytorch_recipe(steps: int = 60) -> Any:
    """Nothing here knows of JAX. The data are paragraphs of Python's own reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    paragraphs = [
        part for text in topics.values() for part in text.split("\n\n") if len(part) > 300
    ]
    rows = [tokenizer(paragraph, truncation=True, max_length=128) for paragraph in paragraphs]
    arguments = transformers.TrainingArguments(
        "out/smollm2",
        max_steps=steps,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        warmup_steps=5,
        weight_decay=0.1,
        save_strategy="no",
        use_cpu=True,
    )
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows,
        processing_class=tokenizer,
    )


def train_in_jax(trainer: Any) -> None:
    run = functrain.take_over(trainer)
    run.verify().assert_ok()
    step = jax.jit(run.step, donate_argnums=0)
    with functrain.checkpoint.Manager("out/smollm2/jax", every=20, keep_last=1) as manager:
        state = manager.load(run.state) if manager.latest() else run.state
        for batch in (bar := tqdm(run.batches(state))):
            state, metrics = step(state, batch)
            manager.save(int(state.step), state)
            bar.set_postfix(loss=float(metrics["loss"]))
    run.to_torch(state)
    trainer.save_model("out/smollm2/final")


if __name__ == "__main__":
    train_in_jax(pytorch_recipe())
    print(type(transformers.AutoModelForCausalLM.from_pretrained("out/smollm2/final")).__name__)
