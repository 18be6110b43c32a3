"""What every model needs around its arithmetic: its weights, its inputs, its loops."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree: TypeAlias = dict[str | int, Any]


def split_name(name: str) -> list[str | int]:
    return [
        int(part) if part.isdecimal() and part == str(int(part)) else part
        for part in name.split(".")
    ]


def nested(weights: dict[str, Array], ties: dict[str, str] | None = None) -> Tree:
    """`{"layers.0.bias": b}` as `{"layers": {0: {"bias": b}}}`."""
    tree: Tree = {}
    aliases = {alias: weights[source] for alias, source in (ties or {}).items()}
    for name, array in (weights | aliases).items():
        *parents, last = split_name(name)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = jnp.asarray(array)
    return tree


def flattened(tree: Tree, prefix: str = "") -> dict[str, Array]:
    weights: dict[str, Array] = {}
    for key, node in tree.items():
        name = f"{prefix}{key}"
        weights.update(flattened(node, f"{name}.") if isinstance(node, dict) else {name: node})
    return weights


def looked_up(tree: Any, name: str) -> Array:
    for part in split_name(name):
        tree = tree[part]
    return tree


def checked(given: Any, expected: Any, name: str = "inputs") -> Any:
    """`given`, if it is like the example. An array is a dtype and a shape, with `None` if free."""
    if isinstance(expected, dict):
        if not hasattr(given, "keys") or set(given.keys()) != set(expected):
            got = list(given.keys()) if hasattr(given, "keys") else type(given).__name__
            raise ValueError(f"{name} must have the keys {list(expected)}, got {got}")
        return {key: checked(given[key], expected[key], f"{name}[{key!r}]") for key in expected}
    if isinstance(expected, list):
        if not isinstance(given, tuple | list) or len(given) != len(expected):
            raise ValueError(f"{name} must be a tuple of length {len(expected)}")
        return [checked(item, expected[i], f"{name}[{i}]") for i, item in enumerate(given)]
    if isinstance(expected, tuple):
        return checked_array(given, expected[0], expected[1], name)
    if isinstance(given, jax.core.Tracer):
        raise ValueError(f"{name} is fixed at {expected!r}, so do not pass it through jit")
    if np.ndim(given) or given != expected:
        raise ValueError(f"{name} was {expected!r} when the model was converted, got {given!r}")
    return given


def checked_array(given: Any, dtype: Any, shape: tuple[int | None, ...], name: str) -> Array:
    if given is None or isinstance(given, str):
        raise ValueError(f"{name} was an array when the model was converted, got {given!r}")
    array = jnp.asarray(given)
    for kind in (jnp.floating, jnp.integer, jnp.bool):
        if jnp.issubdtype(dtype, kind) != jnp.issubdtype(array.dtype, kind):
            raise ValueError(f"{name} must have a dtype like {np.dtype(dtype)}, got {array.dtype}")
    if array.ndim != len(shape):
        raise ValueError(f"{name} must have {len(shape)} axes, got the shape {array.shape}")
    for axis, size in enumerate(shape):
        if size not in (None, array.shape[axis]):
            raise ValueError(
                f"{name}.shape[{axis}] is fixed at {size} in this model, got {array.shape[axis]}"
            )
    if not jnp.issubdtype(dtype, jnp.integer):
        return array
    if isinstance(given, np.ndarray) and given.size and abs(given).max() > jnp.iinfo(array).max:
        raise ValueError(f"{name} does not fit in {array.dtype}: set jax_enable_x64")
    return array.astype(dtype)


def require(holds: bool, condition: str, inputs: Any) -> None:
    if not holds:
        shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), inputs)
        raise ValueError(
            f"this model needs {condition}, but the shapes are {shapes}. If the module "
            "can take these, convert it from an example that has them."
        )


def with_backward(
    backward: Callable[..., Any],
    inputs: tuple[Array, ...],
    outputs: tuple[Array, ...],
    *saved: Any,
    **options: Any,
) -> tuple[Array, ...]:
    """`outputs`, whose gradients reach `inputs` through `backward(*gradients, *saved)`."""
    arrays = [value if isinstance(value, jax.Array) else None for value in saved]
    sizes = [None if isinstance(value, jax.Array) else value for value in saved]

    def pull_back(arrays: list[Any], gradients: tuple[Array, ...]) -> Any:
        values = [
            size if array is None else array for array, size in zip(arrays, sizes, strict=True)
        ]
        return backward(*gradients, *values, **options), None, None

    attach = jax.custom_vjp(lambda inputs, outputs, arrays: outputs)
    attach.defvjp(lambda inputs, outputs, arrays: (outputs, arrays), pull_back)
    return attach(inputs, *jax.lax.stop_gradient((outputs, arrays)))


def straight_through(old: Array, new: Array) -> Array:
    """The value of `new` with the gradient of `old`: a write that autograd did not see."""
    replace = jax.custom_jvp(lambda old, new: new)
    replace.defjvp(lambda values, tangents: (values[1], tangents[0]))
    return replace(old, new)


def scan_layers(step: Callable[..., Any], layers: Tree, carry: Any, keys: Any = ()) -> Any:
    """Run `step(i, layer, carry, keys)` for each of the stacked `layers`, and keep its buffers."""

    stacks = flattened(layers)

    def body(carry: Any, indexed: tuple[Array, dict[str, Array]]) -> Any:
        i, layer = indexed[0], nested(indexed[1])
        before = flattened(layer)
        carry, collected = step(i, layer, carry, (jax.random.fold_in(key, i) for key in keys))
        written = {name: new for name, new in flattened(layer).items() if new is not before[name]}
        return carry, (collected, written)

    depth = len(next(iter(stacks.values())))
    carry, (collected, written) = jax.lax.scan(body, carry, (jnp.arange(depth), stacks))
    layers.update(nested(stacks | written))
    return carry, collected
