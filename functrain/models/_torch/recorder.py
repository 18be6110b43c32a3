"""A dispatch mode that writes down each of torch's operations as JAX code.

It runs below autograd, where a call such as `linear` or `layer_norm` still arrives whole.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from functrain.models import _ops
from functrain.models._graph import Statement, Value, dtype_code, literal
from functrain.models._torch import numbers
from functrain.models._torch.kernels import Kernels, Operation, by_name, name_of, tensors_in
from functrain.models._torch.tape import Slot, StoppedError, Tape, Tensor, View

aten = torch.ops.aten
_PRODUCT = re.compile(
    r" @ |^(linear|conv|conv_transpose|attention|recurrent|grouped_matmul|jnp\.einsum)\("
)
_NATIVE_NORM = re.compile(r"_?native_(batch|layer)_norm\w*|_batch_norm_\w+_update")
_CHECKS = ("_assert_", "_functional_assert", "sym_constrain_range", "_linalg_check", "_print")
SEED_OF_A_TRACE = 0x5EED_7ACE
SHAPE_FROM_DATA = "JAX needs fixed shapes: mask with torch.where instead of selecting."


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self, tape: Tape, fake_of: Callable[[Tensor], Tensor], supplied: Mapping[str, str]
    ) -> None:
        """`fake_of` stands in for a real tensor. `supplied` has the user's functions' names."""
        super().__init__()
        self.tape, self._fake_of, self._supplied = tape, fake_of, supplied
        self.kernels = Kernels()
        self._decomposing: list[Operation] = []

    def read(self, tensor: Tensor) -> Value:
        return self.tape.read(self.tape.slot(self.known(tensor)))

    def known(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, FakeTensor):
            return self._fake_of(tensor)
        if not self.tape.knows(tensor):
            self.tape.stop(
                "A cache outside the module has kept a tensor of an earlier trace, without data",
                "Clear that cache, and call the module once before you convert it.",
            )
        return tensor

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), name_of(operation)
        is_question = operation.namespace in ("prim", "profiler") or name.startswith("sym_")
        if self.kernels.running or is_question:
            return operation(*args, **kwargs)
        if name.startswith(_CHECKS):
            return None
        if not self._decomposing:
            self.tape.name_variables()
        args, kwargs = tree_map_only(torch.Tensor, self.known, (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        if name in numbers.TO_PYTHON:
            return numbers.in_python(self.tape, operation, args, kwargs)
        if name == "lift_fresh":
            return args[0]
        if name == "lt" and numbers.is_layer_drop_at_zero(self.tape, *args):
            with self:
                return torch.zeros(args[0].shape, dtype=torch.bool)
        if name == "clamp" and aten.grid_sampler_2d.default in self._decomposing:
            with self:  # as in its kernel, a point on the border gets no gradient
                return aten.hardtanh(*args)
        if name in self._supplied:
            return self._call_supplied(operation, args, kwargs)
        if operation._schema.is_mutable:
            return self._in_place(operation, args, kwargs)
        if name in _ops.TABLE:
            result = self._from_table(operation, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._decomposed(operation, args, kwargs)

    def operand(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.read(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(self.operand, argument))
        if isinstance(argument, torch.dtype):
            return dtype_code(str(argument).split(".")[1])
        return self.tape.number(argument)

    def _from_table(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        name, arguments = name_of(operation), by_name(operation, args, kwargs)
        if name == "as_strided" and not _is_whole_storage(args[0]):
            return NotImplemented
        result = self._fake_result(operation, args, kwargs)
        source = arguments.get("x")
        if result is source:
            if name != "dropout" and not (name == "to" and torch.is_grad_enabled()):
                return result
            with self.kernels.unrecorded():
                result = aten.alias(source)
        operands = {key: self.operand(argument) for key, argument in arguments.items()}
        changed = []
        for spec, (key, operand) in zip(operation._schema.arguments, operands.items(), strict=True):
            if operand is not None and operand != self.operand(spec.default_value):
                changed.append(key)
        out = tree_map(lambda like: self.tape.new_value(like, False), result)
        code = _ops.lower(name, operands, changed, tuple(out) if isinstance(out, list) else out)
        if code is None:
            return NotImplemented
        self._record(operation, code, result, source)
        numbers.remember_constants(self.tape, operation, (args, kwargs), result)
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random and torch.initial_seed() != SEED_OF_A_TRACE:
            self.tape.refuse("The forward pass seeds its own draws", "Keep the noise in a buffer.")
        if name == "batch_norm" and arguments["training"] and operands["running_mean"]:
            self._move_statistics(arguments)
        return result

    def _fake_result(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self.kernels.result(operation, args, kwargs)
        if result is None:
            self._stop_at_a_shape(operation)
        return result

    def _stop_at_a_shape(self, operation: Operation) -> NoReturn:
        name = name_of(self._decomposing[0] if self._decomposing else operation)
        self.tape.stop(f"The shape of `{name}`'s result depends on data", SHAPE_FROM_DATA)

    def _record(
        self, operation: Operation, code: str | tuple[str, ...], result: Any, source: Any
    ) -> None:
        tape, name = self.tape, name_of(operation)
        hint, results = name.rpartition(":")[2].strip("_"), tensors_in(result)
        start = len(tape.scopes[-1].body)
        is_view = isinstance(source, torch.Tensor) and torch._C._is_alias_of(results[0], source)
        if isinstance(code, tuple):
            codes = list(code)
            values = [tape.emit(*pair, hint) for pair in zip(codes, results, strict=True)]
        elif not isinstance(result, torch.Tensor):
            codes = [f"{code}[{index}]" for index in range(len(results))]
            values = tape.emit_several(code, results, hint)
        elif code in tape.graph.values and (is_view or code not in tape.graph.weights):
            codes, values = [code], [tape.graph.values[code]]
        else:
            codes, values = [code], [tape.emit(code, result, hint)]
        for statement in tape.scopes[-1].body[start:]:
            statement.in_float32 = tape.in_float32 and _PRODUCT.search(statement.code) is not None
        for tensor, value, its_code in zip(results, values, codes, strict=True):
            slot = Slot(value, untracked=not torch.is_grad_enabled())
            if is_view:
                parent = tape.slot(source)
                slot.view = View(parent, name, its_code, parent.value.token)
                slot.version = parent.root.version
            tape.bind(tensor, slot)

    def _move_statistics(self, arguments: dict[str, Any]) -> None:
        statistics = [arguments["running_mean"], arguments["running_var"]]
        operands = self.operand([arguments["x"], *statistics, arguments["momentum"]])
        values = [self.tape.new_value(like, False) for like in statistics]
        code = f"running_statistics{literal(operands)}"
        self.tape.append(Statement([value.token for value in values], code, unpacks=True))
        for tensor, value in zip(statistics, values, strict=True):
            self.tape.write(self.tape.slot(tensor), value)

    def _call_supplied(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        result = self._fake_result(operation, args, kwargs)
        if operation._schema.is_mutable:
            self.tape.refuse(f"`{operation}` writes in place", "Make it return its result.")
        parts = []
        arguments = by_name(operation, args, kwargs).values()
        for spec, argument in zip(operation._schema.arguments, arguments, strict=True):
            keyword = f"{spec.name}=" if spec.kwarg_only else ""
            parts.append(keyword + literal(self.operand(argument)))
        code = f"{self._supplied[name_of(operation)]}({', '.join(parts)})"
        self._record(operation, code, result, None)
        return result

    def _decomposed(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if self._decomposing.count(operation) < 2:  # a few call themselves once, on a batch of one
            self._decomposing.append(operation)
            try:
                with self:
                    result = operation.decompose(*args, **kwargs)
                    if result is NotImplemented and _has_a_faithful_decomposition(operation):
                        result = decomposition_table[operation](*args, **kwargs)
            finally:
                self._decomposing.pop()
            if result is not NotImplemented and _NATIVE_NORM.fullmatch(name_of(operation)):
                with self:  # their statistics carry no gradient
                    return result[0], *(statistic.detach() for statistic in result[1:])
            if result is not NotImplemented:
                return result
        return self._missing(operation, args, kwargs)

    def _missing(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        # The user knows the operation that they called, and not the parts that it was taken into.
        called = self._decomposing[0] if self._decomposing else operation
        name = called._schema.name
        if kwargs.get("generator") is not None:
            self.tape.stop("A draw has a generator of its own", "Leave out `generator=`.")
        if torch.Tag.dynamic_output_shape in operation.tags:
            self._stop_at_a_shape(operation)
        self.tape.refuse(
            f"The operation `{name}` is missing"
            + ("" if called is operation else f" ({operation})"),
            f"Supply it in JAX, with from_torch(..., ops={{{name!r}: function}}).",
        )
        try:
            with self.kernels.unrecorded():
                result = operation(*args, **kwargs)
        except Exception as error:
            raise StoppedError from error
        for tensor in tensors_in(result):
            if not self.tape.knows(tensor):
                self.tape.bind(tensor, Slot(self.tape.emit("None", tensor)))
        return result

    def _in_place(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """The same operation out of place, and then a write."""
        name, schema = name_of(operation), operation._schema
        outs = [spec.name for spec in schema.arguments if spec.is_out]
        functional = name if outs else re.sub(r"^__i|(?<!_)_$", lambda m: m[0][:-1], name)
        functional = "normal_functional" if name == "normal_" else functional
        if (functional == name and not outs) or name in ("resize_", "set_", "resize_as_"):
            return self._decomposed(operation, args, kwargs)
        if not hasattr(aten, functional) or name.startswith("_foreach"):
            return self._decomposed(operation, args, kwargs)
        targets = [kwargs.pop(out) for out in outs] or [args[0]]
        if name == "bernoulli_" and len(args) == 1:
            args = (*args, 0.5)
        with self:
            results = tensors_in(getattr(aten, functional)(*args, **kwargs))
        for target, result in zip(targets, results, strict=True):
            if torch.Tag.inplace_view in operation.tags:
                slot = self.tape.slot(result)
                with self.kernels.unrecorded():
                    operation(*args, **kwargs)
                self.tape.bind(target, slot)
            else:
                self.assign(target, result)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def assign(self, target: Tensor, source: Tensor) -> None:
        """Put the values of `source` into `target`."""
        if target.shape != source.shape:
            self.tape.stop("A write that changes a tensor's shape", "Build a new tensor instead.")
        value = self.read(source)
        if source.dtype != target.dtype:
            value = self.tape.emit(f"{value}.astype({self.operand(target.dtype)})", target)
        elif value.token in self.tape.graph.weights:
            value = self.tape.emit(value.token, value)  # the weight may be stored anew later
        slot = self.tape.slot(self.known(target))
        if slot.root.is_parameter:
            self.tape.refuse(
                "A parameter is changed in the forward pass",
                "Change it after the optimizer's step instead, or make it a buffer.",
            )
        self.tape.write(slot, value)


def _has_a_faithful_decomposition(operation: Operation) -> bool:
    """That of a sampler draws otherwise than its kernel, so torch could not follow JAX."""
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    return operation in decomposition_table and not is_random


def _is_whole_storage(x: Tensor) -> bool:
    size = x.untyped_storage().nbytes() // x.element_size()
    return bool(x.is_contiguous() and x.storage_offset() == 0 and x.numel() == size)
