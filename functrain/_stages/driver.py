"""The driver that all rules share: dtypes, schedules, counters, and leaves that do not move."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._base.types import Arrays, DType, Flag, Scalar, Schedule, Selector
from functrain._mapping.layouts import Layout
from functrain._numerics.arithmetic import (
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
from functrain._numerics.placement import counter, filled_like
from functrain._stages.rows import touched_rows
from functrain._stages.rule import Options, Rule, Updated
from functrain._stages.stage import Call, Stage, check_state_type, vector_order
from functrain._stages.tensor_view import apply_rule, layout_for, slot_shapes
from functrain._trees.leaves import Leaves, flatten, refuse, shown, unbox
from functrain._xla.per_leaf import PerLeaf
from functrain._xla.sharding import in_place_of, varying_axes
from functrain._xla.tracing import once_per_shape


class Driver(Stage):
    """Applies a rule to each leaf, in one pass.

    In the state, `count` feeds schedules. `step` feeds bias correction: it holds every leaf's
    number of updates, in `vector_order`. One vector in place of a scalar a leaf saves a buffer and
    several kernels for each.
    """

    def __init__(self, rule: Rule, no_decay: Selector) -> None:
        self.rule, self.no_decay, self.takes_rows = rule, no_decay, rule.sparse_rows

    def init(self, params: Leaves) -> Any:
        self.undecayed(params)  # a bad glob fails here, before the first step
        shapes = {name: slot_shapes(self.rule, name, np.shape(p)) for name, p in params.items()}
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
        slot_trees = self.slot_trees(state, params)
        update_leaf = _LeafUpdates(self.rule, self.options_at(state.count), state)
        undecayed, gates = self.undecayed(params), _gates(grads, params, call)
        moved: Arrays = {}
        written: dict[str, Arrays] = {field: {} for field in slot_trees}
        for index, (name, gate) in enumerate(gates.items()):
            param = params[name]
            if gate is False or np.size(param) == 0:
                continue
            self._check_whole(name, param)
            if self.takes_rows:
                rows = touched_rows(call.rows, name, grads[name])
                gate = both(gate, jnp.expand_dims(rows, range(1, np.ndim(param))))
            slots = {field: tree[name] for field, tree in slot_trees.items() if name in tree}
            new = update_leaf(name, index, param, grads[name], slots, name not in undecayed, gate)
            moved[name], new_slots = jax.tree.map(in_place_of, new, (param, slots))
            for field, value in new_slots.items():
                written[field][name] = value
        return moved, state._replace(
            count=increment(state.count, negate(call.pauses_schedules)),
            step=increment(state.step, stack_flags(list(gates.values()))),
            **{field: slot_trees[field].merge(values) for field, values in written.items()},
        )

    def rates(self, state: Any) -> dict[str, jax.Array]:
        check_state_type(state, self.rule.state_type)
        return {
            group: jnp.asarray(schedule(unbox(state.count)), widest_float())
            for group, schedule in self.schedules().items()
        }

    def schedules(self) -> dict[str, Schedule]:
        if "lr" not in self.rule.options:
            return {}
        return {"": lambda count: _value_at(self.rule.options["lr"], count)}

    def options_at(self, count: Any) -> dict[str, Any]:
        """The rule's options, with each schedule's value for the update numbered `count`."""
        return {key: _value_at(option, count) for key, option in self.rule.options.items()}

    def undecayed(self, params: Leaves) -> Leaves:
        return params.select(self.no_decay, "no_decay")

    def slot_trees(self, state: Any, params: Leaves) -> dict[str, Leaves]:
        """Each slot's arrays by leaf name, checked against what `init` would make."""
        check_state_type(state, self.rule.state_type)
        trees = {field: flatten(getattr(state, field)) for field in self.rule.slots}
        expected, found = {}, {}
        for name, param in params.items():
            for field, shape in slot_shapes(self.rule, name, np.shape(param)).items():
                expected[field, name] = shape
        for field, tree in trees.items():
            for name, array in tree.items():
                found[field, name] = np.shape(array)
        problems = [
            f"{field} of {shown(name)}: expected {expected.get((field, name), 'nothing')}, "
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
                f"{self.rule.name} needs all of {shown(name)}, but shard_map split it along "
                f"{varying_axes(param)}. Step outside the shard_map."
            )

    def __repr__(self) -> str:
        options = dict(self.rule.options)
        if self.no_decay:
            options["no_decay"] = self.no_decay
        return f"{self.rule.name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"


class _LeafUpdates:
    """One step's update of a leaf. Leaves that are alike share one traced function."""

    def __init__(self, rule: Rule, options: dict[str, Any], state: Any) -> None:
        self._rule, self._options, self._count = rule, options, state.count
        self._steps = increment(state.step).astype(int)  # int64 under x64, to give float64 powers
        self._factors: Mapping[str, Scalar] = {}
        if rule.precompute is not None:
            self._factors = rule.precompute(Options(**options), self._steps.astype(widest_float()))
        self._function_for = functools.cache(self._new_function)

    def __call__(
        self,
        name: str,
        index: int,
        param: jax.Array,
        grad: jax.Array,
        slots: Arrays,
        decays: bool,
        gate: Flag,
    ) -> Updated:
        layout = layout_for(self._rule, name, np.shape(param))
        update = self._function_for(working_dtype(param), decays, layout)
        return update(param, grad, slots, PerLeaf.position(index), None if gate is True else gate)

    def _new_function(self, dtype: DType, decays: bool, layout: Layout) -> Callable[..., Updated]:
        options = {**self._options, **self._factors}
        if not decays:
            options["weight_decay"] = 0.0
        options = {key: _cast(value, dtype) for key, value in options.items()}
        vectors = {key: options[key] for key, value in self._factors.items() if np.ndim(value)}
        per_leaf = PerLeaf((vectors, self._steps), self._count)

        def update(param: Any, grad: Any, slots: Arrays, position: Any, gate: Any) -> Updated:
            factors, step = per_leaf.at(position)
            new_param, new_slots = apply_rule(
                self._rule,
                layout,
                widen(param),
                jnp.asarray(grad, dtype),
                jax.tree.map(jnp.asarray, slots),
                Options(**{**options, **factors}),
                step,
            )
            new = new_param.astype(dtype_of(param)), new_slots
            if gate is not None:
                new = jax.tree.map(functools.partial(select, gate), new, (param, slots))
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
