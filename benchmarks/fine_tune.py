"""SmolLM2 under its Trainer and under `take_over`, each in a process of its own.

python -m benchmarks.fine_tune
"""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import time
from typing import Any

import jax

import functrain
from examples.fine_tune import pytorch_recipe

STEPS, TIMED_FROM = 16, 4


def with_trainer(trainer: Any) -> dict[str, Any]:
    import transformers

    ends = [time.perf_counter()]

    class Timer(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    trainer.add_callback(Timer)
    trainer.train()
    seconds = [after - before for before, after in itertools.pairwise(ends)]
    return {"first step": seconds[0], "seconds": seconds}


def with_jax(trainer: Any) -> dict[str, Any]:
    """A step that compiles a new shape is timed apart."""
    began = time.perf_counter()
    run = functrain.take_over(trainer)
    result: dict[str, Any] = {"take_over": time.perf_counter() - began, "seconds": [], "tokens": []}
    state, step, shapes = run.state, jax.jit(run.step, donate_argnums=0), set()
    last = time.perf_counter()
    for batch in run.batches(state):
        state, _ = jax.block_until_ready(step(state, batch))
        result.setdefault("first step", time.perf_counter() - began)
        is_new = batch["input_ids"].shape not in shapes
        shapes.add(batch["input_ids"].shape)
        result["seconds"].append(None if is_new else time.perf_counter() - last)
        result["tokens"].append(int(batch["attention_mask"].sum()))
        last = time.perf_counter()
    return result | {"shapes": len(shapes)}


def verified(trainer: Any) -> dict[str, Any]:
    run, began = functrain.take_over(trainer, check=False), time.perf_counter()
    report = run.verify()
    worst = {quantity: max(errors.values()) for quantity, errors in report.errors.items()}
    return {"report": str(report), "worst": worst, "verify": time.perf_counter() - began}


SIDES = {"trainer": with_trainer, "jax": with_jax, "verify": verified}


def in_a_process(side: str) -> Any:
    command = [sys.executable, "-m", "benchmarks.fine_tune", side]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def main() -> None:
    theirs, ours = in_a_process("trainer"), in_a_process("jax")
    timed = [step for step in range(TIMED_FROM, STEPS) if ours["seconds"][step] is not None]
    tokens = sum(ours["tokens"][step] for step in timed)
    for name, side in (("Trainer", theirs), ("take_over", ours)):
        speed = tokens / sum(side["seconds"][step] for step in timed)
        print(
            f"{name}: first step after {side['first step']:.0f} s, {speed:.0f} tokens a second, "
            f"{side['peak']:.1f} GiB at most"
        )
    ratios = [theirs["seconds"][step] / ours["seconds"][step] for step in timed]
    low, middle, high = statistics.quantiles(ratios)
    print(f"speed over Trainer's: {middle:.2f}, and {low:.2f} to {high:.2f} in half of the steps")
    print(f"take_over itself took {ours['take_over']:.0f} s; {ours['shapes']} shapes were compiled")
    proof = in_a_process("verify")
    print(f"{proof['report']}\nlargest errors, in tolerances: {proof['worst']}")
    print(f"verify took {proof['verify']:.0f} s and {proof['peak']:.1f} GiB")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        figures = SIDES[sys.argv[1]](pytorch_recipe(STEPS))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB
        print("\n" + json.dumps(figures | {"peak": peak}, default=float))
