"""Long runs of the JAX side as one `scan`, in the form that the harness compares."""

import jax
import numpy as np


def stacked(rows):
    """A list of trees as one tree with a leading axis of steps."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def scanned(device, step, state, inputs):
    """Scan `step(state, row) -> (state, {quantity: tree})`, and return a run for each quantity.

    A quantity that is a single array has its own name as its leaf's name.
    """
    _, outputs = jax.jit(lambda s, x: jax.lax.scan(step, s, x))(state, device.put(inputs))
    runs = {}
    for quantity, values in outputs.items():
        leaves = device.fetch({quantity: values} if isinstance(values, jax.Array) else values)
        rows = zip(*leaves.values(), strict=True)
        runs[quantity] = [dict(zip(leaves, row, strict=True)) for row in rows]
    return runs


def series(run):
    """The values of a run that has one leaf."""
    return np.array([value for step in run for value in step.values()])


def assert_same_rates(device, ours, theirs):
    peaks = {name: max(step[name] for step in theirs) for name in theirs[0]}
    return device.assert_within(ours, theirs, "schedule", lambda step, name: peaks[name])
