"""The processes of a cluster, started on this machine."""

import contextlib
import os
import subprocess
import sys

VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    # In a cluster of CPU processes, only the first finds its programs in the compilation cache.
    # On jax 0.12.1 their collectives then hang, with or without functrain.
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}


@contextlib.contextmanager
def running_ranks(commands, variables=None, **options):
    """A process for each command, with its `RANK`. None of them outlives the block."""
    shared = os.environ | VARIABLES | (variables or {})
    processes = [
        subprocess.Popen(command, env=shared | {"RANK": str(rank)}, **options)
        for rank, command in enumerate(commands)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
