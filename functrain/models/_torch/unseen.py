"""What a trace would bake in with no word: Python's draws, numpy's, and counters."""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np

from functrain.models._torch import frames
from functrain.models._torch.state import Module
from functrain.models._torch.tape import Tape

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_DRAW_WITH_TORCH = "Draw with torch, such as torch.rand(()), or pass the number in as an input."


def _state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class Generators:
    """Those that the module may draw from, each with its state at the start."""

    def __init__(self, module: Module) -> None:
        self._states: dict[Any, bytes] = {}
        self.watch([vars(random), vars(np.random.mtrand), *map(vars, module.modules())])

    def watch(self, namespaces: Iterable[Mapping[str, Any]]) -> bool:
        """Whether these have a generator that was not watched before."""
        count = len(self._states)
        for namespace in namespaces:
            for value in namespace.values():
                if issubclass(type(value), _GENERATORS) and type(value) is not random.SystemRandom:
                    self._states.setdefault(value, pickle.dumps(_state(value)))
        return len(self._states) > count

    def rewind(self) -> bool:
        """Put back each that has drawn, and say whether any had."""
        has_drawn = False
        for generator, state in self._states.items():
            if pickle.dumps(_state(generator)) != state:
                _set_state(generator, pickle.loads(state))
                has_drawn = True
        return has_drawn


@contextlib.contextmanager
def watching_lines(generators: Generators, tape: Tape) -> Iterator[None]:
    """Find the line that draws. It is slow, so it runs only once a draw is known of."""
    last_line = ""

    def on_event(frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        nonlocal last_line
        if not frames.is_users(frame.f_code.co_filename):
            return None
        if generators.rewind() and not tape.problems:
            problem = "A draw from Python's or numpy's generator would be the same at every step"
            tape.problems[f"{problem}\n    {last_line}\n    {_DRAW_WITH_TORCH}"] = None
        last_line = frames.current_line()
        return on_event

    before = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def watching_entropy(tape: Tape) -> Iterator[None]:
    """A generator that is made without a seed asks the system for one."""
    urandom = vars(random)["_urandom"]

    def on_draw(count: int) -> Any:
        tape.refuse(
            "A draw from the system's randomness would be the same at every step", _DRAW_WITH_TORCH
        )
        return urandom(count)

    with mock.patch.object(random, "_urandom", on_draw):
        yield


def numbers_of(module: Module) -> dict[str, bool | int | float]:
    numbers = {}
    for path, part in module.named_modules():
        for key, value in vars(part).items():
            if isinstance(value, bool | int | float) and value == value:
                numbers[f"{path}.{key}" if path else key] = value
    return numbers


def refuse_counters(before: dict[str, bool | int | float], module: Module, tape: Tape) -> None:
    for name, value in numbers_of(module).items():
        if before.get(name, value) != value:
            problem = f"The forward pass changes `{name}`, from {before[name]} to {value}"
            way_out = (
                "Keep it in a buffer. If only the first call sets it, call the module once first."
            )
            tape.problems[f"{problem}, which would stay as it is now\n    {way_out}"] = None
