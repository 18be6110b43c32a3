"""Same inputs to both sides, a comparison at every step, and the first step and leaf that differ.

A run is a list with one `{leaf name: numpy array}` for each step.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import jax
import numpy as np

from functrain import tree
from functrain._core.tensors import to_numpy
from parity_tests.helpers.bounds import BOUNDS


class ParityError(AssertionError):
    def __init__(self, step, leaf, detail):
        super().__init__(f"first difference at step {step}, leaf {leaf!r}: {detail}")
        self.step, self.leaf = step, leaf


class AbsentPlatformError(RuntimeError):
    pass


@dataclass
class Device:
    platform: str
    jax: jax.Device
    torch: str
    # For the report: a dict for each comparison, each of our own rewrites, and each torch device.
    comparisons: list = field(default_factory=list)
    current: ClassVar["Device | None"] = None  # that of the test which is running

    def __post_init__(self):
        Device.current = self

    @classmethod
    def note_rewrite(cls, name):
        """Record that the running test uses `parity_tests/reference/<name>.py`."""
        if cls.current is not None:
            cls.current.note({"rewrite": name})

    def note(self, fact):
        if fact not in self.comparisons:
            self.comparisons.append(fact)

    @classmethod
    def find(cls, platform):
        """The first device of `platform`. Nothing stands in for one that is absent."""
        try:
            found = jax.devices("cuda" if platform == "gpu" else platform)[0]
        except RuntimeError as error:
            raise AbsentPlatformError(f"JAX finds no {platform}: {error}") from error
        if platform != "gpu":
            return cls(platform, found, "cpu")
        try:
            import torch
        except ModuleNotFoundError as error:
            raise AbsentPlatformError("parity on a gpu needs torch with CUDA") from error
        if not torch.cuda.is_available():
            raise AbsentPlatformError(f"torch {torch.__version__} finds no gpu")
        return cls(platform, found, "cuda")

    def put(self, arrays):
        """A tree of numpy arrays, for the JAX side."""
        return jax.device_put(jax.tree.map(np.array, arrays), self.jax)

    def tensor(self, array):
        """A numpy array, for the PyTorch side."""
        import torch

        self.note({"torch": self.torch})
        array = np.array(array)
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.torch)
        return torch.from_numpy(array).to(self.torch)

    def fetch(self, arrays):
        """One step of the JAX side's run. Each array must be on this platform."""
        return self.fetch_named(tree.named_leaves(arrays))

    def fetch_named(self, leaves):
        for name, leaf in leaves.items():
            platforms = {device.platform for device in leaf.devices()}
            assert platforms == {self.platform}, f"{name!r} is on {platforms}"
        return {name: np.array(leaf) for name, leaf in leaves.items()}

    def fetch_torch(self, tensors):
        """One step of the PyTorch side's run, from a mapping or from pairs."""
        tensors = dict(tensors)
        for tensor in tensors.values():
            self.note({"torch": tensor.device.type})
        return {name: np.array(to_numpy(tensor)) for name, tensor in tensors.items()}

    def assert_within(self, ours, theirs, bound, scale):
        """Each leaf's largest error at each step is at most `bound` times `scale(step, leaf)`."""
        limit = BOUNDS[bound].on(self.platform)
        columns = {}
        for order, (step, leaf, mine, expected) in enumerate(_pairs(ours, theirs)):
            row = (order, step, mine, expected, scale(step, leaf))
            columns.setdefault((leaf, mine.shape), []).append(row)
        worst, failures = [0.0], []
        for (leaf, _), rows in columns.items():
            orders, steps, mine, expected, units = zip(*rows, strict=True)
            errors = _distances(mine, expected, bound)
            with np.errstate(divide="ignore", invalid="ignore"):
                shares = np.where(errors == 0, 0, errors / np.abs(np.array(units, np.float64)))
            shares[np.isnan(np.array(units, np.float64))] = np.nan
            worst.append(shares.max())
            for i in np.flatnonzero(~(shares <= limit))[:1]:
                failures.append((orders[i], steps[i], leaf, shares[i]))
        worst = float(np.max(worst))
        self.comparisons.append({"name": bound, "worst": worst, "bound": limit})
        if failures:
            _, step, leaf, share = min(failures)
            raise ParityError(step, leaf, f"error {share:.3g}, bound {limit:g}")
        return worst

    def assert_same_path(self, ours, theirs, start, bound, weights=None):
        """The runs agree, measured against the farthest that PyTorch's leaf got from `start`.

        For a run that follows the weights, such as an average, `weights` is the weights' run.
        """
        travelled = {
            leaf: np.nanmax(_distances([step[leaf] for step in weights or theirs], first, bound))
            for leaf, first in start.items()
        }
        assert any(travelled.values()), "nothing moved, so nothing was compared"
        return self.assert_within(ours, theirs, bound, lambda step, leaf: travelled[leaf])

    def assert_same_bits(self, ours, theirs):
        for step, leaf, mine, expected in _pairs(ours, theirs):
            if mine.dtype != expected.dtype or mine.tobytes() != expected.tobytes():
                raise ParityError(step, leaf, f"{mine!r} is not {expected!r}")
        self.comparisons.append({"name": "same bits", "worst": 0.0, "bound": 0.0})


def _pairs(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for step, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert mine.keys() == expected.keys(), f"other leaves at step {step}"
        for leaf in expected:
            a, b = np.asarray(mine[leaf]), np.asarray(expected[leaf])
            if a.shape != b.shape:
                raise ParityError(step, leaf, f"shape {a.shape} is not {b.shape}")
            yield step, leaf, a, b


def _distances(steps, others, bound):
    """One leaf's distance at each step."""
    difference = np.abs(np.asarray(steps, np.float64) - np.asarray(others, np.float64))
    difference = difference.reshape(len(steps), difference[0].size)
    if BOUNDS[bound].frobenius:
        return np.linalg.norm(difference, axis=1)
    return np.max(difference, axis=1, initial=0)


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
