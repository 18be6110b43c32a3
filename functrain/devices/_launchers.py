"""What torchrun, SLURM, Open MPI and a TPU pod tell a process through its environment."""

import os

_ALL_VISIBLE: tuple[int, ...] = ()  # given None, JAX would choose one GPU under SLURM or Open MPI


def count(name: str, default: int = 1) -> int:
    """The whole number in the variable `name`."""
    text = os.environ.get(name, "")
    if not text:
        return default
    if not text.strip().isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, got {text!r}")
    return int(text)


def jax_finds_cluster() -> bool:
    """Whether there are several processes, started in a way that JAX can read by itself."""
    if count("SLURM_STEP_NUM_TASKS") > 1 or count("OMPI_COMM_WORLD_SIZE") > 1:
        return True
    return _on_several_tpu_hosts() or "JAX_COORDINATOR_ADDRESS" in os.environ


def own_gpus() -> tuple[int, ...] | None:
    """This process's `local_device_ids`, or `None` if no launcher says anything about them.

    A process that is alone on its host takes every GPU. Otherwise it takes the one with its local
    rank, as in torch, unless the launcher has hidden the other processes' GPUs from it.
    """
    if "LOCAL_RANK" in os.environ:
        local_rank = count("LOCAL_RANK")
        takes_all = count("LOCAL_WORLD_SIZE", default=0) == 1
    elif "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # before SLURM, inside which mpirun may run
        local_rank = count("OMPI_COMM_WORLD_LOCAL_RANK")
        takes_all = count("OMPI_COMM_WORLD_LOCAL_SIZE", default=0) == 1
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        local_rank = count("SLURM_LOCALID", default=0)
        one_task_a_host = count("SLURM_STEP_NUM_TASKS") == count("SLURM_STEP_NUM_NODES")
        per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # as in "h100:2"
        takes_all = one_task_a_host or per_task == str(_visible_gpus())
    else:
        return None
    if takes_all or _visible_gpus() == 1:
        return _ALL_VISIBLE
    return (local_rank,)


def _visible_gpus() -> int | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not listed:
        return None
    return len(listed.split(","))


def _on_several_tpu_hosts() -> bool:
    if count("MEGASCALE_NUM_SLICES") > 1 or os.environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        return True
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES", ""))
    return "," in hosts
