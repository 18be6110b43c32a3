"""One call of the user's function as a jaxpr, whatever its arguments and results hold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import is_instance
from functrain._core.types import PyTree


class TracedCall:
    """`jaxpr` has no inputs. It closes over the arguments, so that none needs to be an array."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_nnx_object)
        self._objects = {i: leaf for i, leaf in enumerate(leaves) if _is_nnx_object(leaf)}

        def call() -> list[jax.Array]:
            # New containers, as under `jit`: nnx refuses to write into those from outside a trace.
            copies = _copied(self._objects)
            own_leaves = [copies.get(index, _for_jax(leaf)) for index, leaf in enumerate(leaves)]
            own_args, own_kwargs = jax.tree.unflatten(structure, own_leaves)
            result = fn(*own_args, **own_kwargs)
            changes = _changed_variables(self._objects, copies)
            self._results, self._structure = jax.tree.flatten((result, changes))
            return [leaf for leaf in self._results if isinstance(leaf, jax.core.Tracer)]

        self.jaxpr = jax.make_jaxpr(call)()

    def finish(self, outputs: list[jax.Array]) -> PyTree:
        """The call's result, from the jaxpr's outputs. nnx arguments take their new state."""
        remaining = iter(outputs)
        leaves = []
        for leaf in self._results:
            if isinstance(leaf, jax.core.Tracer):
                leaf = jnp.asarray(next(remaining))
            leaves.append(leaf)
        result, changes = jax.tree.unflatten(self._structure, leaves)
        if changes:
            from flax import nnx

            nnx.update(self._objects, changes)
        return result


def _for_jax(leaf: Any) -> Any:
    """numpy would multiply two of its own arrays by itself, where autocast cannot see it."""
    if isinstance(leaf, np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.asarray(leaf)
    return leaf


def _is_nnx_object(node: object) -> bool:
    """A module or an `nnx.Rngs`, which a call may change in place."""
    return is_instance(node, "flax.nnx", "Pytree")


def _copied(objects: dict[int, Any]) -> dict[int, Any]:
    """Variables that the objects share are shared by the copies too."""
    if not objects:
        return {}
    from flax import nnx

    copies: dict[int, Any] = nnx.merge(*nnx.split(objects), copy=True)
    return copies


def _changed_variables(objects: dict[int, Any], copies: dict[int, Any]) -> PyTree:
    if not objects:
        return None
    from flax import nnx

    before = dict(nnx.to_flat_state(nnx.state(objects)))
    changed = {}
    for path, variable in nnx.to_flat_state(nnx.state(copies)):
        if _identities(variable) != _identities(before.get(path)):
            changed[path] = variable
    return nnx.from_flat_state(changed)


def _identities(tree: PyTree) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(tree)]
