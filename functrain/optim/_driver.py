"""The driver that all rules share: dtypes, decay, `maximize`, counters and gating."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import Leaves, flatten, refuse, shown, unbox
from functrain._core.numerics import (
    both,
    dtype_of,
    increment,
    is_zero,
    negate,
    replace_if,
    stack_flags,
    widen,
    widest_float,
    working_dtype,
)
from functrain._core.placement import counter, filled_like
from functrain._core.selectors import check_selector
from functrain._core.sharding import varying_axes
from functrain._core.types import Arrays, Flag, Selector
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
        factors = self.rule.factors(Options(**options), (state.step + 1).astype(widest_float()))
        undecayed, going = self.undecayed(params), negate(call.skipped)

        @functools.cache
        def numbers(dtype: np.dtype[Any], decays: bool) -> tuple[dict[str, Any], dict[str, Any]]:
            decay = options.get("weight_decay", 0.0) if decays else 0.0
            shrink = 1.0 if is_zero(decay) else 1 - options["lr"] * decay
            shared = {**options, "weight_decay": decay, "shrink": shrink}
            return _cast_numbers(shared, dtype), _cast_numbers(factors, dtype)

        moved: Arrays = {}
        written: dict[str, Arrays] = {field: {} for field in fields}
        gates: list[Flag] = []
        for index, name in enumerate(sorted(params)):
            gate = both(call.active[name], going) if name in grads else False
            gates.append(gate)
            if gate is False:
                continue
            param = widen(params[name])
            if self.rule.needs_whole_leaf and (axes := varying_axes(param)):
                raise ValueError(
                    f"{self.rule.name} needs all of {shown(name)}, but shard_map split it along "
                    f"{axes}. Step outside the shard_map."
                )
            shared, vectors = numbers(working_dtype(param), name not in undecayed)
            own = {key: value[index] if np.ndim(value) else value for key, value in vectors.items()}
            slots = {field: values[name] for field, values in fields.items() if name in values}
            leaf = Leaf(name, param, jnp.asarray(grads[name], param.dtype), slots)
            new_param, new_slots = self._update(leaf, Options(**{**shared, **own}))
            if self.takes_rows:
                rows = touched_rows(call.rows, name, leaf.grad)
                gate = both(gate, jnp.expand_dims(rows, range(1, param.ndim)))
            moved[name] = replace_if(gate, new_param.astype(dtype_of(params[name])), params[name])
            for field, value in new_slots.items():
                written[field][name] = replace_if(gate, value, slots[field])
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
