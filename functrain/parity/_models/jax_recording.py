"""Tracing any JAX model, and evaluating it inside every call, loop and branch, into a `Program`."""

import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from functrain._core.jaxprs import bind, inner_jaxprs, walk
from functrain._core.leaves import is_instance, path_name
from functrain._core.tensors import is_tensor
from functrain._core.types import HostArray, PyTree
from functrain.parity._models import jax_program
from functrain.parity._models.jax_program import Line, Node, Operation, Program, stack, unstack

_Observer = Callable[[Node, HostArray], None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
STATE = "the state of a module: "
_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_DTYPE_PARAMS = ("dtype", "new_dtype", "preferred_element_type")
# Their parameters fix the dtypes, or they work on the bits.
_FIXED_DTYPES = {"bitcast_convert_type", "ffi_call", "io_callback", "pure_callback"}


class Traced(NamedTuple):
    jaxpr: ClosedJaxpr
    inputs: list[jax.Array | np.ndarray[Any, Any]]
    input_names: list[str]
    output_names: list[str]
    replaced: dict[int, HostArray]
    """Other values for some inputs and constants, by the keys of their nodes."""


def trace_model(model: Callable[..., Any], arguments: Arguments) -> Traced:
    """Arrays among the arguments are inputs. Those that `model` holds are constants."""
    with_paths, structure = jax.tree.flatten_with_path(arguments, is_leaf=_is_stateful)
    leaves = [leaf for _, leaf in with_paths]
    if any(is_tensor(leaf) for leaf in leaves):
        raise TypeError("jax_inputs holds a torch tensor: pass tensor.numpy() in its place")
    traced_at = [
        index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)
    ]
    output_names = []

    def call(*arrays: jax.Array) -> list[Any]:
        copier = _Copier()
        own_leaves = [copier.copy(leaf) for leaf in leaves]
        for index, array in zip(traced_at, arrays, strict=True):
            own_leaves[index] = array
        args, kwargs = jax.tree.unflatten(structure, own_leaves)
        result = _callable(copier.copy(model))(*args, **kwargs)
        outputs = []
        for path, leaf in jax.tree.leaves_with_path(result):
            if isinstance(leaf, jax.Array | np.ndarray):
                output_names.append(path_name(path))
                outputs.append(leaf)
        for path, leaf in jax.tree.leaves_with_path(copier.module_states()):
            if isinstance(leaf, jax.core.Tracer):  # the call has written it
                output_names.append(STATE + path_name(path))
                outputs.append(leaf)
        return outputs

    inputs = [leaves[index] for index in traced_at]
    # By default, accelerators multiply float32 matrices in a lower precision.
    with jax.default_matmul_precision("highest"):
        jaxpr = jax.make_jaxpr(call)(*inputs)
    if all(name.startswith(STATE) for name in output_names):
        raise ValueError("jax_model returns no array, nor a pytree that holds one")
    input_names = [path_name(with_paths[index][0][1:]) for index in traced_at]
    return Traced(jaxpr, inputs, input_names, output_names, {})


def _is_stateful(node: Any) -> bool:
    is_nnx = is_instance(node, "flax.nnx", "Module") or is_instance(node, "flax.nnx", "Rngs")
    return is_nnx or is_instance(node, "equinox.nn", "State")


def _callable(model: Any) -> Any:
    if is_instance(model, "flax.linen", "Module") and model.scope is None:
        return model.apply
    return model


class _Copier:
    """Copies what a call would change: nnx modules, and equinox's state.

    It also reaches those that a method, a partial or a function such as `lambda x: model(x)` uses.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # a recursive function reaches itself
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def module_states(self) -> list[PyTree]:
        modules = [own for own in self._copies.values() if is_instance(own, "flax.nnx", "Module")]
        return [sys.modules["flax.nnx"].state(module) for module in modules]

    def _new(self, value: Any) -> PyTree:
        if is_instance(value, "equinox.nn", "State"):
            return jax.tree.map(lambda leaf: leaf, value)
        if _is_stateful(value):
            return sys.modules["flax.nnx"].clone(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            keywords = {name: self.copy(own) for name, own in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        used_globals = {}
        for name in function.__code__.co_names:
            if _is_stateful(function.__globals__.get(name)):
                used_globals[name] = self.copy(function.__globals__[name])
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        has_new_cell = any(
            a is not b for a, b in zip(cells, function.__closure__ or (), strict=True)
        )
        if not used_globals and not has_new_cell:
            return function
        namespace = function.__globals__ | used_globals
        copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _cell(self, cell: types.CellType) -> types.CellType:
        is_empty = cell == types.CellType()
        if is_empty or not _is_stateful(cell.cell_contents):
            return cell
        return types.CellType(self.copy(cell.cell_contents))


class _Array(NamedTuple):
    node: Node
    array: Any


def record_program(traced: Traced, float64: bool, observe: _Observer) -> Program:
    """Run the model once, and show each of its values to `observe`."""
    recorder = _ProgramRecorder(Program(float64), observe, traced.replaced)
    inputs = [recorder.new_leaf(array, -1 - at) for at, array in enumerate(traced.inputs)]
    outputs = recorder.walk(traced.jaxpr, inputs, None)
    program = recorder.program
    for name, value in zip(traced.input_names, inputs, strict=True):
        program.inputs[value.node] = name
    for name, value in zip(traced.output_names, outputs, strict=True):
        program.outputs.append((name, value.node))
    return program


class _ProgramRecorder:
    def __init__(
        self, program: Program, observe: _Observer, replaced: dict[int, HostArray]
    ) -> None:
        self.program, self._observe, self._replaced = program, observe, replaced
        self._leaves: dict[int, tuple[Any, _Array]] = {}
        self._lines: dict[int, Line | None] = {}

    def leaf(self, constant: Any) -> _Array:
        """A weight that several inner jaxprs close over is one node."""
        if id(constant) not in self._leaves:
            self._leaves[id(constant)] = constant, self.new_leaf(constant, id(constant))
        return self._leaves[id(constant)][1]

    def new_leaf(self, constant: Any, key: int) -> _Array:
        kind = jax.typeof(constant)
        node = self.program.add_node(kind.shape, kind.dtype)
        node.key, node.array = key, self._replaced.get(key, constant)
        is_literal = key > 0 and not node.shape and not isinstance(constant, jax.Array)
        node.is_differentiable = node.is_float and not is_literal
        if node.is_real and not isinstance(node.array, jax.Array):
            node.array = np.asarray(node.array, kind.dtype)
        return self._seen(node, node.array)

    def walk(self, jaxpr: ClosedJaxpr, inputs: Sequence[_Array], line: Line | None) -> list[_Array]:
        return walk(jaxpr, inputs, functools.partial(self._equation, outer_line=line), self.leaf)

    def _equation(
        self, equation: JaxprEqn, inputs: list[_Array], outer_line: Line | None
    ) -> list[_Array]:
        if id(equation) not in self._lines:
            self._lines[id(equation)] = jax_program.user_line(equation)
        line = self._lines[id(equation)] or outer_line
        name, inner = equation.primitive.name, inner_jaxprs(equation)
        if name in _CALLS:
            return self.walk(inner[0], inputs, line)
        if name == "cond":
            return self.walk(inner[int(inputs[0].array)], inputs[1:], line)
        carry = self._while(equation, inputs, line) if name == "while" else None
        if carry is not None:
            return carry
        if name == "scan" and equation.params["length"] > 0:
            return self._scan(equation, inputs, line)

        step = Operation(
            name, functools.partial(_bind, equation), [own.node for own in inputs], line
        )
        if name in _CUSTOM_DERIVATIVES:
            # Values come from inside, and gradients from the call as a whole.
            first = len(self.program.steps)
            results = self.walk(inner[0], inputs, line)
            return self._with_derivative(step, results, self.program.steps[first:])
        if any(len(jaxpr.eqns) > 1 for jaxpr in inner):
            self.program.closed.append(step)
        return self._step(step, inputs, [own.aval for own in equation.outvars])

    def _with_derivative(
        self, whole: Operation, results: list[_Array], inner_steps: list[Operation]
    ) -> list[_Array]:
        count, call = len(whole.inputs), whole.function

        def function(arrays: Sequence[Any], float64: bool) -> Sequence[Any]:
            if any(isinstance(array, jax.core.Tracer) for array in arrays):
                return call(arrays[:count], float64)
            return arrays[count:]

        for inner in inner_steps:
            inner.is_bypassed = True
        line = inner_steps[-1].line if inner_steps else whole.line
        nodes = [own.node for own in results]
        step = Operation(whole.name, function, whole.inputs + nodes, line)
        self.program.add_step(step)
        return self._outputs(step, [own.array for own in results], nodes)

    def _while(
        self, equation: JaxprEqn, inputs: list[_Array], line: Line | None
    ) -> list[_Array] | None:
        condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        carry_start = len(inputs) - len(equation.outvars)
        body_start = len(inputs) - len(body.in_avals)
        carry = inputs[carry_start:]
        going = self.walk(condition, inputs[:body_start] + carry, line)[0].array
        if np.ndim(going):  # under vmap, each row stops at its own time
            return None
        while going:
            carry = self.walk(body, inputs[body_start:carry_start] + carry, line)
            going = self.walk(condition, inputs[:body_start] + carry, line)[0].array
        return carry

    def _scan(self, equation: JaxprEqn, inputs: list[_Array], line: Line | None) -> list[_Array]:
        body, length = inner_jaxprs(equation)[0], equation.params["length"]
        scanned = _count_stacked(equation.invars, body.in_avals)
        carried = len(equation.outvars) - _count_stacked(equation.outvars, body.out_avals)
        fixed = len(inputs) - carried - scanned
        carry = inputs[fixed : fixed + carried]
        columns = []
        for value, kind in zip(
            inputs[fixed + carried :], body.in_avals[fixed + carried :], strict=True
        ):
            step = Operation("unstack", unstack, [value.node], line)
            columns.append(self._step(step, [value], [kind] * length))

        rows, iterations = {}, {}
        for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
            first = len(self.program.steps)
            row = [column[index] for column in columns]
            outputs = self.walk(body, inputs[:fixed] + carry + row, line)
            carry, rows[index] = outputs[:carried], outputs[carried:]
            iterations[index] = self.program.steps[first:]
        self._note_series([iterations[index] for index in range(length)])

        stacked = []
        for position, variable in enumerate(equation.outvars[carried:]):
            column = [rows[index][position] for index in range(length)]
            step = Operation("stack", stack, [own.node for own in column], line)
            stacked += self._step(step, column, [variable.aval])
        return carry + stacked

    def _note_series(self, iterations: list[list[Operation]]) -> None:
        series = defaultdict(list)
        for steps in iterations:
            for position, step in enumerate(steps):
                for number, node in enumerate(step.outputs):
                    series[position, number, step.name, node.shape, node.dtype].append(node)
        self.program.series += [own for own in series.values() if len(own) == len(iterations) > 1]

    def _step(self, step: Operation, inputs: list[_Array], kinds: Sequence[Any]) -> list[_Array]:
        self.program.add_step(step)
        return self._outputs(step, self.program.run(step, [own.array for own in inputs]), kinds)

    def _outputs(
        self, step: Operation, arrays: Sequence[Any], kinds: Sequence[Any]
    ) -> list[_Array]:
        values = []
        for array, kind in zip(arrays, kinds, strict=True):
            # A token has neither a shape nor a dtype.
            shape, dtype = getattr(kind, "shape", (0,)), getattr(kind, "dtype", np.dtype(bool))
            values.append(self._seen(self.program.add_node(shape, dtype, step), array))
        return values

    def _seen(self, node: Node, array: Any) -> _Array:
        if node.is_real:
            self._observe(node, np.asarray(array))
        return _Array(node, array)


def _count_stacked(variables: Sequence[Any], inner_kinds: Sequence[Any]) -> int:
    pairs = zip(variables, inner_kinds, strict=True)
    return sum(outer.aval.shape != inner.shape for outer, inner in pairs)


def _bind(equation: JaxprEqn, arrays: Sequence[Any], float64: bool) -> list[Any]:
    with equation.ctx.manager:
        if not float64:
            return bind(equation, arrays)
    if equation.primitive.name == "reduce_precision":
        return list(arrays)
    if equation.primitive.name in _FIXED_DTYPES or inner_jaxprs(equation):
        kinds: list[Any] = [own.aval for own in equation.invars]
        dtypes = [kind.dtype for kind in kinds]
        return bind(equation, [_cast(*pair) for pair in zip(arrays, dtypes, strict=True)])
    changed = {}
    for name in _DTYPE_PARAMS:
        if equation.params.get(name) is not None:
            changed[name] = _widest(equation.params[name])
    return bind(equation, [_cast(array, _widest(array.dtype)) for array in arrays], **changed)


def _widest(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return dtype


def _cast(array: Any, dtype: Any) -> Any:
    if jnp.issubdtype(array.dtype, jnp.inexact) and array.dtype != dtype:
        return np.asarray(array).astype(dtype)
    return array
