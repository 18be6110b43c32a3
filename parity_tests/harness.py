"""Same inputs to both sides, a comparison at every step, and the first step and leaf that differ.

A run is a list with one `{leaf name: numpy array}` for each step.
"""

from dataclasses import dataclass

import jax
import numpy as np

from functrain import tree
from functrain._core.tensors import to_numpy
from parity_tests.bounds import BOUNDS


class ParityError(AssertionError):
    def __init__(self, step, leaf, detail):
        super().__init__(f"first difference at step {step}, leaf {leaf!r}: {detail}")
        self.step, self.leaf = step, leaf


@dataclass
class Device:
    platform: str
    jax: jax.Device
    torch: str

    def put(self, arrays):
        """A tree of numpy arrays, for the JAX side."""
        return jax.device_put(jax.tree.map(np.array, arrays), self.jax)

    def tensor(self, array):
        """A numpy array, for the PyTorch side."""
        import torch

        array = np.array(array)
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.torch)
        return torch.from_numpy(array).to(self.torch)

    def fetch(self, arrays):
        """One step of the JAX side's run. Each array must be on this platform."""
        leaves = tree.named_leaves(arrays)
        for name, leaf in leaves.items():
            platforms = {device.platform for device in leaf.devices()}
            assert platforms == {self.jax.platform}, f"{name!r} is on {platforms}"
        return {name: np.array(leaf) for name, leaf in leaves.items()}

    def fetch_torch(self, tensors):
        """One step of the PyTorch side's run, from a mapping or from pairs."""
        return {name: np.array(to_numpy(tensor)) for name, tensor in dict(tensors).items()}

    def assert_within(self, ours, theirs, bound, scale):
        """Each leaf's largest error at each step is at most `BOUNDS[bound] * scale(step, leaf)`."""
        worst = 0.0
        for step, leaf, mine, expected in _pairs(ours, theirs):
            error, unit = _distance(mine, expected, bound), scale(step, leaf)
            share = error / unit if unit else (np.inf if error else 0.0)
            if not share <= BOUNDS[bound]:
                raise ParityError(step, leaf, f"error {share:.3g}, bound {BOUNDS[bound]:g}")
            worst = max(worst, share)
        return worst

    def assert_same_path(self, ours, theirs, start, bound, weights=None):
        """The runs agree, measured against the farthest that PyTorch's leaf got from `start`.

        For a run that follows the weights, such as an average, `weights` is the weights' run.
        """
        travelled = {
            leaf: max(_distance(step[leaf], first, bound) for step in weights or theirs)
            for leaf, first in start.items()
        }
        assert any(travelled.values()), "nothing moved, so nothing was compared"
        return self.assert_within(ours, theirs, bound, lambda step, leaf: travelled[leaf])

    def assert_same_bits(self, ours, theirs):
        for step, leaf, mine, expected in _pairs(ours, theirs):
            if mine.dtype != expected.dtype or mine.tobytes() != expected.tobytes():
                raise ParityError(step, leaf, f"{mine!r} is not {expected!r}")


def _pairs(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for step, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert set(mine) == set(expected), f"other leaves at step {step}"
        for leaf in expected:
            a, b = np.asarray(mine[leaf]), np.asarray(expected[leaf])
            if a.shape != b.shape:
                raise ParityError(step, leaf, f"shape {a.shape} is not {b.shape}")
            yield step, leaf, a, b


def _distance(a, b, bound):
    difference = np.abs(np.asarray(a, np.float64) - np.asarray(b, np.float64))
    if bound == "bfloat16 products":
        return float(np.linalg.norm(difference))
    return float(np.max(difference, initial=0))


def random_weights(shapes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.normal(0, 0.1, shape), dtype) for name, shape in shapes.items()}


def gradient_stream(shapes, dtype, steps, seed=1, sometimes=()):
    """Noise around a drift, with sizes from 1e-4 to 1, so that eps and every moment matter.

    The leaves in `sometimes` have no gradient at step 0, and none on half of the later steps.
    """
    rng = np.random.default_rng(seed)
    size = {name: 10 ** rng.uniform(-4, 0, shape) for name, shape in shapes.items()}
    for values in size.values():
        if values.ndim:
            values.flat[0] = 1  # every leaf travels, also under SGD
    drift = {name: rng.choice([-0.5, 0.5], shape) for name, shape in shapes.items()}
    return [
        {
            name: None
            if name in sometimes and (step == 0 or rng.random() < 0.5)
            else np.asarray(size[name] * (drift[name] + rng.normal(size=shape)), dtype)
            for name, shape in shapes.items()
        }
        for step in range(steps)
    ]
