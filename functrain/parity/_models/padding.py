"""Padded positions, at which two correct models may hold anything."""

from collections.abc import Mapping

import numpy as np

from functrain._core.types import HostArray, Shape
from functrain.parity._models.torch_recording import Value

# The names that transformers and torch.nn use, and whether a true element means padding.
_MASK_NAMES = {"attention_mask": False, "key_padding_mask": True, "padding_mask": True}


def padding_from_masks(inputs: Mapping[str, Value]) -> tuple[str, HostArray] | None:
    """The name of the model's padding mask and the places that it pads, if there is just one."""
    found = []
    for name, value in inputs.items():
        padded = _padded_places(name, value.array)
        if padded is not None:
            found.append((name, padded))
    return found[0] if len(found) == 1 else None


def _padded_places(name: str, mask: HostArray) -> HostArray | None:
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        return None
    meanings = [true_pads for end, true_pads in _MASK_NAMES.items() if name.endswith(end)]
    if name == "mask":
        meanings = [False, True]
    for true_pads in meanings:
        padded = np.asarray((mask != 0) == true_pads)
        # Each row is one run of tokens, with padding before or after it.
        runs = (np.diff(padded.astype(int), axis=1, prepend=1) == -1).sum(axis=1)
        if not padded.any() or (runs != 1).any():
            continue
        # A bare "mask" may also be a causal one, or mark places to predict.
        is_square = mask.shape[0] == mask.shape[1]
        is_causal = is_square and (~padded == np.tri(len(mask), dtype=bool)).all()
        if name != "mask" or (not padded.any(axis=1).all() and not is_causal):
            return padded
    return None


def spread(padded: HostArray | None, shape: Shape) -> HostArray | None:
    """The padded places of an array whose axes begin with the batch and the positions."""
    if padded is None:
        return None
    if shape[: padded.ndim] == padded.shape:
        places = padded
    elif len(shape) >= 3 and shape[1::-1] == padded.shape:  # time first
        places = padded.T
    elif len(shape) == 4 and shape[0:3:2] == padded.shape:  # heads before positions
        places = padded[:, None]
    else:
        return None
    return np.broadcast_to(places.reshape(places.shape + (1,) * (len(shape) - places.ndim)), shape)
