"""One forward pass of the torch model: its calls, their values, and what flows into what."""

import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from functrain._core.extras import require
from functrain._core.selectors import select_names
from functrain._core.tensors import is_tensor, to_numpy
from functrain._core.types import DType, HostArray, Selector, Shape
from functrain.models.draws import Draw
from functrain.parity._models import torch_runs
from functrain.parity._models.jax_program import reachable
from functrain.parity._models.jax_recording import Arguments
from functrain.parity._models.reference import evident_layouts
from functrain.parity._models.torch_runs import Border, Function, Module, RunSetup, Tensor, Watcher
from functrain.parity._recording.torch_model import stored_buffers

_CUTS = {"__getitem__", "chunk", "narrow", "select", "split", "split_with_sizes", "unbind"}
_VIEWS = {"contiguous", "flatten", "permute", "reshape", "transpose", "unflatten", "view"}
# These take only a shape or a dtype from their other arguments.
_READ_FIRST_ONLY = {"expand_as", "reshape_as", "to", "type_as", "view_as"}


@dataclass(eq=False, repr=False)
class ModuleCall:
    """One call of a module.

    Attributes:
        repeat: How many calls of the same module came before.
        takes_one_tensor: Whether its only argument is a tensor, so that it can run by itself.
        functions: The names of torch's functions that its own code calls.
        random_shapes: The shapes of the results of those that draw random numbers.
    """

    index: int
    name: str
    module: Module
    parent: "ModuleCall | None"
    repeat: int
    takes_one_tensor: bool
    begins_with_grad: bool
    device: Any = None
    inputs: list["TorchValue"] = field(default_factory=list)
    outputs: list["TorchValue"] = field(default_factory=list)
    functions: set[str] = field(default_factory=set)
    random_shapes: list[Shape] = field(default_factory=list)
    is_leaf: bool = True

    @property
    def title(self) -> str:
        name = repr(self.name) if self.name else "the model itself"
        which = f", call {self.repeat + 1}" if self.repeat else ""
        return f"{name} ({type(self.module).__name__}{which})"

    def lineage(self) -> Iterator["ModuleCall"]:
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()


class Cut(NamedTuple):
    """A `detach` or a `no_grad` block in a call's own code, before the value `next_index`."""

    call: ModuleCall
    next_index: int


@dataclass(eq=False, repr=False)
class TorchValue:
    """A tensor at a module's border, or a weight.

    Attributes:
        maker: The call whose own code computed it. None for the model's inputs and weights.
        place: Where it was first seen. None for a weight.
        sources: The values that it was computed from, with no other value between.
        origin: The user's own tensor, for an input or a weight.
        is_stored: Whether it is a weight that a `state_dict` holds.
        is_waived: Whether the user has said to ignore it.
        readers: The calls whose own code reads it.
        products: The values that have it among their sources.
        cuts: Where the model cuts its gradient off.
        pieces: The parts into which the model cuts it, such as q, k and v.
    """

    index: int
    title: str
    array: HostArray
    maker: ModuleCall | None = None
    place: Border | None = None
    sources: frozenset["TorchValue"] = frozenset()
    origin: Tensor = None
    is_parameter: bool = False
    is_stored: bool = False
    is_waived: bool = False
    is_trained: bool = False
    readers: list[ModuleCall] = field(default_factory=list)
    products: list["TorchValue"] = field(default_factory=list)
    cuts: list["Cut"] = field(default_factory=list)
    pieces: list[HostArray] = field(default_factory=list)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.array.dtype, jnp.floating))

    @property
    def is_output(self) -> bool:
        return self.place is not None and self.place.role == "output"


@dataclass(eq=False, repr=False)
class Recording:
    """One forward pass.

    Attributes:
        values: In the order in which they were computed, the model's inputs first.
        new_buffers: The buffers that the pass has changed.
        opaque_outputs: The keys of outputs that are sparse or complex.
        waived: The names of the weights and outputs that the user has said to ignore.
        decisions: The results of `floor`, `argmax` and the like, in order.
        unmet_draws: In words, each random draw that the two models do not share.
    """

    setup: RunSetup
    calls: list[ModuleCall] = field(default_factory=list)
    values: list[TorchValue] = field(default_factory=list)
    weights: dict[str, TorchValue] = field(default_factory=dict)
    inputs: dict[str, TorchValue] = field(default_factory=dict)
    outputs: dict[str, TorchValue] = field(default_factory=dict)
    new_buffers: dict[str, TorchValue] = field(default_factory=dict)
    opaque_outputs: list[str] = field(default_factory=list)
    waived: list[str] = field(default_factory=list)
    decisions: list[Tensor] = field(default_factory=list)
    dtypes: set[DType] = field(default_factory=set)
    unmet_draws: list[str] = field(default_factory=list)


def record_forward(setup: RunSetup, ignore: Selector) -> Recording:
    recording = Recording(setup)
    recording.unmet_draws = torch_runs.run_watched(setup, _ForwardRecorder(recording))
    shapes = [shape for call in recording.calls for shape in call.random_shapes]
    draws = [_in_torch_s_layout(draw, shapes) for draw in setup.draws]
    if recording.unmet_draws and any(map(operator.is_not, draws, setup.draws)):
        recording = Recording(replace(setup, draws=draws))
        recording.unmet_draws = torch_runs.run_watched(recording.setup, _ForwardRecorder(recording))

    arrays = {name: own.array for name, own in (recording.weights | recording.outputs).items()}
    arrays |= dict.fromkeys(recording.opaque_outputs, np.empty(0))
    recording.waived = select_names(ignore, arrays, arrays, "ignore")
    for name in recording.waived:
        recording.outputs.pop(name, None)
        recording.new_buffers.pop(name, None)
        if name in recording.weights:
            recording.weights[name].is_waived = True
    if not recording.outputs:
        raise ValueError("torch_model returns no tensor, nor a tuple or dict that holds one")
    return recording


def _in_torch_s_layout(draw: Draw, shapes: list[Shape]) -> Draw:
    """A mask has the layout of what it masks, such as an image with its channels last."""
    for shape in [] if draw.values.shape in shapes else shapes:
        for layout in evident_layouts(shape, draw.values.shape):
            return replace(draw, values=layout.to_torch(draw.values, shape))
    return draw


def position_of(value: TorchValue) -> float:
    """Its place among the values. A weight's is just before the first that is computed from it."""
    if value.place is not None:
        return value.index
    return value.products[0].index - 0.5 if value.products else -1


def upstream(values: Iterable[TorchValue]) -> set[TorchValue]:
    """`values`, and all that they are computed from."""
    return reachable(values, lambda value: value.sources)


def common_caller(calls: Iterable[ModuleCall]) -> ModuleCall:
    """The innermost call that holds all of `calls`."""
    first, *others = calls
    lineages = [set(other.lineage()) for other in others]
    return next(call for call in first.lineage() if all(call in own for own in lineages))


class _ForwardRecorder(Watcher):
    def __init__(self, recording: Recording) -> None:
        self._torch = require("torch", "torch")
        by_tensor = require("torch.utils.weak", "torch").WeakIdKeyDictionary
        self._recording = recording
        self._names = {module: name for name, module in recording.setup.model.named_modules()}
        self._own_weights = torch_runs.weights_of(recording.setup.model)
        self._stored = stored_buffers(recording.setup.model)
        self._repeats = dict.fromkeys(self._names, 0)
        self._call: ModuleCall | None = None
        self._dtypes: set[Any] = set()
        self._known: dict[Tensor, tuple[TorchValue, int]] = by_tensor()
        self._flow: dict[Tensor, frozenset[TorchValue]] = by_tensor()
        self._view_of: dict[Tensor, TorchValue] = by_tensor()

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in self._own_weights.items():
            if tensor.numel() and not tensor.is_complex():
                array = self._recording.setup.replaced.get(tensor, to_numpy(tensor))
                value = TorchValue(-1, repr(name), array, origin=tensor)
                value.is_parameter = isinstance(tensor, self._torch.nn.Parameter)
                value.is_trained = tensor.requires_grad
                value.is_stored = value.is_parameter or name in self._stored
                self._recording.weights[name] = value
                self._flow[weights[name]] = frozenset([value])

    def enter(self, module: Module, arguments: Arguments) -> None:
        args, kwargs = arguments
        takes_one_tensor = len(args) == 1 and not kwargs and is_tensor(args[0])
        with_grad = self._torch.is_grad_enabled()
        calls, parent = self._recording.calls, self._call
        name, repeat = self._names[module], self._repeats[module]
        self._call = ModuleCall(
            len(calls), name, module, parent, repeat, takes_one_tensor, with_grad
        )
        calls.append(self._call)
        self._repeats[module] += 1
        if parent is not None:
            parent.is_leaf = False

    def passes(self, place: Border, tensor: Tensor) -> None:
        if place.role == "buffer":
            self._note_buffer(place, tensor)
            return
        call = self._recording.calls[place.call]
        value, version = self._known.get(tensor, (None, None))
        if value is None or version != tensor._version:
            value = self._new_value(call, place, tensor)
        if place.role == "input":
            call.inputs.append(value)
            call.device = tensor.device
            if call.parent is None:
                self._recording.inputs[_argument_name(call.module, place.key)] = value
                args, kwargs = self._recording.setup.arguments
                value.origin = dict(
                    [*torch_runs.tensors_in(args), *torch_runs.tensors_in(kwargs)]
                ).get(place.key)
        else:
            call.outputs.append(value)
            if call.parent is None:
                self._recording.outputs[place.key] = value

    def leave(self) -> None:
        assert self._call is not None
        self._call = self._call.parent

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        generator = self._torch.get_rng_state()
        result, name = function(*args, **kwargs), torch_runs.name_of(function)
        written = [tensor for _, tensor in torch_runs.tensors_in(result)]
        for tensor in written:
            if torch_runs.is_decision(name, args, tensor):
                self._recording.decisions.append(tensor.clone())
        if torch_runs.writes_in_place(name) and args and is_tensor(args[0]):
            written += [own for own in (args[0], args[0]._base) if own is not None]
        if not written or self._call is None:
            return result

        sources = self._sources(name, args, kwargs)
        self._call.functions.add(name)
        if not generator.equal(self._torch.get_rng_state()):
            self._call.random_shapes.append(tuple(written[0].shape))
        for source in sources:
            if self._call not in source.readers[-1:]:
                source.readers.append(self._call)
            if name in ("detach", "data") or not self._torch.is_grad_enabled():
                holder = next(own for own in self._call.lineage() if own.begins_with_grad)
                source.cuts.append(Cut(holder, len(self._recording.values)))
        for tensor in written:
            self._dtypes.add(tensor.dtype)
            self._flow[tensor] = sources | self._flow.get(tensor, frozenset())
        if args and is_tensor(args[0]):
            self._note_pieces(name, args[0], written)
        return result

    def end(self, result: Any) -> None:
        for key, tensor in torch_runs.tensors_in(result):
            if key not in self._recording.outputs and tensor.numel():
                self._recording.opaque_outputs.append(key)
        for dtype in self._dtypes:
            if dtype.is_floating_point:
                self._recording.dtypes.add(jnp.dtype(str(dtype).removeprefix("torch.")))

    def _note_buffer(self, place: Border, tensor: Tensor) -> None:
        recording, old = self._recording, self._recording.weights.get(place.key)
        if old is None or np.array_equal(old.array, to_numpy(tensor), equal_nan=True):
            return
        owners = [call for call in recording.calls if call.name == place.key.rpartition(".")[0]]
        maker = (owners or recording.calls[:1])[-1]
        sources = frozenset([old, *maker.inputs])
        new = TorchValue(
            len(recording.values), f"new {old.title}", _copy(tensor), maker, place, sources
        )
        recording.values.append(new)
        recording.new_buffers[place.key] = new

    def _sources(self, name: str, args: tuple[Any, ...], kwargs: Any) -> frozenset[TorchValue]:
        if name.endswith("_like") or name.startswith("new_"):
            return frozenset()
        read = args[:1] if name in _READ_FIRST_ONLY else (args, kwargs)
        sources: frozenset[TorchValue] = frozenset()
        for _, tensor in torch_runs.tensors_in(read):
            sources |= self._flow.get(tensor, frozenset())
        return sources

    def _note_pieces(self, name: str, argument: Tensor, results: list[Tensor]) -> None:
        whole = self._view_of.get(argument)
        if whole is None:
            return
        if torch_runs.writes_in_place(name):
            del self._view_of[argument]
        elif name in _VIEWS:
            self._view_of[results[0]] = whole
        elif name in _CUTS:
            for piece in results:
                room = whole.array.size - sum(own.size for own in whole.pieces)
                if 0 < piece.numel() < whole.array.size and piece.numel() <= room:
                    whole.pieces.append(_copy(piece))

    def _new_value(self, call: ModuleCall, place: Border, tensor: Tensor) -> TorchValue:
        maker = call if place.role == "output" else call.parent
        values = self._recording.values
        sources = self._flow.get(tensor, frozenset())
        value = TorchValue(len(values), _title(call, place), _copy(tensor), maker, place, sources)
        values.append(value)
        for source in sources:
            source.products.append(value)
        self._known[tensor] = value, tensor._version
        self._flow[tensor] = frozenset([value])
        self._view_of[tensor] = value
        return value


def _copy(tensor: Tensor) -> HostArray:
    """A later operation may write into the tensor."""
    return to_numpy(tensor).copy()


def _title(call: ModuleCall, place: Border) -> str:
    if place.role == "output":
        return f"output {place.key!r}" if place.key else "output"
    name = _argument_name(call.module, place.key)
    if call.parent is None:
        return f"input {name!r}"
    if call.takes_one_tensor:
        return f"input to {call.name!r}"
    return f"input {name!r} to {call.name!r}"


def _argument_name(module: Module, key: str) -> str:
    """`key`, with the name of a positional argument in place of its number."""
    first, dot, rest = key.partition(".")
    names = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    if first.isdigit() and int(first) < len(names):
        return names[int(first)] + dot + rest
    return key
