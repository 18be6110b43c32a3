"""What recording and replaying three steps of distilgpt2 costs."""

import resource
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import harness
from examples.hand_over import model_and_batches
from functrain import parity


def main() -> None:
    model, batches = model_and_batches(tiny=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    rows = []

    def train() -> None:
        for tokens in batches[:3]:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def note(what: str, start: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        rows.append((what, f"{time.perf_counter() - start:.1f}", f"{peak:.1f}"))

    start = time.perf_counter()
    train()
    note("3 steps", start)
    with tempfile.TemporaryDirectory() as trace:
        start = time.perf_counter()
        with parity.record_torch(trace, model, optimizer):
            train()
        note("3 steps, recorded", start)
        start = time.perf_counter()
        report = parity.replay(trace, parity.port(model, optimizer).optimizer)
        note("replay", start)
        size = sum(file.stat().st_size for file in Path(trace).iterdir())
    print(
        harness.hardware("torch"), harness.table(("", "seconds", "peak GiB so far"), rows), sep="\n"
    )
    print(f"{report} The trace takes {size / 2**30:.1f} GiB.")


if __name__ == "__main__":
    main()
