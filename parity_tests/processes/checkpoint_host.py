"""One of two processes on this machine that save and load a state which spans both."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain import checkpoint


def join(address, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
    )


def main(folder, address, process):
    join(address, process)
    mesh = Mesh(jax.devices(), ("x",))

    def spread(array, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def state(step):
        w, bits = np.arange(4, dtype=np.float32) * step, np.array([0, step], np.uint32)
        key = jax.random.wrap_key_data(spread(bits))
        return {"w": spread(w, "x"), "key": key, "rest": (step, None, np.float64(step))}

    with checkpoint.Manager(folder, keep_last=1) as manager:
        manager.save(0, state(1))
    checkpoint.load(manager.latest(), state(0))
    with checkpoint.Manager(folder, every=10, keep_last=1, keep_best="min") as manager:
        # Only the first process has a metric, and both must save.
        assert manager.save(1, state(1), metric=2.0 if process == "0" else None)
        assert manager.save(2, state(5), metric=1.0 if process == "0" else None)
        manager.save(2, state(2), force=True)
        assert not manager.save(3, state(3), metric=3.0 if process == "0" else 0.0)
    like = state(0)
    loaded = manager.load(like)
    assert loaded["w"].sharding == like["w"].sharding
    assert loaded["key"].sharding.is_equivalent_to(like["key"].sharding, 0)
    print(loaded["w"].addressable_data(0), jax.random.key_data(loaded["key"]), loaded["rest"][0])


if __name__ == "__main__":
    main(*sys.argv[1:])
