"""One of two FSDP ranks: `python fsdp_run.py FOLDER RANK [CHECKPOINT]`.

Without a checkpoint it trains from the start, and saves one on the way. Rank 0 saves the end.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from parity_tests.helpers.tiny_run import BATCHES, Net, decay_groups

folder, rank, resume = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
name = "resumed" if resume else "unbroken"
torch.distributed.init_process_group("gloo", f"file://{folder}/{name}", rank=rank, world_size=2)
model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(decay_groups(model), 0.02, weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)


def everything(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"app": {"model": weights, "optim": moments}, "lr": scheduler.state_dict(), "step": step}


first = 0
if resume:
    dcp.load(saved := everything(0), checkpoint_id=resume[0])
    app = saved["app"]
    set_state_dict(model, optimizer, model_state_dict=app["model"], optim_state_dict=app["optim"])
    scheduler.load_state_dict(saved["lr"])
    first = saved["step"]
for step in range(first, 12):
    if step == 4 and not resume:
        dcp.save(everything(step), checkpoint_id=folder / "saved")
    optimizer.zero_grad()
    model(BATCHES[step, rank::2]).backward()
    optimizer.step()
    scheduler.step()
whole = {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}
if rank == 0:
    torch.save({"first": first, "weights": whole}, folder / f"{name}.pt")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
