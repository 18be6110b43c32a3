"""A dispatch mode that writes down each of torch's operations as JAX code.

It runs below autograd, where a call such as `linear` or `layer_norm` still arrives whole.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from functrain.models import _ops
from functrain.models._errors import ConversionError
from functrain.models._graph import Statement, Value, dtype_code, literal
from functrain.models._torch import frames
from functrain.models._torch.kernels import Kernels, Operation, by_name, name_of, tensors_in
from functrain.models._torch.tape import SYMBOLIC, Slot, Tape, Tensor, View

aten = torch.ops.aten
_PRODUCT = re.compile(r" @ |^(linear|conv|conv_transpose|attention|recurrent|jnp\.einsum)\(")
_NATIVE_NORM = re.compile(r"_?native_\w+_norm\w*|_batch_norm_\w+_update")
_CHECKS = ("_assert_", "_functional_assert", "sym_constrain_range", "_linalg_check", "_print")
SEED_OF_A_TRACE = 0x5EED_7ACE
BRANCH_ON_DATA = "Use torch.where, or keep the number as a tensor."
SHAPE_FROM_DATA = "JAX needs fixed shapes: mask with torch.where instead of selecting."


class StoppedError(ConversionError):
    """The trace cannot go past a problem, which is already on the tape."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self, tape: Tape, fake_of: Callable[[Tensor], Tensor], supplied: Mapping[str, str]
    ) -> None:
        """`fake_of` stands in for a real tensor. `supplied` has the user's functions' names."""
        super().__init__()
        self.tape, self._fake_of, self._supplied = tape, fake_of, supplied
        self.kernels = Kernels()
        self._decomposing: list[Operation] = []
        self._uniform: set[str] = set()

    def read(self, tensor: Tensor) -> Value:
        return self.tape.read(self.tape.slot(self.known(tensor)))

    def known(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, FakeTensor):
            return self._fake_of(tensor)
        if not self.tape.knows(tensor):
            self.tape.refuse(
                "A cache outside the module has kept a tensor of an earlier trace, without data",
                "Clear that cache, and call the module once before you convert it.",
            )
            raise StoppedError
        return tensor

    def __torch_dispatch__(
        self, operation: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), name_of(operation)
        if (
            self.kernels.running
            or operation.namespace in ("prim", "profiler")
            or name.startswith("sym_")
        ):
            return operation(*args, **kwargs)
        if name.startswith(_CHECKS):
            return None
        if not self._decomposing:
            self.tape.name_variables()
        args, kwargs = tree_map_only(torch.Tensor, self.known, (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        if name in ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            return self._as_python_number(operation, args, kwargs)
        if name == "lift_fresh":
            return args[0]
        if name == "lt" and self._is_never_true(*args):
            with self:
                return torch.zeros(args[0].shape, dtype=torch.bool)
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
        self._remember_constants(operation, args, kwargs, result)
        if (
            torch.Tag.nondeterministic_seeded in operation.tags
            and torch.initial_seed() != SEED_OF_A_TRACE
        ):
            self.tape.refuse(
                "The forward pass seeds its own draws", "Keep fixed noise in a buffer."
            )
        if name == "rand":
            self._uniform.add(self.tape.slot(result).value.token)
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
        self.tape.refuse(f"The shape of `{name}`'s result depends on data", SHAPE_FROM_DATA)
        raise StoppedError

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
                    if result is NotImplemented and operation in decomposition_table:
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
            self.tape.refuse("A draw has a generator of its own", "Leave out `generator=`.")
            raise StoppedError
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
            self.tape.refuse("A write that changes a tensor's shape", "Build a new tensor instead.")
            raise StoppedError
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

    def _is_never_true(self, x: Tensor, other: Any) -> bool:
        """Whether `x < other` is `torch.rand([]) < 0`, which is how LayerDrop is turned off."""
        token = self.tape.slot(x).value.token
        if token not in self._uniform or not isinstance(other, int | float) or other > 0 or x.ndim:
            return False
        for statement in self.tape.scopes[-1].body:
            if statement.targets == [token]:
                statement.is_needless_draw = True
        return True

    def _remember_constants(
        self, operation: Operation, args: Any, kwargs: Any, result: Any
    ) -> None:
        constants, call = self.tape.constants, (args, kwargs)
        tokens = {id(tensor): self.tape.slot(tensor).value.token for tensor in tensors_in(call)}
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random or not all(token in constants for token in tokens.values()):
            return

        def real(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                return constants[tokens[id(argument)]]()
            return argument.node.pytype(argument) if isinstance(argument, SYMBOLIC) else argument

        @functools.cache
        def compute() -> list[Tensor]:
            real_args, real_kwargs = tree_map(real, call)
            with _disable_current_modes():
                return tensors_in(operation(*real_args, **real_kwargs))

        for index, tensor in enumerate(tensors_in(result)):
            token = self.tape.slot(tensor).value.token
            constants.setdefault(token, lambda index=index: compute()[index])  # type: ignore[misc]

    def _as_python_number(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        values = {id(tensor): self.read(tensor) for tensor in tensors_in(args)}
        if all(value.token in self.tape.constants for value in values.values()):
            compute = {key: self.tape.constants[value.token] for key, value in values.items()}
            real = tree_map_only(torch.Tensor, lambda tensor: compute[id(tensor)](), args)
            with _disable_current_modes():
                return operation(*real, **kwargs)
        x = args[0]
        if name_of(operation) not in ("item", "_local_scalar_dense") or x.dtype == torch.bool:
            if (answer := frames.answer_that_does_not_raise()) is not None:
                return answer
            self.tape.refuse("A branch depends on a tensor's values", BRANCH_ON_DATA)
            raise StoppedError
        sizes = x.fake_mode.shape_env
        with sizes.ignore_fresh_unbacked_symbols():
            is_float = x.is_floating_point()
            number = (
                sizes.create_unbacked_symfloat() if is_float else sizes.create_unbacked_symint()
            )
        value = self.tape.detached(values[id(x)])
        scalar = Value("", (), value.dtype)
        self.tape.items[number.node.expr] = self.tape.emit(f"{value}.reshape(())", scalar, "item")
        return number


def _is_whole_storage(x: Tensor) -> bool:
    size = x.untyped_storage().nbytes() // x.element_size()
    return bool(x.is_contiguous() and x.storage_offset() == 0 and x.numel() == size)
