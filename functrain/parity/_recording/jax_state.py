"""A JAX run's arrays and optimizer state in the terms of a trace."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain import optim
from functrain._core.arithmetic import widen
from functrain._core.layers import modules
from functrain._core.leaves import Leaves, flatten, unbox
from functrain._core.types import Arrays, PyTree, Selector, Shape
from functrain._mapping.entries import NameMapping
from functrain._mapping.equinox_statistics import find_statistics, is_model_with_state
from functrain._mapping.translation import Translation
from functrain.interop.classes.optimizers import row_of_rule
from functrain.optim.stages.optimizer import as_stage, trained_leaves
from functrain.optim.stages.stage import OptaxFields, Part, Stage, parts
from functrain.optim.stages.states import AccumulateState
from functrain.parity._sampling import a_few_to_keep_whole, elements_of_leaves, elements_to_keep
from functrain.parity._trace import Array, Options, Step, placeholders, updates_so_far

# The fields of optax's states, and the slots of torch's that hold the same thing.
_OPTAX_FIELDS = {
    "mu": ("exp_avg", "grad_avg"),
    "nu": ("exp_avg_sq", "square_avg", "exp_inf"),
    "trace": ("momentum_buffer",),
    "sum_of_squares": ("sum",),
    "e_g": ("square_avg",),
    "e_x": ("acc_delta",),
}


def options_of(optimizer_parts: Iterable[Part]) -> dict[str, Options]:
    """Each leaf's hyperparameters at the next update. Plain optax does not tell."""
    by_leaf: dict[str, Options] = {}
    for part in optimizer_parts:
        if part.rule is not None:
            can_rerun = row_of_rule(part.rule) and not part.stage.needs_loss
            rule = part.rule.name if can_rerun else None
            for name, options in part.options_by_leaf().items():
                by_leaf[name] = {"rule": rule, **options}
    return by_leaf


def looks_at_whole_leaves(part: Part) -> bool:
    return part.rule is not None and (part.rule.whole_tensor or part.rule.sparse_rows)


def slots_of(
    optimizer: optax.GradientTransformation,
    state: Any,
    params: PyTree,
    names: Container[str],
    optax_fields: OptaxFields,
) -> dict[str, dict[str, Any]]:
    """The arrays are the state's own. As in torch, a leaf that has had no update has none."""
    if as_stage(optimizer).needs_loss:  # LBFGS's history is large, and torch's is not by leaf
        return {}
    slots = {}
    for name, own in optim.read_state(optimizer, state, params, optax_fields=optax_fields).items():
        if name in names and "step" in own:
            slots[name] = own if own["step"] else {}
    return slots


def adam_fields(optimizer_parts: Iterable[Part]) -> OptaxFields:
    """The fields to read from a plain optax state. Only Adam's are sure to mean what torch's do."""
    for part in optimizer_parts:
        if part.rule is not None:
            continue
        nodes = jax.tree.leaves(part.state, is_leaf=lambda node: hasattr(node, "mu"))
        with_moments = [node for node in nodes if hasattr(node, "mu")]
        if [type(node) for node in with_moments] != [optax.ScaleByAdamState]:
            return {}
    return {"mu": "exp_avg", "nu": "exp_avg_sq"}


def optax_fields_for(step: Step) -> OptaxFields:
    """For the usual fields of optax's states, the recorded slots that hold the same thing."""
    recorded: set[str] = set()
    for state in step.state_before.values():
        recorded.update(state)
    fields = {}
    for field, slots in _OPTAX_FIELDS.items():
        fields[field] = next((slot for slot in slots if slot in recorded), field)
    return fields


def seeded(optimizer: optax.GradientTransformation, params: PyTree, step: Step) -> Any:
    """A fresh state with the slots and counts from before `step`, as far as their fields agree."""
    stage, state, fields = as_stage(optimizer), optimizer.init(params), optax_fields_for(step)
    fresh = optim.read_state(optimizer, state, params, optax_fields=fields)
    by_name: dict[str, dict[str, Any]] = {}
    for part in parts(stage, state, trained_leaves(stage, params)):
        counts = {name: updates_so_far(step.state_before.get(name, {})) for name in part.params}
        for name, count in counts.items():
            # Adagrad has a state before its first step. Taking it over would hide a wrong start.
            recorded: dict[str, Any] = dict(step.state_before[name]) if count else {}
            # optax has one count for all leaves.
            recorded["step"] = count if part.rule is not None else max(counts.values())
            by_name[name] = {}
            for field, value in recorded.items():
                if field in fresh[name] and np.shape(value) == np.shape(fresh[name][field]):
                    by_name[name][field] = value
    return optim.write_state(optimizer, state, params, by_name, optax_fields=fields)


def choose_elements(
    leaves: Leaves,
    chosen: Leaves,
    optimizer_parts: Iterable[Part],
    count: int,
    mapping: NameMapping | None,
    whole: Selector | None,
) -> dict[str, Array]:
    """For each of the `chosen` leaves that is sampled, the elements that torch's recorder keeps."""
    # By names and shapes alone, which are all that `compare` will have.
    translation = Translation(placeholders({n: np.shape(x) for n, x in leaves.items()}), mapping)

    def tensor_shapes(names: Iterable[str]) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name in names:
            shapes |= {one: translation.tensor_shape(one) for one in translation.tensors_of(name)}
        return shapes

    kept_whole: list[str] = []
    if whole is not None:
        kept_whole += tensor_shapes(chosen.select(whole, "whole"))
    else:
        by_rule: dict[str, dict[str, Shape]] = {}
        for part in optimizer_parts:
            if part.rule is not None and looks_at_whole_leaves(part):
                shapes = by_rule.setdefault(part.rule.name, {})
                shapes |= tensor_shapes(chosen.only(part.params))
        for shapes in by_rule.values():
            kept_whole += a_few_to_keep_whole(shapes, count)
    sampled = elements_to_keep(tensor_shapes(leaves), count, kept_whole)
    elements: dict[str, Array] = {}
    for link in translation.links_of(leaves):
        elements |= elements_of_leaves(link, [sampled.get(name) for name in link.first_names])
    return elements


def norms(arrays: Arrays) -> dict[str, float]:
    on_device = {name: _norm(array) for name, array in arrays.items()}
    return {name: float(value) for name, value in on_device.items()}


def buffer_arrays(params: PyTree, buffers: PyTree) -> Arrays:
    """The floating buffers. equinox's statistics get their layers' names and torch's form."""
    if not is_model_with_state((params, buffers)):
        return dict(flatten(buffers).floating())
    pair = params, buffers
    leaves = flatten(pair)
    arrays = {}
    for name, (on_layer, layout) in find_statistics(pair, leaves, modules(pair)).renamed.items():
        arrays[on_layer.removeprefix("0.")] = layout.to_torch(leaves[name])
    return arrays


def gather_on_device(array: jax.Array, indices: Array) -> jax.Array:
    # By axis, since a flat index may not fit in 32 bits.
    sample: jax.Array = _gather(array, np.unravel_index(indices, array.shape))
    return sample


@jax.jit
def _gather(array: jax.Array, places: tuple[jax.Array, ...]) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    replicated = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return array.at[places].get(out_sharding=replicated)


@jax.jit
def _norm(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.square(widen(array))))


class SumWindow(NamedTuple):
    """One `optim.accumulate`, as it stands before a call."""

    leaves: Leaves
    calls: int
    closes: bool
    takes_mean: bool
    grad_sum: Leaves


def windows_of(
    stage: Stage, state: Any, params: Leaves, outer: bool = False
) -> Iterator[SumWindow]:
    if isinstance(state, AccumulateState) and max(stage.window, stage.first_window) > 1:
        if outer:
            raise ValueError("a trace cannot follow one optim.accumulate inside another")
        outer, calls = True, int(unbox(state.calls))
        length = stage.window if unbox(state.windows) else stage.first_window
        takes_mean = getattr(stage, "reduce", None) == "mean"
        yield SumWindow(params, calls, calls + 1 >= length, takes_mean, flatten(state.grad_sum))
    for child in stage.children(state, params):
        yield from windows_of(child.stage, child.state, child.params, outer)


class GradientSums:
    """The optimizer has its own sums, but a clip around it would have changed those."""

    def __init__(self) -> None:
        self._sums: dict[str, jax.Array | None] = {}

    def forget(self) -> None:
        self._sums = {}

    def add(self, window: SumWindow, names: Leaves, grads: Arrays) -> Arrays:
        """The gradients that the window hands on, if this call closes it."""
        closed = {}
        for name in window.leaves.only(names):
            total = None
            if window.calls:  # the recording may have begun inside the window
                total = self._sums.pop(name, window.grad_sum[name])
            if name in grads:
                total = widen(grads[name]) if total is None else total + widen(grads[name])
            if not window.closes:
                # A copy, since the loop may donate the gradients.
                self._sums[name] = None if total is None else total.copy()
            elif total is not None:
                closed[name] = total / (window.calls + 1) if window.takes_mean else total
        return closed
