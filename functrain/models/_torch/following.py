"""A dispatch mode that gives torch's samplers the values that JAX drew."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from functrain._core.tensors import on_host
from functrain.models._torch import frames
from functrain.models._torch.kernels import by_name, name_of
from functrain.models._torch.state import as_tensor
from functrain.models._torch.tape import Tensor
from functrain.models.draws import Draw, describe

_KINDS = {
    "bernoulli": "bernoulli",
    "native_dropout": "bernoulli",
    "rand": "uniform",
    "rand_like": "uniform",
    "uniform": "uniform",
    "randn": "normal",
    "randn_like": "normal",
    "normal": "normal",
    "exponential": "exponential",
    "randint": "randint",
    "randint_like": "randint",
    "randperm": "permutation",
}


@dataclass(frozen=True)
class _Wanted:
    kind: str
    shape: tuple[int, ...]
    parameters: tuple[Any, ...]

    def has_the_form_of(self, draw: Draw) -> bool:
        squeezed = [size for size in self.shape if size != 1]
        return draw.kind == self.kind and list(np.squeeze(draw.values).shape) == squeezed

    def is_met_by(self, draw: Draw) -> bool:
        if not self.has_the_form_of(draw):
            return False
        pairs = zip(self.parameters, draw.parameters, strict=True)
        return all(np.allclose(np.squeeze(a), np.squeeze(b), 1e-4, 2e-5) for a, b in pairs)


class Follower(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, draws: list[Draw]) -> None:
        super().__init__()
        self._waiting = draws
        self._problems: list[str] = []
        self._by_state: dict[int, Draw | None] = {}
        self._unserved: tuple[Tensor, str] | None = None
        self._contexts = contextlib.ExitStack()
        self._state = torch.get_rng_state()

    def begin(self) -> None:
        self._contexts.enter_context(torch.random.fork_rng(devices=[]))
        torch.set_rng_state(self._state)
        if self._waiting and torch.cuda.is_initialized():  # fused kernels draw unseen
            self._contexts.enter_context(sdpa_kernel(SDPBackend.MATH))
        self._contexts.enter_context(self)

    def end(self) -> None:
        self._state = torch.get_rng_state()
        self._contexts.close()

    def problems(self) -> list[str]:
        return self._problems + [f"JAX draws {draw}, and torch does not" for draw in self._waiting]

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = name_of(operation).removesuffix("_")
        if name == "lt" and self._unserved and args[0] is self._unserved[0]:
            if isinstance(args[1], int | float) and args[1] <= 0:  # a LayerDrop that is off
                self._problems.remove(self._unserved[1])
            self._unserved = None
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return result
        arguments = by_name(operation, args, kwargs or {})
        if arguments.get("generator") is not None:  # as a sampler's is; a model's is refused
            return result
        if name not in _KINDS:
            if arguments.get("dropout_p", arguments.get("dropout", name == "multinomial")):
                self._problems.append(f"torch's {name} draws by itself, at {frames.current_line()}")
            return result
        if name == "native_dropout" and arguments["train"] is False:
            return result
        output = result[0] if name == "native_dropout" else result
        draw = self._next(
            _Wanted(_KINDS[name], tuple(output.shape), _parameters(name, arguments)), output
        )
        if draw is None:
            return result
        values = as_tensor(draw.values).reshape(output.shape).to(output.device)
        if name == "native_dropout":
            return args[0] * values / max(1 - arguments["p"], 1e-30), values
        if name == "normal":
            values = arguments["mean"] + arguments["std"] * values
        return output.copy_(values / arguments["lambd"] if name == "exponential" else values)

    def _next(self, wanted: _Wanted, output: Tensor) -> Draw | None:
        # A checkpoint puts the generator back before it runs again, so a state names a draw.
        state = int(torch.randint(2**62, ()))
        if state not in self._by_state:
            self._by_state[state] = self._take(wanted, output)
        return self._by_state[state]

    def _take(self, wanted: _Wanted, output: Tensor) -> Draw | None:
        waiting = self._waiting
        if waiting and wanted.is_met_by(waiting[0]):
            return waiting.pop(0)
        own = describe(wanted.kind, wanted.shape, wanted.parameters)
        own = f"torch draws {own} at {frames.current_line()}"
        if waiting and wanted.has_the_form_of(waiting[0]):
            self._problems.append(f"{own}, but JAX draws {waiting[0]}")
            return waiting.pop(0)
        following = f" (its next is {waiting[0]})" if waiting else ""
        self._problems.append(f"{own}, and JAX does not{following}")
        if wanted.kind == "uniform":
            self._unserved = (output, self._problems[-1])
        return None


def _parameters(name: str, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """As `Draw.parameters` has them."""
    if name == "native_dropout":
        return (1 - arguments["p"],)
    if name == "bernoulli":
        chance = on_host(arguments.get("p", arguments["x"]))
        return (np.broadcast_to(chance, arguments["x"].shape) if chance.ndim else chance,)
    if _KINDS[name] == "uniform":
        return arguments.get("start", 0), arguments.get("to", 1)
    if _KINDS[name] == "randint":
        return arguments.get("low", 0), arguments["high"]
    return ()
