"""One of two FSDP ranks, which train a step and save it both sharded and whole."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    # Five rows split unevenly, and one row leaves the second rank with none.
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1)
    )
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()

    columns = torch.arange(14.0).reshape(2, 7).bfloat16()
    plain = {"step": 1, "losses": [0.5, 0.25], "note": None}
    weights, moments = get_state_dict(model, optimizer)
    sharded = distribute_tensor(columns, mesh, [Shard(1)])
    state = {"model": weights, "optimizer": moments, "columns": sharded, **plain}
    dcp.save(state, checkpoint_id=folder / "sharded")

    whole = StateDictOptions(full_state_dict=True)
    weights, moments = get_state_dict(model, optimizer, options=whole)
    if rank == 0:
        state = {"model": dict(weights), "optimizer": moments, "columns": columns, **plain}
        torch.save(state, folder / "whole.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
