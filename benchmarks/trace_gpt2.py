"""What recording, replaying and comparing three steps of distilgpt2 costs, whole and sampled.

Times are CPU time, which other programs disturb less. Each replay has a process of its own.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness
from functrain import interop, make_trainer, optim, parity

RATE, SAMPLE, ROUNDS = 1e-4, 1024, 3


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def mebibytes(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 2**20:,.1f}"


def replay(trace: Path) -> tuple[str, str]:
    """Its seconds, and the process's peak memory in MiB."""
    taken = seconds(lambda: parity.replay(trace, optim.adamw(RATE)).assert_ok())
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return f"{taken:.1f}", f"{int(peak) / 2**10:,.0f}"


def record_port(trace: Path, model: Any, batches: Any) -> None:
    from flax import nnx

    from examples.gpt2 import GPT2, MAPPING

    config = model.config
    sizes = config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer
    graph, like = nnx.split(nnx.eval_shape(lambda: GPT2(*sizes, nnx.Rngs(0))))
    trainer = make_trainer(lambda p, tokens: nnx.merge(graph, p).loss(tokens), optim.adamw(RATE))
    state = trainer.init(interop.import_weights(model.state_dict(), like, MAPPING))
    with parity.record_jax(trace, sample=SAMPLE, mapping=MAPPING) as recorder:
        for tokens in batches:
            state, _ = recorder.step(trainer, state, tokens.numpy())


def main(folder: Path) -> None:
    # Imported here, so that a replay's process does without them.
    import torch

    from examples.gpt2 import MAPPING
    from examples.hand_over import model_and_batches

    model, batches = model_and_batches(tiny=False)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    def train() -> None:
        for tokens in batches[:3]:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def record(name: str, sample: int | None) -> None:
        with parity.record_torch(folder / name, model, optimizer, sample=sample, overwrite=True):
            train()

    record_port(folder / "port", model, batches[:3])
    with parity.record_torch(folder / "first", model, optimizer, sample=SAMPLE):
        for tokens in batches[:3]:
            # torch's float32 softmax over so many classes would move the gradients by 2e-3.
            logits = model(tokens).logits[:, :-1].double()
            torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(parity.compare(folder / "first", folder / "port", MAPPING))
    print(parity.replay(folder / "first", optim.adamw(RATE, weight_decay=0.1)))

    plain, sampled = [], []
    for _ in range(ROUNDS):
        plain.append(seconds(train))
        sampled.append(seconds(lambda: record("sampled", SAMPLE)) / plain[-1])
    whole = [seconds(lambda: record("whole", None)) / plain[-1]]

    rows = []
    for name, ratios in (("sampled", sampled), ("whole", whole)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            replayed = pool.apply(replay, (folder / name,))
        shown = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        rows.append((name, mebibytes(folder / name), shown, *replayed))
    header = ("", "MiB", "time / unrecorded", "replay, seconds", "replay, peak MiB")
    print(harness.hardware("torch"), harness.table(header, rows), sep="\n")
    print("Seconds for three unrecorded steps:", ", ".join(f"{one:.1f}" for one in plain))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
