"""Meshes of stand-in devices, and what `join_cluster` asks of JAX. Nothing here opens a socket."""

import dataclasses
import itertools
import os
from unittest import mock

import jax
import pytest
from jax.sharding import AxisType

from functrain import devices


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    coords: tuple = ()
    core_on_chip: int = 0


def gpu_hosts(*counts):
    """JAX gives each GPU host a slice of its own. The list is not in the order of the hosts."""
    hosts = [host for host, count in enumerate(counts) for _ in range(count)]
    return [Chip(number, host, host) for number, host in enumerate(hosts)][::-1]


def slices_of(mesh):
    return [[chip.slice_index for chip in row] for row in mesh.devices]


@pytest.mark.parametrize(
    ("hosts", "axes", "expected"),
    [
        ((4, 4), {"data": -1, "model": 4}, [[0] * 4, [1] * 4]),
        ((4, 4), {"data": -1, "model": 2}, [[0, 0], [0, 0], [1, 1], [1, 1]]),
        ((2, 2, 2, 2), {"data": 2, "model": -1}, [[0, 0, 1, 1], [2, 2, 3, 3]]),
        ((3, 3), {"data": 3, "model": 2}, [[0, 1]] * 3),  # each host stays a block of the grid
        ((4, 2), {"data": -1, "model": 2}, [[0, 0], [0, 0], [1, 1]]),
    ],
)
def test_the_last_axis_stays_inside_a_gpu_host(hosts, axes, expected):
    chips = gpu_hosts(*hosts)
    mesh = devices.make_mesh(axes, devices=chips)
    assert slices_of(mesh) == expected
    assert set(mesh.devices.flat) == set(chips)
    assert (mesh.axis_names, mesh.axis_types) == (("data", "model"), (AxisType.Auto,) * 2)


def test_the_default_mesh_has_the_hosts_in_order():
    mesh = devices.make_mesh(devices=gpu_hosts(8, 8), explicit=True)
    assert [chip.id for chip in mesh.devices] == list(range(16))
    assert mesh.axis_types == (AxisType.Explicit,)


def test_the_last_axis_stays_inside_a_tpu_slice():
    places = enumerate(itertools.product(range(2), range(4), range(4)))
    chips = [Chip(n, part, n // 4, "tpu", "TPU v5 lite", (x, y, 0)) for n, (part, x, y) in places]
    mesh = devices.make_mesh({"data": -1, "model": 8}, devices=chips)
    assert slices_of(mesh) == [[0] * 8, [0] * 8, [1] * 8, [1] * 8]


MASTER = {"MASTER_ADDR": "first", "MASTER_PORT": "29500", "WORLD_SIZE": "16"}
TORCH = MASTER | {"RANK": "11"}
EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
ALL = []


def slurm(tasks, hosts, local_id):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "first,second",
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(hosts),
        "SLURM_PROCID": str(tasks // hosts * (hosts - 1) + local_id),
        "SLURM_LOCALID": str(local_id),
    }


def open_mpi(local_size, local_rank):
    return {
        "OMPI_COMM_WORLD_SIZE": str(2 * local_size),
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(local_size),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(local_rank),
    }


def joined(variables, *arguments, **options):
    """The call that `join_cluster` makes to `jax.distributed.initialize`, or None."""
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(jax.distributed, "initialize", autospec=True) as initialize,
    ):
        devices.join_cluster(*arguments, **options)
    return initialize.call_args


GPUS = {
    "torchrun, a process a GPU": (TORCH | {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "8"}, [3]),
    "torchrun, a process a host": (TORCH | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, ALL),
    "no LOCAL_WORLD_SIZE": (TORCH | {"LOCAL_RANK": "3"}, [3]),
    "no LOCAL_WORLD_SIZE, local rank 0": (TORCH | {"LOCAL_RANK": "0"}, [0]),
    "no LOCAL_RANK": (TORCH, None),
    "torchrun inside srun": (slurm(2, 2, 0) | TORCH | {"LOCAL_RANK": "3"}, [3]),
    "RANK set from SLURM_PROCID": (slurm(16, 2, 3) | TORCH, [3]),
    "SLURM, a task a host": (slurm(2, 2, 0) | EIGHT_GPUS, ALL),
    "SLURM, a task a GPU": (slurm(16, 2, 3) | EIGHT_GPUS, [3]),
    "SLURM shows a task one GPU": (slurm(16, 2, 3) | {"CUDA_VISIBLE_DEVICES": "0"}, ALL),
    "SLURM shows a task its two GPUs": (
        slurm(8, 2, 3) | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"},
        ALL,
    ),
    "SLURM with --gpu-bind=none": (
        slurm(16, 2, 3) | EIGHT_GPUS | {"SLURM_GPUS_PER_TASK": "1"},
        [3],
    ),
    "Open MPI, a process a host": (open_mpi(1, 0), ALL),
    "Open MPI inside SLURM": (slurm(2, 2, 0) | open_mpi(8, 3), [3]),
    "JAX's own variable": (slurm(16, 2, 3) | {"JAX_LOCAL_DEVICE_IDS": "6,7"}, None),
}


@pytest.mark.parametrize(("variables", "expected"), GPUS.values(), ids=GPUS)
def test_each_process_gets_its_own_gpus(variables, expected):
    assert joined(variables).kwargs.get("local_device_ids") == expected


def test_arguments_win_over_variables():
    call = joined(TORCH | {"LOCAL_RANK": "3"}, process_id=2, local_device_ids=[4, 5])
    assert call.args == ("first:29501", 16, 2)
    assert call.kwargs["local_device_ids"] == [4, 5]
    assert joined(MASTER, process_id=2).args == ("first:29501", 16, 2)
    assert joined(slurm(16, 2, 3), "other:1", 16, 11).kwargs["local_device_ids"] == [3]


@pytest.mark.parametrize(
    "variables",
    [
        MASTER | slurm(16, 2, 3),
        {"WORLD_SIZE": "16"} | open_mpi(8, 3),
        {"TPU_PROCESS_ADDRESSES": "first:8471,second:8471", "TPU_WORKER_HOSTNAMES": "first"},
        {"TPU_PROCESS_ADDRESSES_PATH": "addresses.txt"},
        {"TPU_WORKER_HOSTNAMES": "first,second"},
        {"TPU_WORKER_HOSTNAMES": "first", "MEGASCALE_NUM_SLICES": "2"},
    ],
)
def test_other_clusters_are_left_to_jax(variables):
    call = joined(variables)
    assert call.args == (None, None, None)
    assert "cluster_detection_method" not in call.kwargs


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"},
        MASTER | slurm(1, 1, 0),
        {"TPU_PROCESS_ADDRESSES": "first:8471"},
    ],
)
def test_a_process_that_is_alone_joins_nothing(variables):
    assert joined(variables) is None


def test_variables_that_make_no_sense():
    with pytest.raises(RuntimeError, match="WORLD_SIZE is 16, but RANK is not set"):
        joined(MASTER)  # to go on would be to train sixteen separate models
    with pytest.raises(ValueError, match="LOCAL_RANK must be a whole number, got 'x'"):
        joined(TORCH | {"LOCAL_RANK": "x"})


@pytest.mark.parametrize(
    ("variables", "visible"), [(slurm(2, 2, 0), None), (slurm(16, 2, 3), "3")], ids=["all", "one"]
)
def test_jax_reads_the_gpus_as_we_mean_them(variables, visible):
    """JAX's own code for SLURM, with its network client and its settings mocked."""
    from jax._src import distributed

    call = joined(variables)
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(distributed, "_jax"),
        mock.patch.object(distributed.config, "update") as update,
    ):
        distributed.State().initialize(*call.args, **call.kwargs, cluster_detection_method="slurm")
    settings = dict(made.args for made in update.call_args_list)
    assert settings.get("jax_cuda_visible_devices") == visible
