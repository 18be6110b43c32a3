"""Take over a GAN, whose two optimizers take turns, and end where PyTorch does."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch

from functrain import interop

folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "gan.pt")
facts: dict[str, Any] = {"max_grad_norm": None, "accumulate": None, "dtype": None}
torch.manual_seed(0)
generator, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
nets = {"g": generator, "d": critic}
adams = {name: torch.optim.Adam(net.parameters(), 0.01) for name, net in nets.items()}
decays = {name: torch.optim.lr_scheduler.ExponentialLR(adams[name], 0.9) for name in nets}
real, noise = torch.randn(16, 2) + 3, torch.randn(16, 2)
softplus = torch.nn.functional.softplus


def torch_turn(name: Any, loss: Any) -> None:
    adams[name].zero_grad()
    loss.mean().backward()
    adams[name].step(), decays[name].step()


for iteration in range(8):
    if iteration == 4:
        kinds = {"net": nets, "adam": adams, "decay": decays}
        saved = {f"{k}_{name}": kinds[k][name].state_dict() for k in kinds for name in nets}
        torch.save(saved, path)
    torch_turn("d", softplus(-critic(real)) + softplus(critic(generator(noise).detach())))
    torch_turn("g", softplus(-critic(generator(noise))))


def linear(params: Any, x: Any) -> Any:
    return x @ params["kernel"] + params["bias"]


def d_loss(d: Any, batch: Any) -> Any:
    g, real, noise = batch
    fake = linear(g, noise)
    return jnp.mean(jax.nn.softplus(-linear(d, real)) + jax.nn.softplus(linear(d, fake)))


def g_loss(g: Any, batch: Any) -> Any:
    d, noise = batch
    return jnp.mean(jax.nn.softplus(-linear(d, linear(g, noise))))


d_like = {"kernel": jnp.zeros((2, 1)), "bias": jnp.zeros(1)}
g_like = {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
d_trainer, d = interop.import_run(path, d_loss, d_like, ignore=["net_g", "adam_g"], **facts)
g_trainer, g = interop.import_run(path, g_loss, g_like, ignore=["net_d", "adam_d"], **facts)


@jax.jit
def both_turns(d: Any, g: Any, real: Any, noise: Any) -> Any:
    d, _ = d_trainer.step(d, (g.params, real, noise))
    g, _ = g_trainer.step(g, (d.params, noise))
    return d, g


for _ in range(4):
    d, g = both_turns(d, g, real.numpy(), noise.numpy())
for ours, net in ((d, critic), (g, generator)):
    assert jnp.allclose(ours.params["kernel"], net.weight.detach().numpy().T, rtol=0, atol=1e-6)
folder.cleanup()
print("Both networks end where PyTorch's do.")
