"""A run's averaged weights: a copy of the model, an `AveragedModel`, or a library's own class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functrain import ema
from functrain._core.types import HostArray
from functrain.interop._order import Candidate
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.parts import Found
from functrain.interop.runs.saved_run import SavedRun

_COUNTERS = ("n_averaged", "initted", "step")
_WRAPPERS = ("", "module.", "ema_model.", "ema.")


def diffusers_decay(saved: Mapping[str, Any], delay: int = 0) -> Expression:
    """`delay` is the number of updates that the run had made when the average was made."""
    call = Expression(ema.decay_schedule, saved["decay"], warmup="ratio")
    if saved["use_ema_warmup"]:
        call = call.having(warmup="power", inv_gamma=saved["inv_gamma"], power=saved["power"])
    return call.having(start=saved["update_after_step"] + delay, min_decay=saved["min_decay"])


class SavedAverage:
    """`names` gives, for each of its tensors' keys, the name of the model's tensor."""

    def __init__(self, run: SavedRun, found: Found, parameters: Sequence[Candidate] | None) -> None:
        self.found = found
        self.tensors = found.value.get("shadow_params", found.value)
        if isinstance(self.tensors, Mapping):
            self.names: dict[Any, str] = _names_in_model(run, found)
        else:
            self.names = dict(enumerate(_listed_parameters(found, parameters or ())))

    def weights(self) -> dict[str, HostArray]:
        return {name: self.tensors[key] for key, name in self.names.items()}

    def advance(self, updates: int, moves: int) -> None:
        """After `updates` more updates, of which `moves` changed the average."""
        saved = self.found.value
        if "optimization_step" in saved:
            saved["optimization_step"] += updates
        for key, amount in (("n_averaged", moves), ("step", updates)):
            if key in saved and key not in self.names:
                saved[key] = np.asarray(saved[key] + amount, saved[key].dtype)


def _names_in_model(run: SavedRun, found: Found) -> dict[str, str]:
    keys = [key for key in found.value if key not in _COUNTERS]
    keys = [key for key in keys if not key.startswith("online_model.")]  # ema-pytorch's
    weights = {_unwrapped(name): name for name in run.weights()}
    prefixes = dict.fromkeys(["", *(prefix for prefix, _ in run.models)])
    readings = []
    for prefix in prefixes:
        for wrapper in _WRAPPERS:
            names = {key: _unwrapped(prefix + key.removeprefix(wrapper)) for key in keys}
            if all(name in weights for name in names.values()):
                readings.append({key: weights[name] for key, name in names.items()})
                break
    if len(readings) != 1:
        which = "more than one model" if readings else "no model"
        raise ValueError(
            f"the average {found.place} has the names of {which} in the file, such as {keys[0]!r}. "
            "To go on without it, pass ema_decay=None."
        )
    return readings[0]


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def _listed_parameters(found: Found, parameters: Sequence[Candidate]) -> list[str]:
    """diffusers keeps a list, in the order of `model.parameters()`."""
    shapes = [tuple(tensor.shape) for tensor in found.value["shadow_params"]]
    if shapes != [parameter.shape for parameter in parameters]:
        raise ValueError(
            f"the {len(shapes)} shadow_params of {found.place} are not the {len(parameters)} "
            "parameters of the model in their order. Pass the torch module as order=, or go on "
            "without the average with ema_decay=None."
        )
    return [parameter.name for parameter in parameters]
