"""`from_torch`: trace in both modes, write the source, and check it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from functrain._core.extras import require
from functrain._core.types import PyTree
from functrain.models._errors import ConversionError
from functrain.models._graph import Graph
from functrain.models._model import Model, as_call
from functrain.models._stacking import stackable
from functrain.models._writing import copying, pruning
from functrain.models._writing.bodies import NotStackableError
from functrain.models._writing.source import write_source


def from_torch(
    module: Any,
    inputs: PyTree,
    *,
    scan: bool = False,
    check: bool = True,
    ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Model:
    """Convert a PyTorch module to JAX. The module is left as it was.

    Args:
        module: A `torch.nn.Module`. On the meta device it converts without its weights.
        inputs: An example of its inputs: a tuple of arguments or a dict of keywords. They may nest.
            The sizes of tensors stay free where the module allows that. Other values are fixed.
        scan: Stack the weights of repeated layers and run them under `jax.lax.scan`, so that the
            time to compile does not grow with depth.
        check: Compare outputs, gradients and buffers with the module's: in both modes, at a second
            size, with disturbed weights and the same random draws. It needs real weights.
        ops: JAX functions for operations that are missing, such as `{"aten::i0": my_i0}`. Each
            takes the operation's arguments, and its text is copied into the source.

    Raises:
        ConversionError: The module does something that JAX cannot follow, or the check fails.

    Example:
        >>> import pytest
        >>> torch = pytest.importorskip("torch")
        >>> model = from_torch(torch.nn.Linear(3, 2), (torch.ones(4, 3),))
        >>> outputs, buffers = model.apply(model.params, model.buffers, (jnp.ones((5, 3)),))
        >>> outputs.shape, list(model.params)
        ((5, 2), ['weight', 'bias'])
    """
    torch = require("torch", "torch")
    from functrain.models._torch import checking, state, tracing

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    inputs = state.as_torch_inputs(as_call(inputs))
    ops = {name.removeprefix("aten::"): function for name, function in (ops or {}).items()}
    supplied = copying.with_those_they_call(ops.values())
    names = {name: function.__name__ for name, function in ops.items()}

    # A large model takes a minute. The bar shows only on a terminal.
    with tqdm(desc="converting", total=3 + 2 * check, delay=2, leave=False, disable=None) as bar:
        constants: list[Any] = []
        graphs = []
        for train in (True, False):
            graphs.append(tracing.trace(module, inputs, train, names, constants))
            bar.update()
        pruning.prune(graphs)

        tensors, read = state.tensors_of(module), _weights_read(graphs)
        others = tensors.attributes | {f"{state.CONSTANTS}.{i}": t for i, t in enumerate(constants)}
        buffers = tensors.buffers | {name: others[name] for name in others if name in read}
        ties = {alias: name for alias, name in tensors.ties.items() if name in tensors.params}
        aliases = {alias: name for alias, name in ties.items() if alias in read}
        write = functools.partial(
            write_source, type(module).__name__, graphs, inputs, aliases, supplied
        )
        weights = tensors.params | buffers
        source, stacks = _stacked(write, weights, tensors.ties) if scan else (write({}), {})
        model = Model(source, tensors.params, buffers, ties, stacks)
        bar.update()

        if check and not any(tensor.is_meta for tensor in weights.values()):
            proof = checking.Check(model, module, tensors.params, buffers)
            proof.of_training(inputs, graphs[0])
            bar.update()
            proof.of_evaluation(inputs)
    return model


def _stacked(
    write: Callable[[Mapping[str, int]], str], weights: Mapping[str, Any], ties: Mapping[str, str]
) -> tuple[str, dict[str, int]]:
    """The source with every list of layers stacked that runs as one regular loop."""
    irregular: set[str] = set()
    while stacks := stackable(weights, {*ties, *ties.values()}, irregular):
        try:
            return write(stacks), stacks
        except NotStackableError as error:
            irregular.add(str(error))
    if not irregular:
        raise ConversionError("scan=True needs a list of layers with like weights, and found none")
    raise ConversionError(
        f"scan=True found no layers to stack: those of {sorted(irregular)} differ in what they "
        "do, or are not called one after the other. Leave out scan=True."
    )


def _weights_read(graphs: list[Graph]) -> set[str]:
    """The names by which the source reaches its weights."""
    names = set()
    for graph in graphs:
        for scope in graph.root.scopes():
            for statement in scope.body:
                inputs = statement.scope.inputs if statement.scope else []
                for token in pruning.arrays_in(statement.code) + inputs:
                    reachable = [
                        n for n in graph.weights.get(token, ()) if scope.reach(n) is not None
                    ]
                    names.update(reachable[:1])
                if statement.stores is not None:
                    names.add(statement.stores)
    return names
