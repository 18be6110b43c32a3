"""The proof that a conversion is right: the module and the source, side by side."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch

from functrain._core.selectors import listed
from functrain._core.tensors import on_host, to_numpy
from functrain._core.types import HostArray
from functrain.models import draws
from functrain.models._errors import ConversionError
from functrain.models._graph import Graph, Path
from functrain.models._model import Model
from functrain.models._nests import leaves, map_leaves, path_text, plain_outputs
from functrain.models._torch import state
from functrain.models._torch.state import Module
from functrain.models._torch.tape import Tensor
from functrain.models.disturbing import disturbed

Results: TypeAlias = dict[str, Any]
"""Outputs, buffers and gradients, each under the words that name it in an error."""

_TOLERANCE = 1e-4
_MARGIN = 10  # times what rounding alone does to torch's own result
_LOOSEST = 0.25
_GRADIENT = "the gradient of "
_SMALL_MODEL = 10**6  # parameters; compiling then takes longer than running


def check(
    model: Model,
    module: Module,
    inputs: Any,
    params: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    graphs: list[Graph],
) -> None:
    if any(getattr(leaf, "is_meta", False) for leaf in leaves(inputs).values()):
        raise ConversionError("the check needs inputs with values: pass real ones, or check=False")
    # Training is checked at the second size, where a size that was baked in would show too.
    resized = _at_other_sizes(inputs, graphs[0])
    for train, candidates in ((True, [resized, inputs]), (False, [inputs])):
        for given in filter(lambda given: given is not None, candidates):
            try:
                _Case(model, module, given, train, params, buffers).assert_agrees()
                break
            except _ModuleRaisedError as error:
                if given is inputs:  # rows that were cut or repeated need not be valid data
                    message = f"the module itself fails on these inputs: {error}"
                    raise ConversionError(message) from error.__cause__


class MismatchError(ConversionError):
    """The converted model and the module gave different numbers."""


class _ModuleRaisedError(Exception):
    pass


@dataclass
class _Case:
    """One mode and one size."""

    model: Model
    module: Module
    inputs: Any
    train: bool
    params: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]

    def assert_agrees(self) -> None:
        # A fault shows with any weights. An element that sits on a kink does not.
        differences = self._differences(seed=0) and self._differences(seed=1)
        if not differences:
            return
        mode = "training" if self.train else "evaluation"
        shapes = [tuple(x.shape) for x in leaves(self.inputs).values() if torch.is_tensor(x)]
        listing = listed(differences, 8, "\n- ")
        raise MismatchError(
            f"the converted model differs from the module, in {mode} with inputs of the shapes "
            f"{shapes}:\n- {listing}\nThe module may keep state or read values in a way that a "
            "trace cannot see. To read the source, convert with check=False."
        )

    def _differences(self, seed: int) -> list[str]:
        params = {}
        for name, tensor in self.params.items():
            params[name] = state.as_tensor(disturbed(name, to_numpy(tensor), seed))
        buffers = {name: self._disturbed_buffer(name, seed) for name in self.buffers}
        with jax.default_matmul_precision("highest"):
            actual, drawn = self._in_jax(params, buffers, jax.random.key(seed))
        expected, problems = self._in_torch(params, buffers, drawn)
        if problems:
            return problems
        differences = _forms_that_differ(expected, actual)
        if differences:
            return differences
        errors = _errors(expected, actual)
        if max(errors.values(), default=0) <= _TOLERANCE:
            return []
        noise = _errors(expected, self._in_torch(params, buffers, drawn, jitter=True)[0])
        for name, error in errors.items():
            if not error <= min(_TOLERANCE + _MARGIN * noise[name], _LOOSEST):
                differences.append(
                    f"{name} is off by {error:.2g}, and rounding explains {noise[name]:.2g}"
                )
        return differences

    def _disturbed_buffer(self, name: str, seed: int) -> Tensor:
        """Other buffers are masks and tables, whose exact values may matter."""
        values = to_numpy(self.buffers[name])
        is_statistic = name.endswith(("running_mean", "running_var"))
        return state.as_tensor(disturbed(name, values, seed) if is_statistic else values)

    @functools.cached_property
    def _floats(self) -> dict[Path, Tensor]:
        tensors = {
            path: leaf for path, leaf in leaves(self.inputs).items() if torch.is_tensor(leaf)
        }
        return {path: tensor for path, tensor in tensors.items() if tensor.is_floating_point()}

    def _forward(self, params: Any, buffers: Any, arrays: Mapping[str, Any], key: Any) -> Any:
        inputs = map_leaves(
            lambda path, leaf: arrays.get(path_text("inputs", path), leaf), self.inputs
        )
        return self.model.apply(params, buffers, inputs, self.train, key)

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        def total(
            trained: Any, floats: Any, fixed: Any, buffers: Any, others: Any, key: Any
        ) -> Any:
            outputs, buffers = self._forward(trained | fixed, buffers, floats | others, key)
            named = {path_text("outputs", path): leaf for path, leaf in leaves(outputs).items()}
            self._plain = {
                name: leaf for name, leaf in named.items() if not isinstance(leaf, jax.Array)
            }
            arrays = {name: leaf for name, leaf in named.items() if name not in self._plain}
            terms = [jnp.zeros(())]
            for array in arrays.values():
                if jnp.issubdtype(array.dtype, jnp.floating):
                    terms.append(
                        (jnp.where(abs(array) < 1e30, array, 0) * _shares(array.shape)).sum()
                    )
            return sum(terms), (arrays, buffers)

        is_small = sum(tensor.numel() for tensor in self.params.values()) < _SMALL_MODEL
        options = {"xla_backend_optimization_level": 0} if is_small else {}
        return jax.jit(jax.grad(total, (0, 1), has_aux=True), compiler_options=options)

    def _in_jax(
        self, params: Any, buffers: Any, key: jax.Array
    ) -> tuple[Results, list[draws.Draw]]:
        model = self.model
        params, buffers = model._arrays(params, buffers)
        fixed = {name: params[name] for name in model.frozen}
        trained = {name: array for name, array in params.items() if name not in fixed}
        floats: dict[str, HostArray] = {}
        others: dict[str, HostArray] = {}
        for path, leaf in leaves(self.inputs).items():
            if torch.is_tensor(leaf):
                (floats if path in self._floats else others)[path_text("inputs", path)] = to_numpy(
                    leaf
                )
        drawn = []
        if "key_stream" in model.source:
            drawn = draws.made_by(self._forward, params, buffers, floats | others, key)
        (by_weight, by_input), (outputs, after) = self._step(
            trained, floats, fixed, buffers, others, key
        )
        results = outputs | self._plain
        results |= {f"the buffer {n}": a for n, a in model._by_torch_name({}, after).items()}
        gradients = model._by_torch_name(by_weight, {}) | by_input
        results |= {_GRADIENT + name: array for name, array in gradients.items()}
        _, (again, _) = self._step(trained, floats, fixed, after, others, key)
        results |= {f"{name} of a second call": array for name, array in again.items()}
        return results, drawn

    def _in_torch(
        self, params: Any, buffers: Any, drawn: list[draws.Draw], jitter: bool = False
    ) -> tuple[Results, list[str]]:
        """With `jitter`, weights and inputs change in their last bits."""

        def own(tensor: Tensor, like: Tensor) -> Tensor:
            tensor = tensor.to(like.device, copy=jitter or not isinstance(like, torch.nn.Parameter))
            return _jittered(tensor) if jitter and tensor.is_floating_point() else tensor

        def new_inputs() -> tuple[Any, dict[Path, Tensor]]:
            floats = {path: own(x, x).requires_grad_() for path, x in self._floats.items()}
            given = map_leaves(lambda path, leaf: floats.get(path, leaf), self.inputs)
            return map_leaves(lambda _, x: x.clone() if torch.is_tensor(x) else x, given), floats

        with state.borrowed(self.module, self.train):
            tensors = state.tensors_of(self.module)
            weights = {name: tensor.clone() for name, tensor in tensors.attributes.items()}
            weights |= {
                name: buffers[name].to(self.buffers[name].device, copy=True) for name in buffers
            }
            for name, like in self.params.items():
                weights[name] = torch.nn.Parameter(own(params[name], like), like.requires_grad)
            tensors.put(weights)
            inputs, floats = new_inputs()
            sources = {name: weights[name] for name in self.params if weights[name].requires_grad}
            sources |= {path_text("inputs", path): tensor for path, tensor in floats.items()}
            try:
                with draws.Replay(drawn) as replay:
                    outputs = _named_outputs(state.call(self.module, inputs))
                    results = {name: _kept(leaf) for name, leaf in outputs.items()}
                    for name, tensor in buffers.items():
                        is_constant = name not in tensors.places
                        results[f"the buffer {name}"] = _kept(
                            tensor if is_constant else tensors.current(name)
                        )
                    _backward(outputs)
                for name, source in sources.items():
                    gradient = torch.zeros_like(source) if source.grad is None else source.grad
                    results[_GRADIENT + name] = to_numpy(gradient)
                # State that the trace did not see shows in a second call.
                with draws.Replay(drawn):
                    again = _named_outputs(state.call(self.module, new_inputs()[0]))
            except Exception as error:
                raise _ModuleRaisedError(f"{type(error).__name__}: {error}") from error
        for name, leaf in again.items():
            if name not in self._plain:
                results[f"{name} of a second call"] = _kept(leaf)
        return results, replay.problems()


def _kept(leaf: Any) -> Any:
    return np.array(to_numpy(leaf)) if torch.is_tensor(leaf) else leaf


def _named_outputs(outputs: Any) -> dict[str, Any]:
    return {path_text("outputs", path): x for path, x in leaves(plain_outputs(outputs)).items()}


def _shares(shape: tuple[int, ...]) -> HostArray:
    """How much each element of an output counts in the sum whose gradient is compared."""
    along = [np.random.default_rng(axis).uniform(0.5, 1.5, size) for axis, size in enumerate(shape)]
    return np.asarray(np.cos(7 * sum(np.ix_(*along)) + 1), np.float32)


def _backward(outputs: Mapping[str, Any]) -> None:
    terms = []
    for output in outputs.values():
        if torch.is_tensor(output) and output.is_floating_point() and output.requires_grad:
            shares = torch.from_numpy(_shares(output.shape)).to(output.device)
            terms.append((torch.where(output.abs() < 1e30, output, 0) * shares).sum())
    if terms:
        torch.stack(terms).sum().backward()


def _jittered(tensor: Tensor) -> Tensor:
    size = max(torch.finfo(tensor.dtype).eps, 5e-7)
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (tensor * (1 + size * noise.to(tensor.device))).to(tensor.dtype)


def _forms_that_differ(expected: Results, actual: Results) -> list[str]:
    differences = [f"only one side has {name}" for name in sorted(expected.keys() ^ actual.keys())]
    for name in [name for name in expected if name in actual]:
        one, other = expected[name], actual[name]
        if one is None or isinstance(one, str):
            if one != other:
                differences.append(f"{name} is {other!r}, and in torch {one!r}")
        elif np.shape(one) != np.shape(other):
            differences.append(
                f"{name} has the shape {np.shape(other)}, and in torch {np.shape(one)}"
            )
        elif (
            isinstance(one, np.ndarray) and jax.dtypes.canonicalize_dtype(one.dtype) != other.dtype
        ):
            differences.append(f"{name} has the dtype {other.dtype}, and in torch {one.dtype}")
    return differences


def _errors(expected: Results, actual: Results) -> dict[str, float]:
    """Each difference as a share of the expected size."""
    distances, sizes = {}, {}
    for name, one in expected.items():
        if one is not None and not isinstance(one, str):
            distances[name], sizes[name] = _distance_and_size(on_host(one), on_host(actual[name]))
    # A gradient that is 0 in theory, such as that of a bias before a norm, is all rounding.
    floor = 1e-3 * max((sizes[name] for name in sizes if name.startswith(_GRADIENT)), default=0)
    errors = {}
    for name, distance in distances.items():
        size = max(sizes[name], floor if name.startswith(_GRADIENT) else 0, 1e-30)
        errors[name] = distance / size
    return errors


def _distance_and_size(one: HostArray, other: HostArray) -> tuple[float, float]:
    """Root mean squares. Infinities, NaNs and masks' huge values must be in the same places."""
    wide = np.complex128 if np.iscomplexobj(one) else np.float64
    one, other = one.astype(wide), other.astype(wide)
    is_usual = np.abs(one) < 1e30
    if not is_usual.all():
        if not np.allclose(one[~is_usual], other[~is_usual], equal_nan=True):
            return np.inf, 1.0
        one, other = one[is_usual], other[is_usual]
    count = max(one.size, 1) ** 0.5
    distance = float(np.linalg.norm((one - other).ravel()))
    return np.inf if np.isnan(distance) else distance / count, float(
        np.linalg.norm(one.ravel())
    ) / count


def _at_other_sizes(inputs: Any, graph: Graph) -> Any:
    """The inputs, cut or repeated to other sizes that the training graph allows, or `None`."""
    tensors = leaves(inputs)
    example = {symbol: tensors[path].shape[axis] for symbol, (path, axis) in graph.symbols.items()}
    sizes = dict(example)
    # Sizes that are equal in the example may have to stay so. First all change, then some.
    groups: dict[object, list[Any]] = {}
    for symbol, size in example.items():
        groups.setdefault(size, []).append(symbol)
    for symbol, (_, axis) in graph.symbols.items():
        groups.setdefault((example[symbol], axis), []).append(symbol)
    for symbols in groups.values():
        size, (path, axis) = example[symbols[0]], graph.symbols[symbols[0]]
        if sizes[symbols[0]] != size:
            continue
        # A smaller image may shrink to nothing, and a longer text may outrun its positions.
        is_image = tensors[path].ndim > 3 and axis > 0
        for other in (
            (size + 1, 2 * size) if is_image else (size - 1, size + 1, size // 2, 2 * size)
        ):
            tried = sizes | dict.fromkeys(symbols, other)
            if other > 1 and all(condition.subs(tried) for condition in graph.conditions):
                sizes = tried
                break
    if sizes == example:
        return None
    for symbol, (path, axis) in graph.symbols.items():
        tensor = tensors[path]
        rows = torch.arange(sizes[symbol], device=tensor.device) % tensor.shape[axis]
        tensors[path] = tensor.index_select(axis, rows)
    return map_leaves(lambda path, _: tensors[path], inputs)
