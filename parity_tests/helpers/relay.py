"""A run that PyTorch starts, JAX continues and PyTorch ends, against an unbroken one."""

import warnings

import jax
import numpy as np
import torch

from functrain import interop
from parity_tests.helpers.harness import gradient_stream, random_weights

# torch's names and shapes. All are square, so that only the names can tell the layouts.
SHAPES = {"fc.weight": (3, 3), "embed.weight": (3, 3), "conv.weight": (2, 2, 2, 2), "fc.bias": (3,)}
OURS = {
    "fc.weight": "fc.kernel",
    "embed.weight": "embed.embedding",
    "conv.weight": "conv.kernel",
    "fc.bias": "fc.bias",
}
LEG = 10


class TorchRun:
    """`build(params)` returns an optimizer and a scheduler."""

    def __init__(self, device, build, weights):
        self.device = device
        self.params = {name: torch.nn.Parameter(device.tensor(w)) for name, w in weights.items()}
        self.optimizer, self.scheduler = build(self.params)
        names = {param: name for name, param in self.params.items()}
        self.order = [names[p] for group in self.optimizer.param_groups for p in group["params"]]

    def run(self, stream):
        steps = []
        for grads in stream:
            for name, grad in grads.items():
                self.params[name].grad = None if grad is None else self.device.tensor(grad)
            self.optimizer.step()
            self.scheduler.step()
            steps.append(self.device.fetch_torch(self.params))
        return steps


def as_ours(arrays):
    """Arrays under torch's names, some of them None, in flax's names and layouts."""
    present = {name: array for name, array in arrays.items() if array is not None}
    like = {OURS[name]: np.zeros_like(array) for name, array in present.items()}
    return dict.fromkeys(map(OURS.get, arrays)) | interop.import_weights(present, like)


def relay(device, opt, build, shapes=SHAPES, use_like=False):
    """The relayed run, the unbroken one, and their start."""
    start = random_weights(shapes, np.float32)
    stream = gradient_stream(shapes, np.float32, 3 * LEG, sometimes=["embed.weight"])
    first = TorchRun(device, build, start)
    run = first.run(stream[:LEG])

    params, saved = as_ours(run[-1]), first.optimizer.state_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        state = interop.import_optimizer_state(
            saved, opt, params, first.order, first.scheduler.state_dict()
        )
    step = jax.jit(opt.step, donate_argnums=(1, 2))
    for grads in stream[LEG : 2 * LEG]:
        params, state = step(as_ours(grads), state, params)
        run.append(interop.export_weights(device.fetch(params)))

    last = TorchRun(device, build, run[-1])
    likes = [part.state_dict() if use_like else None for part in (last.optimizer, last.scheduler)]
    exported = interop.export_optimizer_state(state, opt, params, last.order, like=likes[0])
    position = interop.export_scheduler_state(state, opt, params, exported, like=likes[1])
    for ours, theirs in zip(exported["param_groups"], saved["param_groups"], strict=True):
        # timm notes this key even where it is not read, and fills it in as it loads.
        assert set(ours) - {"max_lr_snapshot"} == set(theirs) - {"max_lr_snapshot"}
    assert {i: set(s) for i, s in exported["state"].items()} == {
        i: set(s) for i, s in saved["state"].items()
    }
    last.optimizer.load_state_dict(interop.to_torch(exported))
    last.scheduler.load_state_dict(position)
    run += last.run(stream[2 * LEG :])
    return run, TorchRun(device, build, start).run(stream), start
