"""An optax port that looks right, and the one call that shows where it is not."""

import tempfile

import optax
import torch

from functrain import parity


def train_in_torch(trace: str) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 3e-3, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    with parity.record_torch(trace, model, optimizer):  # the only line that is added
        for _ in range(20):
            x = torch.randn(64, 8)
            (model(x) - x[:, :1].sin()).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def main() -> parity.Report:
    rate = optax.cosine_decay_schedule(3e-3, 100)
    port = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1))
    with tempfile.TemporaryDirectory() as trace:
        train_in_torch(trace)
        return parity.replay(trace, port)


if __name__ == "__main__":
    print(main())
