"""The driver that all rules share: dtypes, schedules, counters, and leaves that do not move."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import (
    any_of,
    both,
    dtype_of,
    increment,
    negate,
    select,
    stack_flags,
    widen,
    widest_float,
    working_dtype,
)
from functrain._core.leaves import Leaves, quoted, refuse, unbox
from functrain._core.per_leaf import PerLeaf
from functrain._core.placement import counter, filled_like
from functrain._core.sharding import in_place_of, kept_whole, varying_axes
from functrain._core.tensors import plain
from functrain._core.tracing import once_per_shape
from functrain._core.types import Arrays, DType, Flag, PyTree, Scalar, Schedule, Selector, Shape
from functrain._mapping.packing import Packing
from functrain.optim.stages.applying import Held, apply_rule
from functrain.optim.stages.hidden_tensors import warn_of_hidden_tensors
from functrain.optim.stages.optax_state import OptaxFields
from functrain.optim.stages.rows import touched_rows
from functrain.optim.stages.rule import Options, Rule
from functrain.optim.stages.stage import (
    Call,
    Innermost,
    check_state_type,
    vector_order,
    with_grad_norms,
)
from functrain.optim.stages.states import in_place_of_counter
from functrain.optim.stages.tensor_view import View, slot_shapes, views_of


class Driver(Innermost):
    """Applies a rule to each leaf, in one pass.

    In the state, `count` feeds schedules. `step` feeds bias correction: it holds every leaf's
    number of updates, in `vector_order`. One vector in place of a scalar a leaf saves a buffer and
    several kernels for each.
    """

    rule: Rule

    def __init__(self, rule: Rule, no_decay: Selector) -> None:
        self.rule, self.no_decay, self.takes_rows = rule, no_decay, rule.sparse_rows

    def init(self, params: Leaves) -> Any:
        self.undecayed(params)  # a bad glob fails here, before the first step
        shapes = self._slot_shapes(params, views_of(self.rule, params))
        warn_of_hidden_tensors(self.rule, params)
        trees = dict.fromkeys(self.rule.slots)
        for field, slot in self.rule.slots.items():
            if slot is None:
                continue
            arrays = {
                name: filled_like(param, slot.fill, shapes[name][field])
                for name, param in params.items()
                if field in shapes[name]
            }
            # `optax.tree_map_params` finds the slots by giving `init` a tree without leaves.
            if arrays or not params.source.leaves:
                trees[field] = params.build(arrays)
        return self.rule.state_type(count=counter(), step=counter((len(params),)), **trees)

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        views = views_of(self.rule, params)
        slot_trees = self._slot_trees(state, params, views)
        options = self.options_at(state.count)
        if self.rule.needs_grad_norm and params:
            norms = with_grad_norms(self, grads, params, call).grad_norms
            options["grad_norm"] = norms[next(iter(params))]
        updates = _Updates(self.rule, options, state)
        undecayed, own_gates = self.undecayed(params), _gates(grads, params, call)
        gates = {name: _gate_of_view(views[name], own_gates) for name in own_gates}
        moved: Arrays = {}
        written: dict[str, Arrays] = {field: {} for field in slot_trees}
        for index, (name, gate) in enumerate(gates.items()):
            view = views[name]
            if gate is False or name != view.leaves[0] or np.size(params[name]) == 0:
                continue
            old = Held([], [])
            for leaf in view.leaves:
                self._check_whole(leaf, params[leaf])
                old.params.append(params[leaf])
                old.slots.append({f: tree[leaf] for f, tree in slot_trees.items() if leaf in tree})
            if self.takes_rows:
                rows = touched_rows(call.rows, name, grads[name])
                gate = both(gate, jnp.expand_dims(rows, range(1, np.ndim(params[name]))))
            update = updates.function_for(
                working_dtype(params[name]), self._decays(view, undecayed), view.packing
            )
            new = update(
                old,
                _grads_of_view(view, grads, params, own_gates),
                PerLeaf.position(index),
                None if gate is True else gate,
            )
            for leaf, param, slots, old_slots in zip(view.leaves, *new, old.slots, strict=True):
                if len(view.leaves) > 1:
                    param = select(own_gates[leaf], param, params[leaf])
                moved[leaf] = in_place_of(param, params[leaf])
                for field in sorted(slots):
                    slot = slots[field]
                    if 0 < np.ndim(slot) != np.ndim(param):  # `init` does not split such a slot
                        slot = kept_whole(slot)
                    written[field][leaf] = in_place_of(slot, old_slots[field])
        counted = negate(call.skipped) if self.rule.shared_step else stack_flags([*gates.values()])
        return moved, state._replace(
            count=increment(state.count, negate(call.pauses_schedules)),
            step=increment(state.step, counted),
            **{field: slot_trees[field].merge(values) for field, values in written.items()},
        )

    def rates(self, state: Any) -> dict[str, jax.Array]:
        check_state_type(state, self.rule.state_type)
        return {
            group: jnp.asarray(schedule(unbox(state.count)), widest_float())
            for group, schedule in self.schedules().items()
        }

    def schedules(self) -> dict[str, Schedule]:
        lr = self.rule.options.get("lr")
        if lr is None:
            return {}
        return {"": lr if callable(lr) else lambda count: lr}

    def leaves_by_norm(self, params: Leaves) -> dict[str, list[str]]:
        return {self.rule.name: list(params)} if self.rule.needs_grad_norm else {}

    def options_at(self, count: Any) -> dict[str, Any]:
        """The rule's options, with each schedule's value for the update numbered `count`."""
        return {key: _value_at(option, count) for key, option in self.rule.options.items()}

    def undecayed(self, params: Leaves) -> Leaves:
        return params.select(self.no_decay, "no_decay")

    def options_by_leaf(self, state: Any, params: Leaves) -> dict[str, dict[str, Any]]:
        options = {key: plain(value) for key, value in self.options_at(unbox(state.count)).items()}
        undecayed = {**options, "weight_decay": 0.0}
        return dict.fromkeys(params, options) | dict.fromkeys(self.undecayed(params), undecayed)

    def slots(self, state: Any, params: Leaves, fields: OptaxFields) -> dict[str, Leaves]:
        """Checked against what `init` would make."""
        return self._slot_trees(state, params, views_of(self.rule, params))

    def update_counts(self, state: Any, params: Leaves, fields: OptaxFields) -> jax.Array:
        counts: jax.Array = unbox(state.step)
        return counts

    def with_slots(
        self,
        state: Any,
        trees: Mapping[str, PyTree],
        counts: Mapping[str, Any],
        fields: OptaxFields,
    ) -> Any:
        return state._replace(step=in_place_of_counter(state.step, list(counts.values())), **trees)

    def position(self, state: Any, fields: OptaxFields) -> int:
        return int(unbox(state.count))

    def with_position(self, state: Any, position: int, fields: OptaxFields) -> Any:
        return state._replace(count=in_place_of_counter(state.count, position))

    def _slot_shapes(
        self, params: Leaves, views: Mapping[str, View]
    ) -> dict[str, dict[str, Shape]]:
        return {
            name: slot_shapes(self.rule, views[name], name, np.shape(param))
            for name, param in params.items()
        }

    def _slot_trees(
        self, state: Any, params: Leaves, views: Mapping[str, View]
    ) -> dict[str, Leaves]:
        check_state_type(state, self.rule.state_type)
        trees = {field: params.flatten_alike(getattr(state, field)) for field in self.rule.slots}
        expected, found = {}, {}
        for name, shapes in self._slot_shapes(params, views).items():
            for field, shape in shapes.items():
                expected[field, name] = shape
        for field, tree in trees.items():
            for name, array in tree.items():
                found[field, name] = np.shape(array)
        problems = [
            f"{field} of {quoted(name)}: expected {expected.get((field, name), 'nothing')}, "
            f"found {found.get((field, name), 'nothing')}"
            for field, name in {**expected, **found}
            if expected.get((field, name)) != found.get((field, name))
        ]
        counts = np.shape(unbox(state.step))
        if counts != (len(params),):
            problems.append(f"step: expected {len(params)} counts, found {counts}")
        refuse("the state was made for other parameters or options", problems)
        return trees

    def _check_whole(self, name: str, param: jax.Array) -> None:
        if self.rule.whole_tensor and varying_axes(param):
            raise ValueError(
                f"{self.rule.name} needs all of {quoted(name)}, but shard_map split it along "
                f"{varying_axes(param)}. Step outside the shard_map."
            )

    def _decays(self, view: View, undecayed: Leaves) -> bool:
        selected = [name for name in view.leaves if name in undecayed]
        if selected and len(selected) < len(view.leaves):
            raise ValueError(
                f"{list(view.leaves)} are one tensor to {self.rule.name}, "
                f"but no_decay selects only {selected}"
            )
        return not selected

    def __repr__(self) -> str:
        options = dict(self.rule.options)
        if self.no_decay:
            options["no_decay"] = self.no_decay
        return f"{self.rule.name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"


class _Updates:
    """One step's update of a view. Views that are alike share one traced function."""

    def __init__(self, rule: Rule, options: dict[str, Any], state: Any) -> None:
        self._rule, self._options, self._count = rule, options, state.count
        self._steps = increment(state.step).astype(int)  # int64 under x64, to give float64 powers
        self._factors: Mapping[str, Scalar] = {}
        if rule.precompute is not None:
            self._factors = rule.precompute(Options(**options), self._steps.astype(widest_float()))
        self.function_for = functools.cache(self._new_function)

    def _new_function(
        self, dtype: DType, decays: bool, packing: Packing | None
    ) -> Callable[..., Held]:
        options = {**self._options, **self._factors}
        if not decays:
            options["weight_decay"] = 0.0
        options = {key: _cast(value, dtype) for key, value in options.items()}
        vectors = {key: options[key] for key, value in self._factors.items() if np.ndim(value)}
        per_leaf = PerLeaf((vectors, self._steps), self._count)

        def update(old: Held, grads: list[jax.Array], position: Any, gate: Any) -> Held:
            factors, step = per_leaf.at(position)
            new = apply_rule(
                self._rule,
                packing,
                Held(list(map(widen, old.params)), jax.tree.map(jnp.asarray, old.slots)),
                [jnp.asarray(grad, dtype) for grad in grads],
                Options(**{**options, **factors}),
                step,
            )
            pairs = zip(new.params, old.params, strict=True)
            new = Held([param.astype(dtype_of(before)) for param, before in pairs], new.slots)
            if gate is not None:
                new = jax.tree.map(functools.partial(select, gate), new, old)
            return new

        return once_per_shape(update)


def _gates(grads: Arrays, params: Leaves, call: Call) -> dict[str, Flag]:
    """For each leaf, in `vector_order`, whether this call updates it."""
    going = negate(call.skipped)
    distinct = {id(flag): flag for flag in call.active.values()}  # most leaves share one
    gate_of = {key: both(flag, going) for key, flag in distinct.items()}
    gates: dict[str, Flag] = dict.fromkeys(vector_order(params), False)
    for name in grads:
        gates[name] = gate_of[id(call.active[name])]
    return gates


def _gate_of_view(view: View, gates: Mapping[str, Flag]) -> Flag:
    """A tensor that is split over several leaves takes a step if any of them has a gradient."""
    if len(view.leaves) == 1:
        return gates[view.leaves[0]]
    return any_of([gates[name] for name in view.leaves])


def _grads_of_view(
    view: View, grads: Arrays, params: Leaves, gates: Mapping[str, Flag]
) -> list[jax.Array]:
    """A leaf that takes no part in its tensor's step has a gradient of zero there."""
    if len(view.leaves) == 1:
        return [grads[view.leaves[0]]]
    counted = []
    for name in view.leaves:
        grad = grads.get(name, params[name])
        counted.append(select(gates[name], grad, jnp.zeros_like(grad)))
    return counted


def _value_at(option: Any, count: Any) -> Any:
    if isinstance(option, tuple):
        return tuple(_value_at(item, count) for item in option)
    value = option(count) if callable(option) else option
    return jnp.asarray(value, widest_float()) if isinstance(value, jax.Array) else value


def _cast(value: Any, dtype: DType) -> Any:
    """Python numbers stay as they are, so that complements and logs keep float64's digits."""
    if isinstance(value, tuple):
        return tuple(_cast(item, dtype) for item in value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return value.astype(dtype)
    return value
