"""Several processes, through `jax.distributed`."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from functrain._core import checks
from functrain.devices import _launchers

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def join_cluster(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> None:
    """Connect this process to the others of its run: torch's `init_process_group`.

    Call it before anything else uses JAX. Without arguments it reads the variables that `torchrun`
    sets, or lets JAX find a SLURM, Open MPI or TPU cluster. Alone, or called again, it does
    nothing.

    A process that is alone on its host uses all the GPUs there. Where several share a host, each
    uses the GPU with its local rank. Pass `local_device_ids` to choose others.

    Args:
        coordinator_address: The `host:port` at which process 0 listens.
        num_processes: How many processes the run has, torch's `world_size`.
        process_id: This process's number, from 0: torch's `rank`.
        **options: Further keywords for `jax.distributed.initialize`.

    >>> join_cluster()
    """
    if jax.distributed.is_initialized():
        return
    if coordinator_address is None and _has_torch_variables(process_id):
        # torchrun's own store listens on MASTER_PORT.
        coordinator_address = f"{_variable('MASTER_ADDR')}:{int(_variable('MASTER_PORT')) + 1}"
        if num_processes is None:
            num_processes = _launchers.count("WORLD_SIZE")
        if process_id is None:
            process_id = int(_variable("RANK"))
    if num_processes is not None and process_id is not None:
        checks.number("process_id", process_id, at_least=0, below=num_processes)
        options.setdefault("cluster_detection_method", "deactivate")
    elif coordinator_address is None and not options and not _launchers.jax_finds_cluster():
        return
    gpus = _launchers.own_gpus()
    if gpus is not None and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        options.setdefault("local_device_ids", list(gpus))
    if coordinator_address and coordinator_address.startswith(("127.", "localhost:")):
        options.setdefault("coordinator_bind_address", coordinator_address)  # not every interface
    jax.distributed.initialize(coordinator_address, num_processes, process_id, **options)


def on_first_process(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result | None]:
    """`function` on process 0, and nothing on the others: torch's `if rank == 0`.

    It must not compute on arrays that span hosts, since the other processes would not join in.

    Args:
        function: What to guard, such as `print`. On the other processes, a call returns `None`.

    >>> on_first_process(print)("step 1")
    step 1
    """

    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        if jax.process_index() != 0:
            return None
        return function(*args, **kwargs)

    return guarded


def _has_torch_variables(process_id: int | None) -> bool:
    if _launchers.count("WORLD_SIZE") <= 1:
        return False
    if process_id is not None or "RANK" in os.environ:
        return True
    # A batch script often exports WORLD_SIZE for the whole job, and leaves the ranks to srun.
    return not (_launchers.jax_finds_cluster() or "SLURM_STEP_NUM_TASKS" in os.environ)


def _variable(name: str) -> str:
    if name not in os.environ:
        raise RuntimeError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {name} is not set")
    return os.environ[name]
