"""Where the forward pass takes a tensor's value into Python, as `.item()` and `if` do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from functrain.models._graph import Value
from functrain.models._torch import frames
from functrain.models._torch.kernels import Operation, name_of, tensors_in
from functrain.models._torch.tape import SYMBOLIC, Tape, Tensor

BRANCH_ON_DATA = "Use torch.where, or keep the number as a tensor."
TO_PYTHON = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")


def remember_constants(tape: Tape, operation: Operation, call: Any, result: Any) -> None:
    """If the call's tensors are constants, so are its results. They are computed only on demand."""
    tokens = {id(tensor): tape.slot(tensor).value.token for tensor in tensors_in(call)}
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    if is_random or not all(token in tape.constants for token in tokens.values()):
        return

    def real(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return tape.constants[tokens[id(argument)]]()
        return argument.node.pytype(argument) if isinstance(argument, SYMBOLIC) else argument

    @functools.cache
    def computed(index: int) -> Tensor:
        args, kwargs = tree_map(real, call)
        with _disable_current_modes():
            return tensors_in(operation(*args, **kwargs))[index]

    for index, tensor in enumerate(tensors_in(result)):
        compute: Callable[[], Tensor] = functools.partial(computed, index)
        tape.constants.setdefault(tape.slot(tensor).value.token, compute)


def in_python(tape: Tape, operation: Operation, args: Any, kwargs: Any) -> Any:
    """The true number for a constant, and otherwise a symbol that can only be computed with."""
    x = args[0]
    is_truth = name_of(operation) not in ("item", "_local_scalar_dense") or x.dtype == torch.bool
    if is_truth and (answer := frames.answer_that_does_not_raise()) is not None:
        return answer
    values = {id(tensor): tape.read(tape.slot(tensor)) for tensor in tensors_in(args)}
    if all(value.token in tape.constants for value in values.values()):
        real = tree_map_only(torch.Tensor, lambda t: tape.constants[values[id(t)].token](), args)
        with _disable_current_modes():
            return operation(*real, **kwargs)
    if is_truth and "layerdrop" in frames.current_line().lower():
        tape.stop("A branch depends on a draw", "Set the rate of this LayerDrop to 0.")
    if is_truth:
        tape.stop("A branch depends on a tensor's values", BRANCH_ON_DATA)
    sizes = x.fake_mode.shape_env
    with sizes.ignore_fresh_unbacked_symbols():
        if x.is_floating_point():
            number = sizes.create_unbacked_symfloat()
        else:
            number = sizes.create_unbacked_symint()
    value = tape.detached(values[id(x)])
    scalar = Value("", (), value.dtype)
    tape.items[number.node.expr] = tape.emit(f"{value}.reshape(())", scalar, "item")
    return number


def is_layer_drop_at_zero(tape: Tape, x: Tensor, other: Any) -> bool:
    """Whether `x < other` is `torch.rand([]) < 0`, which is never true and so needs no draw."""
    if x.ndim or not isinstance(other, int | float) or other > 0:
        return False
    for statement in tape.scopes[-1].body:
        if statement.hint == "rand" and statement.targets == [tape.slot(x).value.token]:
            statement.is_needless_draw = True
            return True
    return False
