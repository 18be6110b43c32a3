"""One run of a module on tensors without data, from its inputs to a graph."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._export.utils import _compiling_state_context
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from functrain.models._errors import ConversionError
from functrain.models._graph import Code, Graph, Path, Statement, dtype_code, literal
from functrain.models._nests import leaves, map_leaves, path_text, plain_outputs
from functrain.models._torch import frames, state, unseen
from functrain.models._torch.calls import Calls
from functrain.models._torch.numbers import BRANCH_ON_DATA
from functrain.models._torch.recorder import SEED_OF_A_TRACE, Recorder
from functrain.models._torch.sizes import FreeSizes
from functrain.models._torch.state import Module, Tensors
from functrain.models._torch.tape import SYMBOLIC, Slot, StoppedError, Tape, Tensor

Freedom = Callable[[int, int], int | None]
"""From an axis and its size, the size to trace it with as a symbol, or `None` to fix it."""
_LARGEST_LITERAL = 32  # elements; a larger constant joins the buffers


class _FailedError(ConversionError):
    """The module's own code raised, perhaps because it cannot work with a symbol for a size."""


def trace(
    module: Module, inputs: Any, train: bool, supplied: Mapping[str, str], constants: list[Tensor]
) -> Graph:
    """The graph with the most free sizes. Large tensors from outside are added to `constants`."""
    shapes = [leaf.shape for leaf in leaves(inputs).values() if isinstance(leaf, torch.Tensor)]
    freedoms: list[Freedom] = [
        lambda axis, size: size if size > 1 else None,
        lambda axis, size: size if size > 1 and axis == 0 else None,
        lambda axis, size: None,
    ]
    if {shape[0] for shape in shapes if shape} == {1}:  # one example stands for any batch
        freedoms.insert(0, lambda axis, size: max(size, 2) if size > 1 or axis == 0 else None)
    generators = unseen.Generators(module)
    for freedom in freedoms:
        try:
            graph = _without_unseen_draws(
                lambda: _Tracer(module, supplied, constants), (inputs, train, freedom), generators
            )
        except _FailedError:
            if freedom is freedoms[-1]:
                raise
            continue
        tensors = leaves(inputs)
        example = {s: tensors[path].shape[axis] for s, (path, axis) in graph.symbols.items()}
        if all(condition.subs(example) for condition in graph.conditions):
            break
    return graph


def _without_unseen_draws(
    new_tracer: Callable[[], "_Tracer"],
    call: tuple[Any, bool, Freedom],
    generators: unseen.Generators,
) -> Graph:
    tracer = new_tracer()
    try:
        graph = tracer.run(*call)
        if generators.watch(tracer.tape.namespaces.values()):
            graph = new_tracer().run(*call)
    finally:
        if generators.rewind():  # this is the cause to name, whatever else went wrong
            tracer = new_tracer()
            with unseen.watching_lines(generators, tracer.tape):
                tracer.run(*call)
            raise ConversionError("the forward pass draws from Python's or numpy's generator")
    return graph


@contextlib.contextmanager
def _as_an_export() -> Iterator[None]:
    """Libraries then avoid reading tensors' values, and torch assumes nothing about sizes of 1."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)  # torch logs each error of a kernel before it raises it
    try:
        with (
            _compiling_state_context(),
            mock.patch.object(torch.compiler, "is_exporting", _is_exporting),
            shape_config.patch(backed_size_oblivious=True),
            torch.random.fork_rng(devices=[]),
        ):
            torch.default_generator.manual_seed(SEED_OF_A_TRACE)
            yield
    finally:
        logging.disable(before)


def _is_exporting() -> bool:
    """For an export, transformers' gated delta rule would unroll a solver that JAX has."""
    frame = sys._getframe(2)
    return frame.f_code.co_name != "torch_chunk_gated_delta_rule"


class _Tracer:
    def __init__(
        self, module: Module, supplied: Mapping[str, str], constants: list[Tensor]
    ) -> None:
        self.tape, self._module, self._constants = Tape(), module, constants
        self._recorder = Recorder(self.tape, self._fake_of, supplied)
        self._calls = Calls(self._recorder, module, self._store_buffers_of)
        self._sizes = FreeSizes(self.tape.graph, lambda: self._recorder.kernels.running)
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._tensors = Tensors()
        self._stored: dict[str, tuple[Tensor, str]] = {}
        """For each buffer, the tensor and the token that it was last seen to hold."""

    def run(self, inputs: Any, train: bool, freedom: Freedom) -> Graph:
        tape = self.tape
        with state.borrowed(self._module), _as_an_export():
            self._replace_weights()
            fakes = map_leaves(lambda path, leaf: self._input(path, leaf, freedom), inputs)
            try:
                with (
                    unseen.watching_entropy(tape),
                    torch._C._AutoDispatchBelowADInplaceOrView(),
                    self._sizes.mode,
                    self._recorder,
                    self._calls.followed(),
                ):
                    state.set_mode(self._module, train)
                    numbers = unseen.numbers_of(self._module)
                    self._finish(state.call(self._module, fakes))
                unseen.refuse_counters(numbers, self._module, tape)
            except StoppedError:
                pass
            except GuardOnDataDependentSymNode as error:
                problem = "A tensor's value is needed as a Python number"
                tape.problems[f"{problem}\n    {frames.line_of(error)}\n    {BRANCH_ON_DATA}"] = (
                    None
                )
            except Exception as error:
                if not tape.problems:
                    raise _FailedError(
                        f"the module raised {type(error).__name__} on these inputs, without their "
                        f"data: {error}\n    {frames.line_of(error)}"
                    ) from error
        if tape.problems:
            listing = "".join(f"\n- {problem}" for problem in tape.problems)
            raise ConversionError(f"cannot convert this {type(self._module).__name__}:{listing}")
        self._sizes.settle()
        return tape.graph

    def _fake(self, shape: Any, dtype: Any) -> Tensor:
        with self._recorder.kernels.unrecorded():
            return self._sizes.fake(shape, dtype)

    def _replace_weights(self) -> None:
        tensors = self._tensors = state.tensors_of(self._module)
        names: dict[str, tuple[str, ...]] = {name: (name,) for name in tensors.all}
        for alias, source in tensors.ties.items():
            if source in tensors.params:
                names[source] += (alias,)
        fakes = {}
        for name, tensor in tensors.all.items():
            fake = fakes[name] = self._weight(tensor, names[name], name in tensors.params)
            if name not in tensors.params:
                self._stored[name] = (fake, self.tape.slot(fake).value.token)
            elif tensor._backward_hooks:
                problem = f"A hook on the gradient of `{name}` cannot be followed"
                self.tape.problems[f"{problem}\n    Remove it, and apply it to JAX's gradient."] = (
                    None
                )
        tensors.put(fakes)

    def _weight(self, tensor: Tensor, names: tuple[str, ...], is_parameter: bool) -> Tensor:
        fake = self._fake(tensor.shape, tensor.dtype)
        if is_parameter:
            fake._is_param = True  # so that it is an instance of Parameter
            fake.requires_grad_(tensor.requires_grad)
        value = self.tape.new_value(fake, is_parameter)
        self.tape.graph.weights[value.token] = names
        self.tape.bind(fake, Slot(value, is_parameter=is_parameter))
        self._fakes[id(tensor)] = (tensor, fake)
        return fake

    def _fake_of(self, tensor: Tensor) -> Tensor:
        """For a real tensor that the forward pass made, or reached by another way than its name."""
        if id(tensor) in self._fakes:
            return self._fakes[id(tensor)][1]
        if tensor.requires_grad:
            self.tape.refuse(
                "A tensor that requires a gradient is not among the module's parameters",
                "Register it, or its module, in the module that you convert.",
            )
        with _disable_current_modes():
            if tensor.numel() > _LARGEST_LITERAL or tensor.is_meta:
                return self._weight(
                    tensor, (f"{state.CONSTANTS}.{self._number_of(tensor)}",), False
                )
            values, copy = tensor.tolist(), tensor.detach().cpu().clone()
        if tensor.dtype == torch.float32:
            values = map_leaves(lambda _, number: float(str(np.float32(number))), values)
        fake = self._fake(tensor.shape, tensor.dtype)
        dtype = dtype_code(str(tensor.dtype).split(".")[1])
        code = f"jnp.array({literal(values)}, {dtype})"
        if tensor.ndim > 1 and tensor.numel() == 0:
            code = f"jnp.zeros({tuple(tensor.shape)}, {dtype})"
        value = self.tape.emit(code, fake, "constant")
        self.tape.constants[value.token] = lambda: copy
        self.tape.bind(fake, Slot(value))
        self._fakes[id(tensor)] = (tensor, fake)
        return fake

    def _number_of(self, tensor: Tensor) -> int:
        for number, other in enumerate(self._constants):
            is_alike = other.dtype == tensor.dtype and not (other.is_meta or tensor.is_meta)
            if other is tensor or (is_alike and other.equal(tensor)):
                return number
        self._constants.append(tensor)
        return len(self._constants) - 1

    def _input(self, path: Path, leaf: Any, freedom: Freedom) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        shape = []
        for axis, size in enumerate(leaf.shape):
            example = freedom(axis, size) if size else None
            shape.append(size if example is None else self._sizes.symbol(example, path, axis))
        fake = self._fake(shape, leaf.dtype)
        value = self.tape.graph.inputs[path] = self.tape.new_value(fake, True)
        self.tape.bind(fake, Slot(value))
        return fake

    def _store_buffers_of(self, module: Module) -> None:
        holders = (id(module._buffers), id(vars(module)))
        for name in self._stored:
            is_own = id(self._tensors.places[name][0]) in holders
            if is_own and self.tape.scopes[-1].reach(name) is not None:
                self._store(name)

    def _store(self, name: str) -> None:
        """Write a buffer down, if it has changed in place or was assigned anew."""
        tape, (old, token) = self.tape, self._stored[name]
        new = self._tensors.current(name)
        if new is old and tape.slot(old).value.token == token:
            return
        if name in self._tensors.attributes and new is not old and not tape.has_read(token):
            return  # a result that the module keeps for a later look
        if not isinstance(new, torch.Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
            tape.refuse(f"`{name}` changes its shape or dtype", "Give it its final ones at once.")
            return
        if self._calls.checkpoints:
            tape.refuse(
                f"`{name}` changes in a checkpointed part, which torch runs twice",
                "Turn gradient checkpointing off for this layer.",
            )
        value, new = self._recorder.read(new), self._recorder.known(new)
        if new is not old:  # whoever still holds the old tensor must not see the new value
            kept = tape.slot(old)
            kept.value, kept.version = tape.emit(kept.value.token, kept.value), kept.version + 1
        stored = tape.new_value(value, value.differentiable)
        tape.graph.weights[stored.token] = (name,)
        tape.append(Statement([], value.token, stores=name))
        slot = tape.slot(new)
        slot.value = stored
        self._stored[name] = (new, stored.token)

    def _finish(self, outputs: Any) -> None:
        code = literal(map_leaves(self._output, plain_outputs(outputs)))
        for name in self._stored:
            self._store(name)
        self.tape.graph.root.returns = code

    def _output(self, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            value = self._recorder.read(leaf)
            return (
                self.tape.emit(value.token, value)
                if value.token in self.tape.graph.weights
                else value
            )
        if leaf is None or isinstance(leaf, (bool, int, float, str, *SYMBOLIC)):
            return self.tape.number(leaf)
        self.tape.refuse(
            f"{path_text('outputs', path)} is a {type(leaf).__name__}, which JAX cannot return",
            "Return its tensors, in a tuple or a dict.",
        )
        return Code("None")
