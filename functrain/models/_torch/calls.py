"""What a dispatch mode does not see: calls of modules, custom gradients, checkpoints, autocast."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from functrain.models._graph import FUNCTION, Scope, Statement, literal
from functrain.models._torch.recorder import Recorder
from functrain.models._torch.state import Module
from functrain.models._torch.tape import Slot, Tensor

_AS_A_FUNCTION = "Write it as a torch.autograd.Function, whose backward is converted."


class _Context:
    """What a custom function's `forward` leaves for its `backward`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor, ...] = ()
        self.dirty: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Tensor) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


class Calls(TorchFunctionMode):  # type: ignore[misc]
    def __init__(
        self, recorder: Recorder, root: Module, on_return: Callable[[Module], None]
    ) -> None:
        super().__init__()
        self._recorder, self._tape, self._on_return = recorder, recorder.tape, on_return
        self._paths: dict[int, list[str]] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            self._paths.setdefault(id(module), []).append(path)
        self.checkpoints = 0

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        call_module = torch.nn.Module._call_impl
        enter, leave = torch.autocast.__enter__, torch.autocast.__exit__
        is_autocast_enabled, regions = torch.is_autocast_enabled, []

        def on_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            with self._module_scope(module, args, kwargs):
                outputs = call_module(module, *args, **kwargs)
                self._tape.name_variables(outputs if isinstance(outputs, dict) else {})
                return outputs

        def on_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._custom_function(function, args, kwargs)

        def on_enter(region: Any) -> Any:
            regions.append(self._tape.in_float32)
            self._tape.in_float32 = not region._enabled
            return enter(region)

        def on_leave(region: Any, *error: Any) -> Any:
            self._tape.in_float32 = regions.pop()
            return leave(region, *error)

        def on_asking(*device: str) -> Any:
            # transformers enters its float32 regions only while autocast is on.
            return sys._getframe(1).f_code.co_name == "maybe_autocast" or is_autocast_enabled(
                *device
            )

        patches = [
            (torch.nn.Module, "_call_impl", on_call),
            (torch.autograd.function._SingleLevelFunction, "apply", classmethod(on_apply)),
            (torch.utils.checkpoint, "_checkpoint_without_reentrant_generator", self._two_halves),
            (torch.autocast, "__enter__", on_enter),
            (torch.autocast, "__exit__", on_leave),
            (torch, "is_autocast_enabled", on_asking),
            # It reads the mask's values, only to pick a faster kernel.
            (torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            with self:
                yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._recorder.kernels.running:
            return function(*args, **(kwargs or {}))
        if function == torch.Tensor.data.__set__:
            with torch.no_grad():
                return self._recorder.assign(*args)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = (*_with_symbols_selected(args[0], args[1]), *args[2:])
        if function == torch.Tensor.requires_grad.__get__ and self._tape.knows(args[0]):
            slot = self._tape.slot(args[0])  # below autograd, only a parameter knows it itself
            if not slot.is_parameter:
                return slot.value.differentiable and not slot.untracked
        if function is torch.Tensor.contiguous:  # its shortcut would assume that no size is 1
            return torch.ops.aten.contiguous(*args, **(kwargs or {}))
        if function is torch.Tensor.register_hook:
            self._tape.stop("A hook on a tensor's gradient cannot be followed", _AS_A_FUNCTION)
        if function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            self._tape.stop(
                "The forward pass takes a gradient itself",
                "Convert the module without that part, and write it with jax.grad.",
            )
        if function in (torch.Tensor.numpy, torch.Tensor.__array__) and self._tape.knows(args[0]):
            self._tape.stop("A tensor is handed to numpy", "Use torch's operations on it.")
        return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def _module_scope(self, module: Module, args: Any, kwargs: Any) -> Iterator[None]:
        tape, caller = self._tape, self._tape.scopes[-1]
        everywhere = torch.nn.modules.module
        hooks = [module._backward_hooks, module._backward_pre_hooks]
        if any([*hooks, everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks]):
            tape.stop(f"A backward hook on a {type(module).__name__}", _AS_A_FUNCTION)
        paths = [path for path in self._paths.get(id(module), ()) if caller.reach(path) is not None]
        if not paths:  # it lives elsewhere in the tree, so its operations join the caller's
            yield
            return
        tape.name_variables()
        scope = Scope(type(module).__name__, paths[0])
        tape.append(Statement([], f"{FUNCTION}()", scope=scope))
        with tape.inside(scope):
            tape.name_variables(_named_arguments(module.forward, args, kwargs))
            yield
            self._on_return(module)

    @contextlib.contextmanager
    def _checkpoint(self) -> Iterator[None]:
        scope = Scope("checkpointed", self._tape.scopes[-1].path)
        self._tape.name_variables()
        self._tape.append(Statement([], f"{FUNCTION}()", scope=scope, checkpointed=True))
        self.checkpoints += 1
        with self._tape.inside(scope):
            yield
        self.checkpoints -= 1

    def _two_halves(self, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        """torch advances this once before the checkpointed function, and once after."""
        with self._checkpoint():
            yield

    def _custom_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        tape, read = self._tape, self._recorder.read
        if function is torch.utils.checkpoint.CheckpointFunction:
            with self._checkpoint():
                return args[0](*args[2:])
        inputs = {}
        for index, argument in enumerate(args):
            if isinstance(argument, torch.Tensor) and torch.is_grad_enabled():
                inputs[index] = read(argument)
        inputs = {index: value for index, value in inputs.items() if value.differentiable}
        context = _Context(tuple(index in inputs for index in range(len(args))))
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                result = function.forward(context, *args, **kwargs)
            else:
                result = function.forward(*args, **kwargs)
                function.setup_context(context, args, result)
            results = list(result) if isinstance(result, tuple) else [result]
            outputs = {}
            for index, output in enumerate(results):
                is_float = isinstance(output, torch.Tensor) and output.is_floating_point()
                if is_float and not _is_among(output, context.non_differentiable):
                    outputs[index] = read(output)
        if not inputs or not outputs:
            return result

        backward = self._backward(function, context, args, list(inputs), results, list(outputs))
        values = [tape.new_value(value, True) for value in outputs.values()]
        code = f"with_backward({FUNCTION}, {tuple(inputs.values())}, {tuple(outputs.values())})"
        tape.append(Statement([v.token for v in values], code, unpacks=True, scope=backward))
        for index, value in zip(outputs, values, strict=True):
            if _is_among(results[index], context.dirty):
                tape.write(tape.slot(results[index]), value)
            else:
                with self._recorder.kernels.unrecorded():
                    results[index] = torch.empty_like(results[index])
                tape.bind(results[index], Slot(value))
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _backward(
        self,
        function: Any,
        context: _Context,
        args: Any,
        inputs: list[int],
        results: list[Any],
        outputs: list[int],
    ) -> Scope:
        """A function from the gradients of the `outputs` to those of the `inputs`."""
        tape, scope = self._tape, Scope(f"{function.__name__}Backward", None)
        with tape.inside(scope), torch.no_grad():
            incoming = []
            for index, result in enumerate(results):
                gradient = torch.zeros_like(result) if isinstance(result, torch.Tensor) else None
                if index in outputs:
                    value = tape.new_value(gradient, True)
                    tape.bind(gradient, Slot(value, untracked=True))
                    scope.parameters.append(value.token)
                    scope.names[value.token] = "gradient"
                incoming.append(gradient)
            self.checkpoints += 1  # here too, no buffer may change
            backward = (
                function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
            )
            outgoing = backward(context, *incoming)
            self.checkpoints -= 1
            outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
            values = []
            for index in inputs:
                like, gradient = args[index], outgoing[index]
                if gradient is None:
                    gradient = torch.zeros_like(like)
                if gradient.shape != like.shape:
                    gradient = gradient.sum_to_size(like.shape)
                values.append(self._recorder.read(gradient.to(like.dtype)))
        scope.returns = literal(tuple(values))
        if any(statement.has_effect for statement in scope.body):
            tape.refuse(f"{function.__name__}.backward draws random numbers", "Draw in `forward`.")
        return scope


def _with_symbols_selected(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """`x[:, length - 1]` as a `select`, since a subscript would fix the symbol."""
    items = index if isinstance(index, tuple) else (index,)
    if not any(isinstance(item, torch.SymInt) for item in items):
        return x, index
    axis, others = 0, []
    for position, item in enumerate(items):
        if isinstance(item, torch.SymInt):
            x = x.select(axis, item)
            continue
        others.append(item)
        if item is Ellipsis:
            axis = x.ndim - sum(map(_axes_taken, items[position + 1 :]))
        else:
            axis += _axes_taken(item)
    return x, tuple(others)


def _axes_taken(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype == torch.bool:
        return int(item.ndim)
    return 0 if item is None or isinstance(item, bool) else 1


def _is_said_to_be_causal(mask: Tensor, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _is_among(tensor: Tensor, tensors: tuple[Tensor, ...]) -> bool:
    return any(tensor is other for other in tensors)


def _named_arguments(forward: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        return dict(inspect.signature(forward).bind(*args, **kwargs).arguments) | dict(kwargs)
    except (TypeError, ValueError):  # a hook may yet change the arguments
        return {}
