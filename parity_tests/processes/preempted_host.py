"""One of two processes that train until the second, alone, gets a SIGTERM."""

import os
import signal
import sys
import threading
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain import checkpoint
from functrain.checkpoint import _hosts
from parity_tests.processes.checkpoint_host import join


def main(folder, address, process):
    join(address, process)
    sharding = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))
    state = jax.make_array_from_callback((4,), sharding, np.zeros(4, np.float32).__getitem__)
    train = jax.jit(lambda w: w + w.min() * 0 + 1, donate_argnums=0)  # with a collective

    # The first save cannot end until steps have run beside it, and have donated its arrays.
    has_trained, finish = threading.Event(), _hosts.finish
    _hosts.finish = lambda *args: (has_trained.wait(60), finish(*args))
    with checkpoint.Manager(f"{folder}/background", every=3) as manager:
        for step in range(1, 6):
            state = train(state)
            manager.save(step, {"w": state})
        assert not os.path.exists(f"{folder}/background/step_3.safetensors/index.safetensors")
        has_trained.set()
    assert manager.load({"w": state})["w"].addressable_data(0).tolist() == [3, 3]

    # The second process's clock would save at every step.
    minutes, saved = 0.005 if process == "0" else 1e-9, []
    with checkpoint.Manager(
        f"{folder}/run", every_minutes=minutes, keep_last=1, preemption=True
    ) as manager:
        while not manager.preempted:
            step, state = step + 1, train(state)
            time.sleep(0.02)
            if manager.save(step, {"w": state}):
                saved.append(step)
                if process == "1" and len(saved) == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
    print(*saved)
    # A program may end without closing its manager.
    checkpoint.Manager(f"{folder}/unclosed").save(step, {"w": state})


if __name__ == "__main__":
    main(*sys.argv[1:])
