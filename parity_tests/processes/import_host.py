"""One of two processes on this machine that take over a run onto a mesh which spans both."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.torch_runs import adamw_run, flax_like
from functrain import interop
from parity_tests.processes.checkpoint_host import join

PLAIN = {"max_grad_norm": None, "accumulate": None, "dtype": None, "schedule": None}


def main(folder, address, process):
    join(address, process)
    shapes, random = {"fc.weight": (512, 256), "fc.bias": (512,)}, np.random.default_rng(0)
    shapes["norm.bias"] = (2**17,)  # its halves lie in the file as JAX on CPU would adopt them
    run = adamw_run(shapes, lambda shape: random.random(shape, np.float32))
    path = Path(folder, f"{process}.pt")
    interop.save(path, run)
    like = flax_like(shapes, jax.sharding.Mesh(jax.devices(), ("devices",)))
    trainer, state = interop.import_run(
        path, lambda params, _: params["fc.bias"].sum(), like, **PLAIN
    )
    for number, name in enumerate(like):
        [shard] = state.opt_state.exp_avg[name].addressable_shards
        expected = run["optimizer"]["state"][number]["exp_avg"].T
        assert 2 * shard.data.size == expected.size
        np.testing.assert_array_equal(shard.data, expected[shard.index])
    with pytest.raises(ValueError, match="split over several hosts"):
        interop.export_run(path.with_suffix(".back"), trainer, state, path)
    state, _ = jax.jit(trainer.step, donate_argnums=0)(state, 0.0)
    print(int(state.step))


if __name__ == "__main__":
    main(*sys.argv[1:])
