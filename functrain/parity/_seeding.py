"""Putting an optimizer's state where a recorded one stood, as far as their fields agree."""

from typing import Any

import jax
import jax.numpy as jnp

from functrain._core.leaves import Leaves, flatten
from functrain.interop._import_optimizer import positioned
from functrain.optim._driver import Driver
from functrain.optim._stage import Part, Stage, replace_parts
from functrain.parity._trace import Step

# The fields of optax's states, and the fields of torch's that hold the same thing.
_OPTAX_FIELDS = {
    "mu": ("exp_avg", "grad_avg"),
    "nu": ("exp_avg_sq", "square_avg", "exp_inf"),
    "trace": ("momentum_buffer",),
    "sum_of_squares": ("sum",),
    "e_g": ("square_avg",),
    "e_x": ("acc_delta",),
}


def seeded(stage: Stage, state: Any, params: Leaves, step: Step) -> Any:
    """`state`, which is fresh, as it was before `step`. Leaves that `step` lacks stay fresh."""

    # Adagrad has a state before its first step. Taking it over would hide a wrong start.
    stepped = {name: state for name, state in step.state_before.items() if state.get("step", 1)}

    def filled(tree: Any, fields: tuple[str, ...]) -> Any:
        leaves = flatten(tree)
        return leaves.merge(
            {
                name: jnp.asarray(recorded[field], leaves[name].dtype)
                for name, recorded in stepped.items()
                for field in fields
                if name in leaves
                and field in recorded
                and recorded[field].shape == leaves[name].shape
            }
        )

    def seed(part: Part) -> Any:
        states = [step.state_before.get(name, {}) for name in sorted(part.params)]
        counts = [int(state.get("step", bool(state))) for state in states]
        position = max((step.position.get(name, 0) for name in part.params), default=0)
        if isinstance(part.stage, Driver):
            slots = {f: filled(getattr(part.state, f), (f,)) for f in part.stage.slot_names}
            return part.state._replace(
                count=jnp.int32(position), step=jnp.array(counts, jnp.int32), **slots
            )

        def seed_optax(node: Any) -> Any:
            if not _is_seedable(node):
                return node
            known = {
                f: filled(getattr(node, f), _OPTAX_FIELDS[f])
                for f in node._fields
                if f in _OPTAX_FIELDS
            }
            count = {"count": jnp.int32(max(counts, default=0) if known else position)}
            return node._replace(**known, **(count if "count" in node._fields else {}))

        return jax.tree.map(seed_optax, part.state, is_leaf=_is_seedable)

    return positioned(stage, replace_parts(stage, state, params, seed), params, [])


def _is_seedable(node: Any) -> bool:
    fields = set(getattr(node, "_fields", ()))
    return bool(fields) and fields <= {"count", *_OPTAX_FIELDS}
