"""Which parameter each number in a torch optimizer's state stands for.

A wrong order swaps the moments of parameters of one shape, and no later check can tell. So it is
taken from names, from the user, or where only one reading fits the shapes. It is never guessed.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import refuse
from functrain._core.types import Shape
from functrain._io.streaming import Deferred
from functrain._mapping.slots import shapes_with_all_axes
from functrain.interop._optimizer_parts import StateDict, flat_order
from functrain.interop.classes.live import is_torch_module, named_parameters
from functrain.interop.classes.optimizers import is_lbfgs

HOW_TO_GET_IT = (
    "Run this line in the PyTorch script, and pass what it prints as order=:\n"
    "  print([name for group in optimizer.param_groups for p in group['params']"
    " for name, q in model.named_parameters() if p is q])"
)
_STATISTICS = ("running_mean", "running_var")
_MOST_READINGS = 20_000  # that are followed at once; more than that is as good as ambiguous
_MOST_COUNTS = 4_000_000  # in all of them together, since each has a count for every group


class Candidate(NamedTuple):
    """A tensor of the model that an optimizer may hold."""

    name: str
    shape: Shape
    group: int | None = None
    """The only `param_group` that it can be in, if that is known."""


class UnknownOrder(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the optimizer's state has only numbers for its parameters, and {reason}. "
            + HOW_TO_GET_IT
        )


def find_order(
    optimizers: Sequence[StateDict],
    order: Any,
    first_name: Callable[[str], str | None],
    state_dict: Callable[[], Sequence[Candidate]] | None = None,
) -> tuple[list[str], str]:
    """torch's names, group after group and optimizer after optimizer, and what told them.

    `order` is a list of names, a live module or `None`. `state_dict` lists a model's tensors.
    `first_name` gives one spelling for all names of a tensor, and `None` for an unknown one.
    """
    in_file = saved_names(optimizers)
    is_module = is_torch_module(order)
    if order is not None and not is_module:
        names = flat_order(order)
        check_against(names, in_file, first_name, "saved")
        return names, "order="
    # Only names of the whole model count: a group may be named from one of its layers.
    spelled = [first_name(name) if name else None for name in in_file]
    if all(in_file) and any(spelled) and len(set(in_file)) == len(in_file):
        return [name for name in in_file if name], "the names in the optimizer's state"
    if is_module:
        names = only_reading(optimizers, module_candidates(order, optimizers), "the module")
        return names, "the module's named_parameters()"
    if state_dict is None:
        raise UnknownOrder("nothing else here gives their order")
    names = only_reading(optimizers, state_dict(), "the state_dict")
    return names, "the order of the state_dict"


def saved_names(optimizers: Sequence[StateDict]) -> list[str | None]:
    """Known if the optimizer was made from `named_parameters()`, or saved by `get_state_dict`."""
    names = []
    for optimizer in optimizers:
        for group in optimizer["param_groups"]:
            for key in group.get("param_names") or group["params"]:
                names.append(key if isinstance(key, str) else None)
    return names


def check_against(
    order: Sequence[str],
    known: Sequence[str | None],
    first_name: Callable[[str], str | None],
    source: str,
) -> None:
    if len(order) != len(known):
        return  # a flat parameter, or an error that the caller words better
    problems = []
    for given, name in zip(order, known, strict=True):
        if name and first_name(name) not in (None, first_name(given)):
            problems.append(f"{source} has {name!r} where order has {given!r}")
    refuse("order is not that of the saved optimizer", problems)


def module_candidates(module: Any, optimizers: Sequence[StateDict]) -> list[Candidate]:
    parameters = named_parameters(module)
    trained = {name: param for name, param in parameters.items() if param.requires_grad}
    if len(trained) == len(saved_names(optimizers)):
        parameters = trained
    return [Candidate(name, tuple(param.shape)) for name, param in parameters.items()]


def state_dict_candidates(
    state_dict: Mapping[str, Any], is_buffer: Callable[[str], bool] = lambda name: False
) -> list[Candidate]:
    """What `named_parameters()` may have listed: no known buffer, and a tied weight only once."""
    candidates, seen = [], set()
    for name, tensor in state_dict.items():
        if name.endswith(_STATISTICS) or is_buffer(name) or not _is_floating(tensor):
            continue
        place = _address(tensor), tuple(tensor.shape)
        if place not in seen or not math.prod(tensor.shape):
            candidates.append(Candidate(name, tuple(tensor.shape)))
        seen.add(place)
    return candidates


def told_by_shapes(
    optimizers: Sequence[StateDict], candidates: Sequence[Candidate], reason: str
) -> list[Candidate]:
    """Tensors in no telling order, put in that of the optimizers, if no two share a shape."""
    by_shape: dict[Shape | None, Candidate] = {one.shape: one for one in candidates}
    shapes = [shape for group in saved_shapes(optimizers) for shape in group]
    if len(by_shape) < len(candidates) or not by_shape.keys() >= set(shapes):
        raise UnknownOrder(reason)
    return [by_shape[shape] for shape in shapes]


def only_reading(
    optimizers: Sequence[StateDict], candidates: Sequence[Candidate], source: str
) -> list[str]:
    """The one way to deal `candidates` out to the groups, each in their order, that fits."""
    groups = saved_shapes(optimizers)
    flat = groups[0][0] if [len(shapes) for shapes in groups] == [1] else None
    if len(candidates) > 1 and flat == (sum(math.prod(c.shape) for c in candidates),):
        return [candidate.name for candidate in candidates]  # all of them in one vector
    readings = _readings(groups, candidates)
    if not readings:
        raise UnknownOrder(f"their shapes do not follow the order of {source}")
    if len(readings) > 1:
        raise UnknownOrder(f"more than one choice from {source} fits their shapes")
    by_group = collections.defaultdict(list)
    for candidate, group in zip(candidates, readings[0], strict=True):
        by_group[group].append(candidate.name)
    return [name for group in range(len(groups)) for name in by_group[group]]


def saved_shapes(optimizers: Sequence[StateDict]) -> list[list[Shape | None]]:
    """For each group, its parameters' shapes. Without a state, a shape is not known."""
    groups = []
    for optimizer in optimizers:
        for group in optimizer["param_groups"]:
            states = [optimizer["state"].get(key, {}) for key in group["params"]]
            if is_lbfgs(group):  # its vectors span all parameters, and tell no shape
                states = [{} for _ in states]
            groups.append([_shape_of(state) for state in states])
    return groups


def _shape_of(state: StateDict) -> Shape | None:
    shapes = shapes_with_all_axes(state)
    try:
        # Adafactor's rows and columns make the shape together.
        return np.broadcast_shapes(*shapes) if shapes else None
    except ValueError:
        return None


_Choices = tuple[Any, ...]
"""The groups chosen so far, as a linked list: `(earlier choices, group or None)`."""


def _readings(
    groups: list[list[Shape | None]], candidates: Sequence[Candidate]
) -> list[list[int | None]]:
    """Up to two ways to give each candidate the next place of a group, or none."""
    sizes = tuple(map(len, groups))
    most = min(_MOST_READINGS, _MOST_COUNTS // max(1, len(groups)))
    ways: dict[tuple[int, ...], list[_Choices]] = {(0,) * len(groups): [()]}
    for index, candidate in enumerate(candidates):
        later = len(candidates) - index - 1
        following: dict[tuple[int, ...], list[_Choices]] = collections.defaultdict(list)
        for filled, choices in ways.items():
            options: list[int | None] = [None] if sum(sizes) - sum(filled) <= later else []
            options += [g for g in range(len(groups)) if _fits(candidate, g, groups[g], filled[g])]
            for group in options:
                after = filled
                if group is not None:
                    after = (*filled[:group], filled[group] + 1, *filled[group + 1 :])
                following[after] += [(earlier, group) for earlier in choices]
            if len(following) > most:
                return [[], []]
        ways = {filled: choices[:2] for filled, choices in following.items()}
    return [_listed(choices) for choices in ways.get(sizes, [])]


def _fits(candidate: Candidate, group: int, shapes: list[Shape | None], place: int) -> bool:
    if place == len(shapes) or candidate.group not in (None, group):
        return False
    return shapes[place] in (None, candidate.shape)


def _listed(choices: _Choices) -> list[int | None]:
    listed = []
    while choices:
        choices, group = choices
        listed.append(group)
    return listed[::-1]


def _is_floating(tensor: Any) -> bool:
    if hasattr(tensor, "is_floating_point"):
        return bool(tensor.is_floating_point())
    is_array = isinstance(tensor, np.ndarray | Deferred)
    return is_array and bool(jnp.issubdtype(tensor.dtype, jnp.floating))


def _address(tensor: Any) -> int:
    if isinstance(tensor, Deferred):
        return id(tensor)
    return int(tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor.ctypes.data)
