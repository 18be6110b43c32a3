"""The five training loops. Each takes numpy weights and gradients and returns what it saw.

A result maps a quantity, such as `"params"`, to a run: one `{name: array}` for each step.
"""

import collections

import numpy as np
import torch

from parity_tests.reference import schedulers
from parity_tests.reference.average import Average
from parity_tests.reference.hf_adamw import HFAdamW
from parity_tests.reference.masters import FlatMaster, LogScaler, PercentileClipper


class _Log(collections.defaultdict):
    def __init__(self, device):
        super().__init__(list)
        self.device = device

    def add(self, **quantities):
        for quantity, value in quantities.items():
            if torch.is_tensor(value):
                value = {quantity: value}
            self[quantity].append(
                self.device.fetch_torch(value)
                if isinstance(value, dict)
                else {quantity: np.asarray(value)}
            )


def parameters(device, weights):
    return {name: torch.nn.Parameter(device.tensor(value)) for name, value in weights.items()}


def backward(device, params, grads, scale=lambda loss: loss):
    """Backpropagate a loss whose gradients are `grads`, so that torch sums, casts and ties them."""
    terms = [(params[n] * device.tensor(g)).sum() for n, g in grads.items() if g is not None]
    scale(sum(terms)).backward()


def anigen(device, weights, stream, *, lr, warmup_steps, log_scale, ema_decays):
    """`"grads"` are the model's own, still scaled. The model has the dtype of `weights`."""
    log, model = _Log(device), parameters(device, weights)
    master, scaler, clip = FlatMaster(model), LogScaler(log_scale), PercentileClipper()
    optimizer = torch.optim.AdamW([master.vector], lr=lr, weight_decay=0)
    scheduler = schedulers.linear_warmup(optimizer, warmup_steps)
    averages = [Average({"flat": master.vector}, decay) for decay in ema_decays]
    for grads in stream:
        for param in model.values():
            param.grad = None
        backward(device, model, grads, scaler.scale)
        master.take_grads()
        log.add(
            grads={n: p.grad for n, p in model.items() if p.grad is not None},
            loss_scale=np.float32(scaler.scale(1.0)),
            threshold=clip.threshold,
            lr=scheduler.get_last_lr()[0],
        )
        finite = bool(master.vector.grad.isfinite().all())
        master.vector.grad = scaler.unscale(master.vector.grad)
        norm = clip([master.vector])
        if finite:
            optimizer.step()
            master.write_back()
        scaler.update(finite)
        scheduler.step()
        for index, average in enumerate(averages):
            average.update({"flat": master.vector})
            log.add(**{f"ema{index}": master.named(average.tensors["flat"])})
        log.add(params=master.named(master.vector), grad_norm=norm, skipped=not finite)
    return dict(log)


def dpr(device, weights, stream, *, lr, warmup_steps, total_steps, weight_decay, scaled):
    """`"grads"` are the model's own, still scaled."""
    from transformers import get_linear_schedule_with_warmup

    log, params = _Log(device), parameters(device, weights)
    exempt = [name for name in params if name.endswith(("bias", "LayerNorm.weight"))]
    groups = [
        {"params": [p for n, p in params.items() if n not in exempt], "weight_decay": weight_decay},
        {"params": [params[name] for name in exempt]},
    ]
    optimizer = HFAdamW(groups, lr=lr, eps=1e-8)
    scheduler = get_linear_schedule_with_warmup(optimizer, warmup_steps, total_steps)
    scaler = torch.amp.GradScaler(device.torch, enabled=scaled)
    updates = []
    optimizer.register_step_post_hook(lambda *_: updates.append(True))
    for grads in stream:
        optimizer.zero_grad()
        updates.clear()
        backward(device, params, grads, scaler.scale)
        log.add(
            grads={name: param.grad for name, param in params.items()},
            loss_scale=np.float32(scaler.get_scale()),
            lr=scheduler.get_last_lr()[0],
        )
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 2.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        log.add(params=params, grad_norm=norm, skipped=not updates)
    return dict(log)


def bundled(device, weights, stream, make_bundle, **settings):
    """ELIAS's loop, with either of `reference.bundles`."""
    log, params = _Log(device), parameters(device, weights)
    bundle = make_bundle(params, **settings)
    for grads in stream:
        backward(device, params, grads)
        log["lr"].append(bundle.rates())
        bundle.step()
        log.add(params=params)
    return dict(log)


def transformer_cvae(device, weights, stream, *, ties, pretrained, until, lr, schedule):
    """`stream` has a gradient for each alias in `ties` too. `schedule` is `switched_linear`'s."""
    log, params = _Log(device), parameters(device, weights)
    tied = params | {alias: params[source] for alias, source in ties.items()}
    optimizer = HFAdamW(params.values(), lr=lr)
    scheduler = schedulers.switched_linear(optimizer, *schedule)
    for step, grads in enumerate(stream):
        for name in pretrained:
            params[name].requires_grad_(step >= until)
        optimizer.zero_grad()
        backward(device, tied, grads)
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 5.0)
        optimizer.step()
        log.add(params=params, grad_norm=norm, lr=scheduler.get_last_lr()[0])
        scheduler.step()
    return dict(log)


def detector(device, weights, stream, activations, *, lr, schedule, ema_decay):
    """A BatchNorm sees one of `activations` a step. `schedule` is `warmup_cosine`'s."""
    log, params = _Log(device), parameters(device, weights)
    batches = device.tensor(activations)
    norm = torch.nn.BatchNorm1d(batches.shape[-1], affine=False).to(batches)
    optimizer = torch.optim.AdamW(params.values(), lr=lr)
    scheduler = schedulers.warmup_cosine(optimizer, *schedule)
    of_params = Average(params, ema_decay)
    of_buffers = Average(norm.state_dict(), ema_decay)
    for grads, batch in zip(stream, batches, strict=True):
        norm(batch)
        optimizer.zero_grad()
        backward(device, params, grads)
        optimizer.step()
        of_params.update(params)
        of_buffers.update(norm.state_dict())
        log.add(
            params=params,
            buffers=norm.state_dict(),
            ema=of_params.tensors,
            ema_buffers=of_buffers.tensors,
            lr=scheduler.get_last_lr()[0],
        )
        scheduler.step()
    return dict(log)
