"""The same random draws in JAX and in PyTorch: JAX draws as it always does, and torch follows.

```python
listed = draws.made_by(loss_fn, params, batch, key)
with draws.Replay(listed) as replay:
    module(batch).backward()
assert not replay.problems()
```

What a data loader draws should stay outside the `with` block. One `Replay` can be entered many
times, and goes on where it stopped.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from functrain._core.extras import require
from functrain._core.jaxprs import all_equations, bind, inner_jaxprs, walk

DrawKind: TypeAlias = Literal[
    "bernoulli", "uniform", "normal", "exponential", "randint", "permutation", "other"
]

# By the names under which `jax.random` compiles its samplers. `keep_mask` is a converted model's.
_KINDS: dict[str, DrawKind] = {
    "keep_mask": "bernoulli",
    "_bernoulli": "bernoulli",
    "_uniform": "uniform",
    "_normal": "normal",
    "_exponential": "exponential",
    "_randint": "randint",
    "_shuffle": "permutation",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draw:
    """One call of a sampler."""

    kind: DrawKind = dataclasses.field(metadata={"static": True})
    where: str = dataclasses.field(metadata={"static": True})
    """The line of JAX code that drew."""
    values: Any
    """For dropout, true where an element is kept."""
    parameters: tuple[Any, ...] = ()
    """A Bernoulli draw's chance of true; the bounds of a uniform draw or of `randint`."""

    @property
    def rate(self) -> float | None:
        """For a mask, the rate of dropout."""
        return 1 - float(np.mean(self.parameters[0])) if self.kind == "bernoulli" else None

    def __str__(self) -> str:
        return f"{describe(self.kind, self.values.shape, self.parameters)} at {self.where}"


def describe(kind: str, shape: Sequence[int], parameters: Sequence[Any]) -> str:
    numbers = [float(np.mean(parameter)) for parameter in parameters]
    if kind == "bernoulli":
        return f"a mask of shape {tuple(shape)} that drops {1 - numbers[0]:.4g}"
    bounds = f" from {numbers[0]:g} to {numbers[1]:g}" if numbers else ""
    return f"a draw ({kind}{bounds}) of shape {tuple(shape)}"


def made_by(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Draw]:
    """The draws that `function(*args, **kwargs)` makes, in order, as numpy arrays.

    It looks inside `jit`, `checkpoint`, `scan`, `cond` and custom derivatives. A draw that a
    backward pass makes again is listed once. Nothing is donated, and only what the draws depend on
    is computed.

    >>> def noisy(x, key):
    ...     return x * jax.random.bernoulli(key, 0.75, x.shape)
    >>> [(draw.kind, draw.rate) for draw in made_by(noisy, jnp.ones(3), jax.random.key(0))]
    [('bernoulli', 0.25)]
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

    def of_arrays(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(
            structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return [
            leaf
            for leaf in jax.tree.leaves(function(*args, **kwargs))
            if isinstance(leaf, jax.Array)
        ]

    jaxpr = jax.make_jaxpr(of_arrays)(arrays)
    if not _draws_inside(jaxpr):
        return []
    listing = jax.jit(lambda consts, inputs: _run(ClosedJaxpr(jaxpr.jaxpr, consts), inputs)[1])
    return _in_order(jax.device_get(listing(jaxpr.consts, list(arrays.values()))))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Passes:
    """The draws of a loop's body, stacked, and which of its passes took place."""

    draws: list[Any]
    happened: Any


def _in_order(records: list[Any]) -> list[Draw]:
    draws = []
    for record in records:
        if isinstance(record, Draw):
            draws.append(record)
            continue
        for index in np.flatnonzero(record.happened):
            draws += _in_order(jax.tree.map(lambda stack, i=index: stack[i], record.draws))
    return draws


def _draws_inside(jaxpr: ClosedJaxpr | Jaxpr) -> bool:
    return any(map(_is_draw, all_equations(jaxpr)))


def _is_draw(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "random_bits" or equation.params.get("name") == "keep_mask"


def _run(jaxpr: ClosedJaxpr | Jaxpr, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The outputs of `jaxpr`, and records of its draws."""
    records: list[Any] = []

    def handle(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, inner = equation.primitive.name, inner_jaxprs(equation)
        if name == "random_bits":
            outputs = bind(equation, inputs)
            records.append(Draw("other", _line(equation), outputs[0]))
            return outputs
        draws = _is_draw(equation) or any(map(_draws_inside, inner))
        if not draws or equation.params.get("differentiated"):
            return bind(equation, inputs)
        if name == "jit" and equation.params["name"] in _KINDS:
            outputs, own = _sampler(equation, inputs)
        elif name == "scan":
            outputs, own = _scan(equation, inputs)
        elif name == "cond":
            outputs, own = _cond(inner, inputs)
        elif name in ("while", "shard_map") or len(inner) != 1:
            raise NotImplementedError(f"cannot list the draws inside {name}, at {_line(equation)}")
        else:
            outputs, own = _run(inner[0], inputs)
        records.extend(own)
        return outputs

    return walk(jaxpr, inputs, handle), records


def _line(equation: JaxprEqn) -> str:
    return str(source_info_util.summarize(equation.source_info))


def _sampler(equation: JaxprEqn, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    kind = _KINDS[equation.params["name"]]
    parameters: list[Any] = []

    def note_the_threshold(inner: JaxprEqn, operands: list[Any]) -> list[Any]:
        if inner.primitive.name == "jit":
            return walk(inner.params["jaxpr"], operands, note_the_threshold, jnp.asarray)
        if inner.primitive.name == "lt":
            is_scaled = jnp.issubdtype(operands[1].dtype, jnp.integer)  # against raw bits
            parameters[:] = [operands[1] / 2.0**32 if is_scaled else operands[1]]
        return bind(inner, operands)

    if kind == "bernoulli":
        outputs = walk(equation.params["jaxpr"], inputs, note_the_threshold, jnp.asarray)
    else:
        outputs = bind(equation, inputs)
        parameters = inputs[1:3] if kind in ("uniform", "randint") else []
    return outputs, [Draw(kind, _line(equation), outputs[0], tuple(parameters))]


def _scan(equation: JaxprEqn, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    (constants, carried), params = _scan_counts(equation), equation.params

    def body(carry: list[Any], slices: list[Any]) -> Any:
        outputs, records = _run(params["jaxpr"], [*inputs[:constants], *carry, *slices])
        return outputs[:carried], (outputs[carried:], records)

    start, stacks = inputs[constants:][:carried], inputs[constants + carried :]
    carry, (outputs, records) = jax.lax.scan(
        body, start, stacks, params["length"], params["reverse"]
    )
    if params["reverse"]:
        records = jax.tree.map(lambda stack: stack[::-1], records)
    return [*carry, *outputs], [_Passes(records, jnp.ones(params["length"], bool))]


def _scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many of its inputs are constants, and how many after those are the carry."""
    params = equation.params
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()  # jax 0.12 keeps the three groups as a tree
    return len(constants), len(carry)


def _cond(branches: list[ClosedJaxpr], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Every branch runs, and its draws count if it is the chosen one."""
    index, results, passes = inputs[0], [], []
    for number, branch in enumerate(branches):
        outputs, records = _run(branch, inputs[1:])
        results.append(outputs)
        stacked = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], records)
        passes.append(_Passes(stacked, jnp.asarray(index == number)[None]))
    return [jax.lax.select_n(index, *options) for options in zip(*results, strict=True)], passes


class Replay:
    """A context in which eager torch takes these draws, in order, in place of its own.

    It serves dropout of every kind, that of attention and of recurrent layers too, and `bernoulli`,
    `rand`, `randn`, `normal`, `uniform_`, `exponential_`, `randint` and `randperm`. A checkpointed
    part gets the same draws when it runs again. torch's generator is put back afterwards.
    """

    def __init__(self, draws: Iterable[Draw]) -> None:
        require("torch", "torch")
        from functrain.models._torch.following import Follower

        self._follower = Follower(list(draws))

    def __enter__(self) -> Self:
        self._follower.begin()
        return self

    def __exit__(self, *error: object) -> None:
        self._follower.end()

    def problems(self) -> list[str]:
        """Each draw that JAX lacks, that torch has left over, or that differs in shape or rate."""
        return self._follower.problems()
