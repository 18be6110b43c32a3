"""The driver that all rules share: dtypes, schedules, counters, and leaves that do not move."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import placement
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
from functrain._core.cpu import PerLeaf
from functrain._core.leaves import Leaves, flatten, is_box, quoted, refuse, unbox
from functrain._core.placement import counter, filled_like
from functrain._core.sharding import in_place_of, kept_whole, varying_axes
from functrain._core.tensors import plain
from functrain._core.tracing import once_per_shape
from functrain._core.types import Arrays, DType, Flag, PyTree, Scalar, Schedule, Selector, Shape
from functrain._mapping.packing import Packing
from functrain.optim.stages.rule import Options, Rule
from functrain.optim.stages.stage import (
    Call,
    Child,
    Innermost,
    OptaxFields,
    Wrapper,
    check_state_type,
    vector_order,
    with_grad_norms,
)
from functrain.optim.stages.states import PlateauState, in_place_of_counter
from functrain.optim.stages.tensor_view import (
    TensorView,
    ViewValues,
    apply_rule,
    refuse_hidden_tensors,
    slot_shapes,
    views_of,
)
from functrain.schedules import Plateau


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
        refuse_hidden_tensors(self.rule, params)
        trees = dict.fromkeys(self.rule.slots)
        for field, slot in self.rule.slots.items():
            if slot is None:
                continue
            arrays = {}
            for name, shape in shapes[field].items():
                arrays[name] = filled_like(params[name], slot.fill, shape)
            # `optax.tree_map_params` finds the slots by giving `init` a tree without leaves.
            if arrays or not params.source.leaves:
                trees[field] = params.state_tree(arrays)
        return self.rule.state_type(count=counter(), step=counter((len(params),)), **trees)

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        views = views_of(self.rule, params)
        slot_trees = self._slot_trees(state, params, views)
        options = self.options_at(state.count)
        if self.rule.needs_grad_norm and params:
            norms = with_grad_norms(self, grads, params, call).grad_norms
            options["grad_norm"] = norms[next(iter(params))]
        step = _DriverStep(self.rule, options, state, grads, params, slot_trees, call)

        undecayed = self.undecayed(params)
        for position, name in enumerate(vector_order(params)):
            view = views[name]
            if name == view.leaves[0]:
                step.update(view, position, undecayed)

        if self.rule.shared_step:
            is_counted = negate(call.skipped)
        else:
            is_counted = stack_flags([step.moves(views[name]) for name in vector_order(params)])
        trees = {field: tree.merge(step.new_slots[field]) for field, tree in slot_trees.items()}
        return step.new_params, state._replace(
            count=increment(state.count, negate(call.pauses_schedules)),
            step=increment(state.step, is_counted),
            **trees,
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
        self, params: Leaves, views: Mapping[str, TensorView]
    ) -> dict[str, dict[str, Shape]]:
        """For each slot, its shape for each leaf that has it."""
        shapes: dict[str, dict[str, Shape]] = {field: {} for field in self.rule.slots}
        for name, param in params.items():
            for field, shape in slot_shapes(self.rule, views[name], name, np.shape(param)).items():
                shapes[field][name] = shape
        return shapes

    def _slot_trees(
        self, state: Any, params: Leaves, views: Mapping[str, TensorView]
    ) -> dict[str, Leaves]:
        check_state_type(state, self.rule.state_type)
        trees, problems = {}, []
        for field, expected_shapes in self._slot_shapes(params, views).items():
            trees[field] = flatten(getattr(state, field))
            shapes = {name: np.shape(array) for name, array in trees[field].items()}
            for name in expected_shapes | shapes:
                expected, found = expected_shapes.get(name, "nothing"), shapes.get(name, "nothing")
                if expected != found:
                    problems.append(
                        f"{field} of {quoted(name)}: expected {expected}, found {found}"
                    )
        counts = np.shape(unbox(state.step))
        if counts != (len(params),):
            problems.append(f"step: expected {len(params)} counts, found {counts}")
        refuse("the state was made for other parameters or options", problems)
        return trees

    def __repr__(self) -> str:
        options = dict(self.rule.options)
        if self.no_decay:
            options["no_decay"] = self.no_decay
        return f"{self.rule.name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"


class _DriverStep:
    """One call of a driver, which gathers the new parameters and slots view by view."""

    def __init__(
        self,
        rule: Rule,
        options: dict[str, Any],
        state: Any,
        grads: Arrays,
        params: Leaves,
        slots: Mapping[str, Leaves],
        call: Call,
    ) -> None:
        self._rule, self._call = rule, call
        self._grads, self._params, self._slots = grads, params, slots
        self._functions = _UpdateFunctions(rule, options, state)
        self._leaf_moves = _which_leaves_move(grads, params, call)
        self.new_params: Arrays = {}
        self.new_slots: dict[str, Arrays] = {field: {} for field in slots}

    def moves(self, view: TensorView) -> Flag:
        """A tensor that is split over several leaves takes a step if any has a gradient."""
        if len(view.leaves) == 1:
            return self._leaf_moves[view.leaves[0]]
        return any_of([self._leaf_moves[name] for name in view.leaves])

    def update(self, view: TensorView, position: int, undecayed: Leaves) -> None:
        """`position` is that of the view's first leaf in `vector_order`."""
        name = view.leaves[0]
        param, moves = self._params[name], self.moves(view)
        if moves is False or np.size(param) == 0:
            return
        if self._rule.sparse_rows:
            rows = self._call.touched_rows(name, self._grads[name])
            moves = both(moves, jnp.expand_dims(rows, range(1, np.ndim(param))))
        old = self._values_of(view)
        decays = self._decays(view, undecayed)
        function = self._functions.get(working_dtype(param), decays, view.packing)
        condition = None if moves is True else moves
        new = function(old, self._grads_of(view), PerLeaf.position(position), condition)
        for leaf, new_param, new_slots in zip(view.leaves, new.params, new.slots, strict=True):
            if len(view.leaves) > 1:
                new_param = select(self._leaf_moves[leaf], new_param, self._params[leaf])
            self._keep(leaf, new_param, new_slots)

    def _values_of(self, view: TensorView) -> ViewValues:
        values = ViewValues(params=[], slots=[])
        for name in view.leaves:
            param = self._params[name]
            if self._rule.whole_tensor:
                check_not_split(self._rule, name, param)
            slots = {field: tree[name] for field, tree in self._slots.items() if name in tree}
            values.params.append(param)
            values.slots.append(slots)
        return values

    def _grads_of(self, view: TensorView) -> list[jax.Array]:
        """A leaf that takes no part in its tensor's step has a gradient of zero there."""
        if len(view.leaves) == 1:
            return [self._grads[view.leaves[0]]]
        grads = []
        for name in view.leaves:
            grad = self._grads.get(name, self._params[name])
            grads.append(select(self._leaf_moves[name], grad, jnp.zeros_like(grad)))
        return grads

    def _decays(self, view: TensorView, undecayed: Leaves) -> bool:
        selected = [name for name in view.leaves if name in undecayed]
        if selected and len(selected) < len(view.leaves):
            raise ValueError(
                f"{list(view.leaves)} are one tensor to {self._rule.name}, "
                f"but no_decay selects only {selected}"
            )
        return not selected

    def _keep(self, name: str, param: jax.Array, slots: Arrays) -> None:
        """Each new array takes the sharding of the one that it replaces."""
        self.new_params[name] = in_place_of(param, self._params[name])
        for field in sorted(slots):
            slot = slots[field]
            if np.ndim(slot) not in (0, np.ndim(param)):  # `init` does not split such a slot
                slot = kept_whole(slot)
            self.new_slots[field][name] = in_place_of(slot, self._slots[field][name])


class _UpdateFunctions:
    """The functions that update a view in one step. Views that are alike share a traced one."""

    def __init__(self, rule: Rule, options: dict[str, Any], state: Any) -> None:
        self._rule, self._options, self._count = rule, options, state.count
        self._steps = increment(state.step).astype(int)  # int64 under x64, to give float64 powers
        self._factors: Mapping[str, Scalar] = {}
        if rule.precompute is not None:
            self._factors = rule.precompute(Options(**options), self._steps.astype(widest_float()))
        self.get = functools.cache(self._new_function)

    def _new_function(
        self, dtype: DType, decays: bool, packing: Packing | None
    ) -> Callable[..., ViewValues]:
        options = {**self._options, **self._factors}
        if not decays:
            options["weight_decay"] = 0.0
        options = {key: _cast(value, dtype) for key, value in options.items()}
        vectors = {key: options[key] for key, value in self._factors.items() if np.ndim(value)}
        per_leaf = PerLeaf((vectors, self._steps), self._count)

        def update(
            old: ViewValues, grads: list[jax.Array], position: jax.Array, moves: jax.Array | None
        ) -> ViewValues:
            factors, step = per_leaf.at(position)
            own_options = Options(**{**options, **factors})
            wide = ViewValues(list(map(widen, old.params)), jax.tree.map(jnp.asarray, old.slots))
            grads = [jnp.asarray(grad, dtype) for grad in grads]
            new = apply_rule(self._rule, packing, wide, grads, own_options, step)
            for index, param in enumerate(old.params):
                new.params[index] = new.params[index].astype(dtype_of(param))
            if moves is not None:
                new = jax.tree.map(functools.partial(select, moves), new, old)
            return new

        return once_per_shape(update)


def check_not_split(rule: Rule, name: str, param: jax.Array) -> None:
    if varying_axes(param):
        raise ValueError(
            f"{rule.name} needs all of {quoted(name)}, but shard_map split it along "
            f"{varying_axes(param)}. Step outside the shard_map."
        )


def _which_leaves_move(grads: Arrays, params: Leaves, call: Call) -> dict[str, Flag]:
    not_skipped = negate(call.skipped)
    moves: dict[str, Flag] = dict.fromkeys(params, False)
    by_flag: dict[int, Flag] = {}  # most leaves share one flag, and so one operation
    for name in grads:
        flag = call.active[name]
        if id(flag) not in by_flag:
            by_flag[id(flag)] = both(flag, not_skipped)
        moves[name] = by_flag[id(flag)]
    return moves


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


class OnPlateau(Wrapper):
    """Its child is the rule at the plateau's current rate, so whoever walks it sees that rate."""

    state_type = PlateauState

    def __init__(self, driver: Driver, plateau: Plateau) -> None:
        super().__init__(driver)
        self.driver, self.plateau = driver, plateau

    def init(self, params: Leaves) -> PlateauState:
        return PlateauState(jax.tree.map(placement.copy, self.plateau), self.driver.init(params))

    def children(self, state: Any, params: Leaves) -> list[Child]:
        inner_state = self._inner_state(state)
        return [Child("", self._at_rate(state), inner_state, params)]

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        (child,) = self.children(state, params)
        moved, inner = child.stage.step(grads, child.state, params, call)
        return moved, state._replace(inner=inner)

    def rates(self, state: Any) -> dict[str, jax.Array]:
        return self._at_rate(state).rates(self._inner_state(state))

    def _at_rate(self, state: PlateauState) -> Driver:
        rate = jax.tree.map(unbox, state.plateau.lr, is_leaf=is_box)
        if isinstance(rate, jax.ShapeDtypeStruct):  # `describe` has a state without values
            return self.driver
        driver, rule = copy.copy(self.driver), self.driver.rule
        driver.rule = dataclasses.replace(rule, options={**rule.options, "lr": rate})
        return driver

    def __repr__(self) -> str:
        return f"{self.driver!r} on {self.plateau!r}"
