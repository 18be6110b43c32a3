"""One of two ranks of a `Trainer`: `python trainer_rank.py FOLDER RANK`."""

import os
import sys
import types
from pathlib import Path

sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")

import torch

from parity_tests.helpers.programs import text_trainer

folder, rank = Path(sys.argv[1]), sys.argv[2]
os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
os.environ["MASTER_ADDR"] = "127.0.0.1"
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
for name in ("llama", "bert"):
    trainer = text_trainer(name, folder / name, per_device_train_batch_size=2, ddp_backend="gloo")
    trainer.train()
    if trainer.is_world_process_zero():
        torch.save(trainer.model.state_dict(), folder / f"{name}.pt")
