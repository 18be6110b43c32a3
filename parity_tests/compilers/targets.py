"""Compiling for accelerators that are not there. Needs a Python started by `with-compiler`.

To compile a function of your own, call `compile_for` in a script, and run `make compiler-cuda` and
`parity_tests/compilers/with-compiler cuda my_script.py`. `helpers.kernel_census.census` counts the
result's kernels, collectives and bytes.
"""

import functools
import os
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

_TPU_SLICES = {1: "v5e:2x2", 4: "v5e:2x2", 256: "v6e:16x16"}


def platform():
    """Whose compiler this process has: "tpu" or "cuda"."""
    if "FUNCTRAIN_COMPILER" not in os.environ:
        raise RuntimeError("no compiler: use `make compile-check` or the with-compiler script")
    return os.environ["FUNCTRAIN_COMPILER"]


@functools.cache
def mesh(chips=1):
    """One axis, "chips", over up to 8 H100s, or over 1 or 4 TPU v5e or 256 TPU v6e."""
    if platform() == "tpu":
        topology = topologies.get_topology_desc(_TPU_SLICES[chips], "tpu")
    else:
        config = Path(__file__).with_name("h100.txtpb").read_text(encoding="utf-8")
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=config, topology=f"1x1x{chips}"
        )
    return Mesh(np.array(topology.devices[:chips]), ("chips",))


def compile_for(function, *arguments, chips=1, donate_argnums=()):
    """`function`, compiled for arguments (arrays or shapes) that are split along their first axis.

    Leaves that do not divide are replicated. The compiler chooses how the results are split.
    """

    def placed(leaf):
        divides = leaf.ndim > 0 and leaf.shape[0] % chips == 0
        sharding = NamedSharding(mesh(chips), P("chips") if divides else P())
        return leaf.update(sharding=sharding)

    shapes = jax.tree.map(placed, jax.eval_shape(lambda *same: same, *arguments))
    return jax.jit(function, donate_argnums=donate_argnums).lower(*shapes).compile()
