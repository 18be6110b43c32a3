"""The update of `contenders.py` in PyTorch, from the plainest form to the fastest that we know."""

from typing import Any, Self

import numpy as np
import torch

from benchmarks.contenders import DECAY, EMA, LR, MAX_NORM, SCALE

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8
BLOCK = 2**16  # elements for each thread, so that a block's arrays stay in a core's cache


class TorchUpdate:
    """The state in flat buffers, with each leaf a view. A call makes one update."""

    def __init__(self, params: dict[str, Any], grads: dict[str, Any], device: str) -> None:
        self.device = device
        self.sizes = [param.size for param in params.values()]
        dtype = getattr(torch, next(iter(grads.values())).dtype.name)
        self.master = self._flat(params)
        self.grad = self._flat(grads).to(dtype)
        self.weight, self.average = self.master.to(dtype), self.master.clone()
        self.prepare()

    def _flat(self, arrays: dict[str, Any]) -> torch.Tensor:
        flat = np.concatenate([array.ravel() for array in arrays.values()]).astype(np.float32)
        return torch.from_numpy(flat).to(self.device)

    def prepare(self) -> None:
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def __call__(self) -> Self:
        self.step()
        return self

    def block_until_ready(self) -> None:
        """The harness waits for a result through this method, as it does for a JAX array."""
        if self.device == "cuda":
            torch.cuda.synchronize()


def divisor(norm: torch.Tensor) -> torch.Tensor:
    """What unscales and clips gradients that have this norm."""
    return SCALE * ((norm / SCALE + 1e-6) / MAX_NORM).clamp(min=1)


class Plain(TorchUpdate):
    """One flat master, `clip_grad_norm_` and the default `torch.optim.AdamW`."""

    def prepare(self) -> None:
        self.optimizer = torch.optim.AdamW([self.master], LR, weight_decay=DECAY)

    def step(self) -> None:
        self.master.grad = self.grad.float().mul_(1 / SCALE)
        if torch.nn.utils.clip_grad_norm_(self.master, MAX_NORM).isfinite():
            self.optimizer.step()
            self.weight.copy_(self.master)
        self.average.lerp_(self.master, 1 - EMA)


class Fused(TorchUpdate):
    """A fused AdamW that unscales, clips and skips by itself, with foreach copies and lerp."""

    def prepare(self) -> None:
        flat = self.master, torch.empty_like(self.master), self.grad, self.weight, self.average
        leaves = [list(buffer.split(self.sizes)) for buffer in flat]
        self.masters, self.wide, self.grads, self.weights, self.averages = leaves
        for master, grad in zip(self.masters, self.wide, strict=True):
            master.grad = grad
        self.optimizer = torch.optim.AdamW(self.masters, LR, weight_decay=DECAY, fused=True)

    def norm(self) -> torch.Tensor:
        if self.device == "cuda":
            return torch.stack(torch._foreach_norm(self.grads, dtype=torch.float32)).norm()
        return torch.stack([grad @ grad for grad in self.wide]).sum().sqrt()  # faster than `norm`

    def step(self) -> None:
        torch._foreach_copy_(self.wide, self.grads)
        norm = self.norm()
        self.optimizer.grad_scale = divisor(norm)
        self.optimizer.found_inf = (~norm.isfinite()).float()
        self.optimizer.step()
        torch._foreach_copy_(self.weights, self.masters)
        torch._foreach_lerp_(self.averages, self.masters, 1 - EMA)


class InBlocks(TorchUpdate):
    """The same kernels on one block after another, which is faster where a CPU's cache holds it."""

    def prepare(self) -> None:
        size = BLOCK * torch.get_num_threads()
        moments = torch.zeros_like(self.master), torch.zeros_like(self.master)
        flat = self.grad, self.master, *moments, self.weight, self.average
        scratch, self.count = torch.empty(size), torch.zeros(())
        self.blocks = []
        for block in zip(*(buffer.split(size) for buffer in flat), strict=True):
            self.blocks.append((scratch[: len(block[0])], *block))

    def step(self) -> None:
        squares = [wide.copy_(grad) @ wide for wide, grad, *_ in self.blocks]
        norm = torch.stack(squares).sum().sqrt()
        is_finite, grad_scale = bool(norm.isfinite()), divisor(norm)
        self.count += is_finite
        for wide, grad, master, mean, square, weight, average in self.blocks:
            if is_finite:
                torch._fused_adamw_(
                    [master], [wide.copy_(grad)], [mean], [square], [], [self.count],
                    lr=LR, beta1=BETA1, beta2=BETA2, weight_decay=DECAY, eps=EPS,
                    amsgrad=False, maximize=False, grad_scale=grad_scale,
                )  # fmt: skip
                weight.copy_(master)
            average.lerp_(master, 1 - EMA)


class Compiled(TorchUpdate):
    """`torch.compile` of the whole update: one pass for the norm, and one for the rest."""

    def prepare(self) -> None:
        self.mean, self.square = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.count = torch.zeros((), device=self.device)
        self.compiled = torch.compile(self.formula, fullgraph=True, dynamic=False)

    def formula(self) -> None:
        grad = self.grad.float()
        norm = grad.square().sum().sqrt()
        is_finite = norm.isfinite()
        self.count.add_(is_finite)
        grad = grad * (1 / divisor(norm))
        mean = self.mean.lerp(grad, 1 - BETA1)
        square = BETA2 * self.square + (1 - BETA2) * grad * grad
        step_size, gain = LR / (1 - BETA1**self.count), (1 - BETA2**self.count).rsqrt()
        master = self.master * (1 - LR * DECAY) - step_size * mean / (square.sqrt() * gain + EPS)
        for old, new in ((self.mean, mean), (self.square, square), (self.master, master)):
            old.copy_(torch.where(is_finite, new, old))
        self.weight.copy_(self.master)
        self.average.lerp_(self.master, 1 - EMA)

    def step(self) -> None:
        self.compiled()
