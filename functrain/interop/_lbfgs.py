"""The state of torch's LBFGS, which keeps flat vectors over all parameters under the first one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functrain._core.leaves import flatten, is_box, quoted, unbox
from functrain._core.placement import copied_like
from functrain._core.tensors import on_host, plain
from functrain._core.types import HostArray
from functrain._mapping.translation import Translation
from functrain.interop._saved_parameters import SavedParameter
from functrain.interop.classes.optimizers import is_lbfgs
from functrain.optim.stages.stage import Part
from functrain.optim.stages.states import LBFGSState

_VECTORS = ("d", "prev_flat_grad")
_RINGS = ("old_dirs", "old_stps")
_COUNTS = ("func_evals", "n_iter")
_NUMBERS = ("t", "H_diag", "prev_loss")
_SCRATCH = ("al",)  # torch overwrites it before each use


def imported_lbfgs(
    part: Part, entries: Mapping[str, SavedParameter], translation: Translation, notes: list[str]
) -> Any:
    """The part's state, with what a saved LBFGS holds. Other rules' states stay as they are."""
    own = [entries[tensor] for name in part.params for tensor in translation.tensors_of(name)]
    if not any(is_lbfgs(entry.group) for entry in own):
        return part.state
    if not isinstance(part.state, LBFGSState):
        raise ValueError("the saved optimizer is an LBFGS, whose state only optim.lbfgs takes")
    optimizer = own[0].optimizer
    if any(entry.optimizer is not optimizer for entry in own):
        raise ValueError("optim.lbfgs has one history, but these leaves had several optimizers")
    saved = optimizer["state"].get(own[0].group["params"][0], {})
    unknown = saved.keys() - {*_VECTORS, *_RINGS, *_COUNTS, *_NUMBERS, *_SCRATCH, "ro"}
    if unknown:
        raise ValueError(f"the saved LBFGS keeps {sorted(unknown)}, which optim.lbfgs lacks")

    values = {
        field: np.array(plain(saved[field])) for field in saved.keys() & {*_COUNTS, *_NUMBERS}
    }
    state = part.state._replace(**_like_fields(values, part.state))
    if not saved.get("n_iter"):
        return state
    names = [name for name, entry in entries.items() if entry.optimizer is optimizer]
    for name, piece in translation.from_torch(_direction(saved, names, translation)).items():
        if piece.any() and name not in part.params:
            notes.append(f"{quoted(name)} is frozen here, so its saved state is left out")
    for tensor in unmoved_tensors(entries, translation):
        for name in part.params.only(translation.leaves_of(tensor)):
            notes.append(f"{quoted(name)} does not move there. If it is frozen, freeze it here too")
    return _with_vectors(state, saved, names, translation)


def _like_fields(values: Mapping[str, HostArray], state: LBFGSState) -> dict[str, Any]:
    return {field: copied_like(value, getattr(state, field)) for field, value in values.items()}


def _with_vectors(
    state: LBFGSState, saved: Mapping[str, Any], names: Sequence[str], translation: Translation
) -> LBFGSState:
    def by_leaf(vector: Any, field: str) -> dict[str, HostArray]:
        return translation.from_torch(translation.split(on_host(vector), names, f"LBFGS's {field}"))

    size = len(state.ro)
    ro = [plain(value) for value in saved["ro"][-size:]]
    values = {
        "ro": np.array(ro + [0.0] * (size - len(ro))),
        "pairs": np.array(len(ro)),
        "next_pair": np.array(len(ro) % size),
    }
    fields = _like_fields(values, state)
    for field in _VECTORS:
        old, new = flatten(getattr(state, field)), by_leaf(saved[field], field)
        fields[field] = old.merge({name: copied_like(new[name], old[name]) for name in old})
    for field in _RINGS:
        old = flatten(getattr(state, field))
        rings = {name: np.zeros(ring.shape, ring.dtype) for name, ring in old.items()}
        for place, vector in enumerate(saved[field][-size:]):
            new = by_leaf(vector, field)
            for name, ring in rings.items():
                ring[place] = new[name]
        fields[field] = old.merge({name: copied_like(rings[name], old[name]) for name in old})
    return state._replace(**fields)


def unmoved_tensors(entries: Mapping[str, SavedParameter], translation: Translation) -> list[str]:
    """A saved LBFGS tells that a tensor has no gradient only by its zeros in the last direction."""
    names = [name for name, entry in entries.items() if is_lbfgs(entry.group)]
    if not names:
        return []
    first = entries[names[0]]
    saved = first.optimizer["state"].get(first.group["params"][0], {})
    names = [name for name in names if entries[name].optimizer is first.optimizer]
    direction = _direction(saved, names, translation) if saved.get("n_iter") else {}
    if not any(piece.any() for piece in direction.values()):
        return []
    return [name for name, piece in direction.items() if piece.size and not piece.any()]


def _direction(
    saved: Mapping[str, Any], names: Sequence[str], translation: Translation
) -> dict[str, HostArray]:
    return translation.split(on_host(saved["d"]), names, "LBFGS's d")


def lbfgs_by_tensor(state: LBFGSState, translation: Translation) -> dict[str, dict[str, Any]]:
    """For each tensor, its pieces of the vectors, and the numbers that all share."""
    state = jax.tree.map(unbox, state, is_leaf=is_box)  # an nnx.Optimizer boxes every array
    if not state.func_evals:
        return {}
    shared: dict[str, Any] = {field: int(getattr(state, field)) for field in _COUNTS}
    pieces = {field: translation.to_torch(flatten(getattr(state, field))) for field in _VECTORS}
    if not state.n_iter:
        return dict.fromkeys(pieces["d"], shared)
    oldest_first = (int(state.next_pair) + np.arange(-int(state.pairs), 0)) % len(state.ro)
    shared |= {field: float(getattr(state, field)) for field in _NUMBERS}
    shared["ro"] = [np.array(value) for value in np.asarray(state.ro)[oldest_first]]

    states: dict[str, dict[str, Any]] = {}
    for tensor in pieces["d"]:
        states[tensor] = shared | {field: pieces[field][tensor] for field in _VECTORS}
        states[tensor] |= {field: [] for field in _RINGS}
    for field in _RINGS:
        rings = {name: np.asarray(ring) for name, ring in flatten(getattr(state, field)).items()}
        for place in oldest_first:
            row = translation.to_torch({name: ring[place] for name, ring in rings.items()})
            for tensor, piece in row.items():
                states[tensor][field].append(piece)
    return states


def joined_lbfgs(
    states: Mapping[str, dict[str, Any]], names: Sequence[str], translation: Translation
) -> dict[str, Any]:
    """torch's one state, from those of `lbfgs_by_tensor`. A frozen tensor has zeros in it."""
    joined = dict(next(iter(states.values()), {}))
    if not joined.get("n_iter"):
        return joined
    ignored = [name for name in names if not translation.is_known(name)]
    if ignored:
        raise ValueError(f"LBFGS's vectors span {ignored}, which the mapping leaves out")

    def vector(pieces: Mapping[str, HostArray]) -> HostArray:
        flat = []
        for name in names:
            if name in pieces:
                flat.append(pieces[name].ravel())
            else:
                flat.append(np.zeros(math.prod(translation.tensor_shape(name)), np.float32))
        return np.concatenate(flat)

    for field in _VECTORS:
        joined[field] = vector({name: state[field] for name, state in states.items()})
    for field in _RINGS:
        joined[field] = []
        for place in range(len(joined["ro"])):
            joined[field].append(vector({n: state[field][place] for n, state in states.items()}))
    return joined
