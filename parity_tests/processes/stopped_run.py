"""A script's run in JAX, once unbroken and once stopped ten times. Each start is a new process."""

import json
import os
import random
import signal
import sys
import threading
import time
import traceback
import zlib

import jax
import numpy as np
import s3fs  # noqa: F401  These imports are made once, for all starts.
import torch
import torch._dynamo

import functrain
import functrain._take_over
from functrain import checkpoint

ROWS, BATCH, EPOCHS = 160, 4, 4


def taken_over():
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
    rows = torch.utils.data.TensorDataset(torch.randn(ROWS, 3), torch.arange(ROWS))
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    return functrain.take_over(
        module,
        loss=lambda module, batch: ((module(batch[0])[:, 0] - batch[1] / ROWS) ** 2).mean(),
        loader=torch.utils.data.DataLoader(rows, BATCH, shuffle=True),
        epochs=EPOCHS,
        optimizer=optimizer,
        scheduler=None,
        max_grad_norm=1.0,
        accumulate=2,
        dtype=None,
        seed=0,
    )


def row_numbers(batch):
    [numbers] = [
        leaf for leaf in jax.tree.leaves(batch) if leaf.dtype.kind == "i" and leaf.size == BATCH
    ]
    return np.ravel(numbers)


def train(url, every, stop=None):
    """`stop` is a signal, and the batches and seconds of this start after which it comes."""
    events, done = [], 0
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    def arm():
        if stop and done == stop[1]:
            threading.Timer(stop[2], os.kill, (os.getpid(), stop[0])).start()

    arm()
    run = taken_over()
    step, state = jax.jit(run.step, donate_argnums=0), run.state
    seen = np.full((ROWS * EPOCHS // BATCH, BATCH), -1)
    with checkpoint.Manager(url, every=every, keep_last=2, preemption=True) as manager:
        if manager.latest():
            state, seen = manager.load((state, seen))
        start = int((seen[:, 0] >= 0).sum())
        for number, batch in enumerate(run.batches(state), start):
            seen[number] = row_numbers(batch)
            state, _ = step(state, batch)
            done += 1
            arm()
            time.sleep(0.01 if stop else 0)  # so that the signal comes before the run's end
            manager.save(number + 1, (state, seen))
            if manager.preempted:
                break
    leaves = jax.tree.leaves((state.params, state.opt_state))
    return {
        "start": start,
        "end": start + done,
        "preempted": manager.preempted,
        "weights": [zlib.crc32(np.asarray(leaf).tobytes()) for leaf in leaves],
        "seen": seen.ravel().tolist(),
        "compiled": sum(event.endswith("cache_misses") for event in events),
        "cached": sum(event.endswith("cache_hits") for event in events),
    }


def start(*arguments):
    """Prints a line: what the process reports, or the signal that ended it."""
    child = os.fork()
    if child == 0:
        try:
            print(json.dumps(train(*arguments)), flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code > 0:
        sys.exit(code)
    if code < 0:
        print(json.dumps({"signal": -code}), flush=True)


def main(bucket):
    draws = random.Random(0)
    start(f"{bucket}/unbroken", ROWS)
    for number in [signal.SIGTERM, signal.SIGKILL] * 5:
        start(f"{bucket}/stopped", 9, (number, draws.randint(0, 14), draws.uniform(0, 0.06)))
    start(f"{bucket}/stopped", 40)


if __name__ == "__main__":
    main(*sys.argv[1:])
