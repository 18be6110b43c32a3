"""The proof that a conversion is right: the module and the source, side by side."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from functrain._core.selectors import listed
from functrain._core.tensors import to_numpy
from functrain._core.types import HostArray
from functrain.models import _differences, draws, rounding
from functrain.models._differences import GRADIENT, HUGE, Results
from functrain.models._errors import ConversionError, MismatchError
from functrain.models._graph import Graph
from functrain.models._model import Model
from functrain.models._nests import leaves, map_leaves, path_text, plain_outputs
from functrain.models._torch import state
from functrain.models._torch.state import Module
from functrain.models._torch.tape import Tensor
from functrain.models.disturbing import disturbed

_SMALL_MODEL = 10**6  # parameters; compiling then takes longer than running
_TRIES = 3  # in a ResNet, about one in sixteen has a ReLU that rounding switches
_AGAIN = " of a second call"  # state that the trace did not see shows there


class _NotComparableError(ConversionError):
    """The module gives nothing to compare with."""


@dataclass(frozen=True)
class Check:
    model: Model
    module: Module
    params: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]

    def of_training(self, inputs: Any, graph: Graph) -> None:
        """At a second size, where a size that was baked in shows too."""
        if any(tensor.is_meta for tensor in _by_name("inputs", inputs).values()):
            raise ConversionError("the check needs inputs with values: pass some, or check=False")
        try:
            _Case(self, _at_other_sizes(inputs, graph), train=True).assert_agrees()
        except _NotComparableError:  # rows that were cut or repeated need not be valid data
            _Case(self, inputs, train=True).assert_agrees()

    def of_evaluation(self, inputs: Any) -> None:
        _Case(self, inputs, train=False).assert_agrees()


class _Case:
    """One mode and one size."""

    def __init__(self, check: Check, inputs: Any, train: bool) -> None:
        self._check, self._model, self._inputs, self._train = check, check.model, inputs, train
        self._tensors = _by_name("inputs", inputs)
        self._floats = [name for name, x in self._tensors.items() if x.is_floating_point()]
        self._plain_outputs: Results = {}

    def assert_agrees(self) -> None:
        # A fault shows with any weights. An element that happens to sit on a kink does not.
        for seed in range(_TRIES):
            if not (differences := self._differences(seed)):
                return
        mode = "training" if self._train else "evaluation"
        shapes = [tuple(tensor.shape) for tensor in self._tensors.values()]
        listing = listed(differences, 8, "\n- ")
        raise MismatchError(
            f"the converted model differs from the module, in {mode} with inputs of the "
            f"shapes {shapes}:\n- {listing}\nThe module may keep state or read values in a "
            "way that a trace cannot see. To read the source, convert with check=False."
        )

    def _differences(self, seed: int) -> list[str]:
        weights = {}
        for name, tensor in {**self._check.params, **self._check.buffers}.items():
            values = to_numpy(tensor)
            # Other buffers are masks and tables, whose exact values may matter.
            if name in self._check.params or name.endswith(("running_mean", "running_var")):
                values = disturbed(name, values, seed)
            weights[name] = state.as_tensor(values)
        try:
            with jax.default_matmul_precision("highest"):
                actual, drawn = self._in_jax(weights, jax.random.key(seed))
        except Exception as error:
            self._in_torch(weights, [])  # it raises if the inputs are to blame
            raise MismatchError(f"the converted source raised {error!r}") from error
        expected, problems = self._in_torch(weights, drawn)
        if problems:
            return problems

        def rounded_otherwise() -> Results:
            with rounding.WideSoftmax():
                return self._in_torch(weights, drawn, jitter=True)[0]

        return _differences.between(expected, actual, rounded_otherwise)

    def _given(self, arrays: Mapping[str, Any]) -> Any:
        """The inputs, with these in place of their tensors."""
        return map_leaves(lambda path, x: arrays.get(path_text("inputs", path), x), self._inputs)

    def _forward(self, params: Any, buffers: Any, arrays: Mapping[str, Any], key: Any) -> Any:
        return self._model.apply(params, buffers, self._given(arrays), self._train, key)

    def _total(self, moving: Any, fixed: Any, buffers: Any, key: jax.Array) -> Any:
        """`moving` and `fixed` are each some parameters and some inputs."""
        outputs, buffers = self._forward(moving[0] | fixed[0], buffers, moving[1] | fixed[1], key)
        arrays: Results = {}
        total = jnp.zeros(())
        for path, output in leaves(outputs).items():
            is_array = isinstance(output, jax.Array)
            (arrays if is_array else self._plain_outputs)[path_text("outputs", path)] = output
            if is_array and jnp.issubdtype(output.dtype, jnp.floating):
                total += (jnp.where(abs(output) < HUGE, output, 0) * _shares(output.shape)).sum()
        return total, (arrays, buffers)

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        is_small = sum(tensor.numel() for tensor in self._check.params.values()) < _SMALL_MODEL
        options = {"xla_backend_optimization_level": 0} if is_small else {}
        return jax.jit(jax.grad(self._total, has_aux=True), compiler_options=options)

    def _in_jax(self, weights: Any, key: jax.Array) -> tuple[Results, list[draws.Draw]]:
        model = self._model
        params, buffers = model._arrays(weights)
        arrays = {name: to_numpy(tensor) for name, tensor in self._tensors.items()}
        drawn = []
        if "key_stream" in model.source:
            drawn = draws.made_by(self._forward, params, buffers, arrays, key)
        frozen = {name: params.pop(name) for name in model.frozen}
        floats = {name: arrays.pop(name) for name in self._floats}
        step = functools.partial(self._step, (params, floats), (frozen, arrays))
        (of_params, of_inputs), (outputs, buffers) = step(buffers, key)
        results = outputs | self._plain_outputs
        results |= {f"the buffer {n}": x for n, x in model._by_torch_name(buffers).items()}
        results |= {
            GRADIENT + n: x for n, x in (model._by_torch_name(of_params) | of_inputs).items()
        }
        results |= {name + _AGAIN: x for name, x in step(buffers, key)[1][0].items()}
        return results, drawn

    def _in_torch(
        self, weights: Mapping[str, Tensor], drawn: list[draws.Draw], jitter: bool = False
    ) -> tuple[Results, list[str]]:
        """With `jitter`, parameters and inputs change in their last bits."""
        check, change = self._check, rounding.jittered if jitter else torch.detach
        with state.borrowed(check.module):
            tensors = state.tensors_of(check.module)
            own = {name: tensor.clone() for name, tensor in tensors.attributes.items()}
            for name, like in check.buffers.items():
                own[name] = weights[name].to(like.device, copy=True)
            for name, like in check.params.items():
                own[name] = torch.nn.Parameter(
                    change(weights[name].to(like.device)), like.requires_grad
                )
            tensors.put(own)
            state.set_mode(check.module, self._train)
            floats = {name: change(self._tensors[name]).requires_grad_() for name in self._floats}

            def outputs() -> dict[str, Any]:
                copies = {name: x.clone() for name, x in (self._tensors | floats).items()}
                plain = plain_outputs(state.call(check.module, self._given(copies)))
                return {path_text("outputs", path): x for path, x in leaves(plain).items()}

            try:
                with draws.Replay(drawn) as replay:
                    first = outputs()
                    results = {name: _kept(output) for name, output in first.items()}
                    for name in check.buffers:
                        buffer = tensors.current(name) if name in tensors.places else own[name]
                        results[f"the buffer {name}"] = _kept(buffer)
                    _backward(first)
                with draws.Replay(drawn):
                    again = outputs()
            except Exception as error:
                raise _NotComparableError(f"the module itself raised {error!r}") from error
        results |= {n + _AGAIN: _kept(x) for n, x in again.items() if n not in self._plain_outputs}
        trained = {name: own[name] for name in check.params if check.params[name].requires_grad}
        for name, source in (trained | floats).items():
            gradient = torch.zeros_like(source) if source.grad is None else source.grad
            results[GRADIENT + name] = to_numpy(gradient)
            if gradient.numel() and gradient.isnan().all():
                raise _NotComparableError(
                    f"with disturbed weights, the module's own gradient of {name} is NaN, so it "
                    "proves nothing: pass other inputs, or check=False"
                )
        return results, replay.problems()


def _by_name(root: str, nest: Any) -> dict[str, Tensor]:
    return {path_text(root, path): x for path, x in leaves(nest).items() if torch.is_tensor(x)}


def _kept(leaf: Any) -> Any:
    return np.array(to_numpy(leaf)) if torch.is_tensor(leaf) else leaf


def _shares(shape: tuple[int, ...]) -> HostArray:
    """How much each element of an output counts in the sum whose gradient is compared."""
    angles = np.ones(shape, np.float32)
    for axis, size in enumerate(shape):
        along = 7 * np.random.default_rng(axis).random(size, np.float32)
        angles += along.reshape(size, *[1] * (len(shape) - axis - 1))
    return np.asarray(np.cos(angles))


def _backward(outputs: Mapping[str, Any]) -> None:
    terms = []
    for output in outputs.values():
        if torch.is_tensor(output) and output.is_floating_point() and output.requires_grad:
            shares = torch.from_numpy(_shares(output.shape)).to(output.device)
            terms.append((torch.where(output.abs() < HUGE, output, 0) * shares).sum())
    if terms:
        torch.stack(terms).sum().backward()


def _at_other_sizes(inputs: Any, graph: Graph) -> Any:
    """The inputs, cut or repeated to other sizes as far as the graph allows."""
    tensors = leaves(inputs)
    example = {symbol: tensors[path].shape[axis] for symbol, (path, axis) in graph.symbols.items()}
    # Sizes that are equal in the example may have to stay so. First all change, then one axis.
    groups: dict[object, list[Any]] = {}
    for symbol, size in example.items():
        groups.setdefault(size, []).append(symbol)
    for symbol, (_, axis) in graph.symbols.items():
        groups.setdefault((example[symbol], axis), []).append(symbol)
    sizes = dict(example)
    for symbols in groups.values():
        size, (path, axis) = example[symbols[0]], graph.symbols[symbols[0]]
        # A smaller image may shrink to nothing, and a longer text may outrun its positions.
        is_image = tensors[path].ndim > 3 and axis > 0
        for other in (
            [size + 1, 2 * size] if is_image else [size - 1, size + 1, size // 2, 2 * size]
        ):
            tried = sizes | dict.fromkeys(symbols, other)
            is_new = sizes[symbols[0]] == size and other > 2  # a norm of two rows is all rounding
            if is_new and all(condition.subs(tried) for condition in graph.conditions):
                sizes = tried
    for symbol, (path, axis) in graph.symbols.items():
        tensor = tensors[path]
        rows = torch.arange(sizes[symbol], device=tensor.device) % tensor.shape[axis]
        tensors[path] = tensor.index_select(axis, rows)
    return map_leaves(lambda path, _: tensors[path], inputs)
