"""The driver that all rules share: dtypes, decay, `maximize`, counters and gating."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import cpu
from functrain._core.layers import layout_name
from functrain._core.leaves import Leaves, flatten, refuse, shown, unbox
from functrain._core.numerics import (
    both,
    dtype_of,
    increment,
    is_zero,
    negate,
    select,
    stack_flags,
    widen,
    widest_float,
    working_dtype,
)
from functrain._core.placement import counter, filled_like
from functrain._core.selectors import check_selector
from functrain._core.sharding import in_place_of, varying_axes
from functrain._core.tracing import once_per_shape
from functrain._core.types import Arrays, Flag, Schedule, Selector
from functrain.optim._rows import touched_rows
from functrain.optim._rule import Leaf, Options, Rule
from functrain.optim._stage import Call, Stage, check_state_type


class Driver(Stage):
    """Applies a rule to each leaf, in one pass.

    In the state, `count` feeds schedules. `step` feeds bias correction: it holds every leaf's
    number of updates, in the order of their sorted names. One vector in place of a scalar a leaf
    saves a buffer and several kernels for each.
    """

    def __init__(self, rule: Rule, no_decay: Selector | None) -> None:
        self.rule, self.takes_rows = rule, rule.takes_rows
        self.no_decay = () if no_decay is None else check_selector("no_decay", no_decay)

    def init(self, params: Leaves) -> Any:
        self.undecayed(params)  # a bad glob fails here, before the first step
        fields: dict[str, Arrays] = {field: {} for field in self.slot_names}
        for name, param in params.items():
            for field, slot in self.rule.slots(name, np.shape(param)).items():
                fields[field][name] = filled_like(param, slot.fill, slot.shape)
        trees = {
            field: params.build(values) if values else None for field, values in fields.items()
        }
        return self.rule.state_type(count=counter(), step=counter((len(params),)), **trees)

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        fields = self.read_slots(state, params)
        options = self.options_at(state.count)
        factors = self.rule.factors(
            Options(**options), increment(state.step).astype(widest_float())
        )
        undecayed, going = self.undecayed(params), negate(call.skipped)

        @functools.cache
        def update_for(dtype: np.dtype[Any], decays: bool, kind: str) -> Callable[..., Any]:
            decay = options.get("weight_decay", 0.0) if decays else 0.0
            shrink = 1.0 if is_zero(decay) else 1 - options["lr"] * decay
            numbers = _cast_numbers(
                {**options, "weight_decay": decay, "shrink": shrink, **factors}, dtype
            )
            vectors = {key: numbers[key] for key, value in factors.items() if np.ndim(value)}

            def update(param: Any, grad: Any, slots: Arrays, position: Any, gate: Any) -> Any:
                own = cpu.elements_at(vectors, position, state.count)
                leaf = Leaf(kind, widen(param), jnp.asarray(grad, dtype), slots)
                new_param, new_slots = self._update(leaf, Options(**(numbers | own)))
                new = new_param.astype(dtype_of(param)), new_slots
                return (
                    new
                    if gate is None
                    else jax.tree.map(functools.partial(select, gate), new, (param, slots))
                )

            return once_per_shape(update)

        moved: Arrays = {}
        written: dict[str, Arrays] = {field: {} for field in fields}
        gates: list[Flag] = []
        distinct = {id(flag): flag for flag in call.active.values()}  # most leaves share one
        gate_of = {key: both(flag, going) for key, flag in distinct.items()}
        for index, name in enumerate(sorted(params)):
            gates.append(gate := gate_of[id(call.active[name])] if name in grads else False)
            if gate is False or np.size(params[name]) == 0:
                continue
            param, grad = params[name], grads[name]
            if self.rule.needs_whole_leaf and (axes := varying_axes(param)):
                raise ValueError(
                    f"{self.rule.name} needs all of {shown(name)}, but shard_map split it along "
                    f"{axes}. Step outside the shard_map."
                )
            if self.takes_rows:
                rows = touched_rows(call.rows, name, grad)
                gate = both(gate, jnp.expand_dims(rows, range(1, np.ndim(param))))
            slots = {field: values[name] for field, values in fields.items() if name in values}
            update = update_for(working_dtype(param), name not in undecayed, layout_name(name))
            new = update(param, grad, slots, cpu.position(index), None if gate is True else gate)
            moved[name], new_slots = jax.tree.map(in_place_of, new, (param, slots))
            for field, value in new_slots.items():
                written[field][name] = value
        return moved, state._replace(
            count=increment(state.count, negate(call.held)),
            step=increment(state.step, stack_flags(gates)),
            **{field: fields[field].merge(values) for field, values in written.items()},
        )

    def _update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        param, grad = leaf.param, -leaf.grad if getattr(o, "maximize", False) else leaf.grad
        if not is_zero(o.weight_decay):
            if self.rule.decay == "gradient":
                grad = grad + o.weight_decay * param
            elif self.rule.decay == "weight":
                param = param * o.shrink
        return self.rule.update(leaf._replace(param=param, grad=grad), o)

    def rates(self, state: Any) -> dict[str, jax.Array]:
        check_state_type(state, self.rule.state_type)
        return {"": jnp.asarray(self.options_at(unbox(state.count))["lr"], widest_float())}

    def schedules(self) -> dict[str, Schedule]:
        return {"": lambda count: self.options_at(count)["lr"]}

    def options_at(self, count: Any) -> dict[str, Any]:
        """The rule's options, with each schedule's value for the update numbered `count`."""

        def resolve(option: Any) -> Any:
            if isinstance(option, tuple):
                return tuple(map(resolve, option))
            if callable(option):
                option = option(count)
            return jnp.asarray(option, widest_float()) if isinstance(option, jax.Array) else option

        return {key: resolve(option) for key, option in self.rule.options.items()}

    def undecayed(self, params: Leaves) -> Leaves:
        return params.select(self.no_decay, "no_decay")

    @property
    def slot_names(self) -> list[str]:
        return [field for field in self.rule.state_type._fields if field not in ("count", "step")]

    def read_slots(self, state: Any, params: Leaves) -> dict[str, Leaves]:
        """Each slot's arrays by leaf name, checked against what `init` would make."""
        check_state_type(state, self.rule.state_type)
        fields = {field: flatten(getattr(state, field)) for field in self.slot_names}
        found = {
            (f, name): np.shape(x) for f, values in fields.items() for name, x in values.items()
        }
        expected = {
            (field, name): np.shape(param) if slot.shape is None else slot.shape
            for name, param in params.items()
            for field, slot in self.rule.slots(name, np.shape(param)).items()
        }
        problems = [
            f"{field} of {shown(name)}: expected {expected.get((field, name), 'nothing')}, "
            f"found {found.get((field, name), 'nothing')}"
            for field, name in {**expected, **found}
            if expected.get((field, name)) != found.get((field, name))
        ]
        if np.shape(state.step) != (len(params),):
            problems.append(f"step: expected {len(params)} counts, found {np.shape(state.step)}")
        refuse("the state was made for other parameters or options", problems)
        return fields

    def __repr__(self) -> str:
        options = {**self.rule.options, **({"no_decay": self.no_decay} if self.no_decay else {})}
        return f"{self.rule.name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"


def _cast_numbers(numbers: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    def cast(value: Any) -> Any:
        is_float = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
        return value.astype(dtype) if is_float else value

    return {
        key: tuple(map(cast, value)) if isinstance(value, tuple) else cast(value)
        for key, value in numbers.items()
    }
