"""ELIAS's bundles: a torch optimizer, a transformers scheduler and a window for each group."""

import re

import torch

_CLASSES = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


class Bundle:
    """`groups` maps a name to `(params by name, rate, window)`. Empty groups are left out."""

    def __init__(
        self, optim, groups, total_steps, no_decay, warmup=0.1, weight_decay=0.01, num_devices=1
    ):
        from transformers import get_linear_schedule_with_warmup

        self.calls, self.groups = 0, {}
        for group, (params, lr, window) in groups.items():
            if not params:
                continue
            param_groups = [
                {"params": [param], "weight_decay": 0 if no_decay(name, param) else weight_decay}
                for name, param in params.items()
            ]
            optimizer = _CLASSES[optim](param_groups, lr=lr * num_devices)
            updates = total_steps / window
            scheduler = get_linear_schedule_with_warmup(optimizer, int(warmup * updates), updates)
            self.groups[group] = optimizer, scheduler, window

    def rates(self):
        return {group: s.get_last_lr()[0] for group, (_, s, _) in self.groups.items()}

    def step(self):
        """Call after each `backward()`. Like GradScaler, a group skips a sum that is not finite."""
        for optimizer, scheduler, window in self.groups.values():
            if self.calls % window == 0:
                grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
                if all(grad is None or grad.isfinite().all() for grad in grads):
                    optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        self.calls += 1


def _is_bias_or_norm(name, param):
    return re.search("bias|layer_?norm", name, re.IGNORECASE) is not None


def base(params, optim, lr, total_steps, no_decay=None, **options):
    def usual(name, param):
        return _is_bias_or_norm(name, param) or param.shape == (1,)

    return Bundle(optim, {"base": (params, lr, 1)}, total_steps, no_decay or usual, **options)


def elias(
    params,
    optim,
    lr,
    lr_tf,
    lr_wl,
    num_labels,
    accumulation_steps,
    total_steps,
    no_decay=None,
    **options,
):
    label_sizes = {num_labels - 1, num_labels, num_labels + 1}
    tf = {n: p for n, p in params.items() if re.match(r"(tf|WL_transform|bottleneck)\.", n)}
    wl = {n: p for n, p in params.items() if label_sizes & set(p.shape) or re.match("A_nz_vals", n)}
    other = {n: p for n, p in params.items() if n not in tf | wl}
    groups = {
        "tf": (tf, lr_tf, 1),
        "wl": (wl, lr_wl, accumulation_steps),
        "other": (other, lr, accumulation_steps),
    }
    return Bundle(optim, groups, total_steps, no_decay or _is_bias_or_norm, **options)
