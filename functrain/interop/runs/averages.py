"""A run's averaged weights: a copy of the model, an `AveragedModel`, or a library's own class."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from functrain import ema
from functrain._core.types import HostArray
from functrain._mapping.translation import without_wrappers
from functrain.interop._order import Candidate
from functrain.interop.classes.expression import Expression, Lambda
from functrain.interop.runs.torch_run import Entry, TorchRun

_COUNTERS = ("n_averaged", "initted", "step")
_WRAPPERS = ("", "module.", "ema_model.", "ema.")


def saved_decay(saved: Mapping[str, Any], step: int | None) -> Expression | None:
    """For the classes that save their decay, if their count shows a move with each update.

    A `step` that is not known yet is asked for, since these decays depend on it.
    """
    moves = saved.get("optimization_step", saved.get("num_updates"))
    if "shadow_params" not in saved or moves is None or step not in (None, moves):
        return None
    if "optimization_step" in saved:
        return diffusers_decay(saved)
    return Lambda(  # torch_ema's
        "jnp.minimum({decay}, (step + 2) / (step + 11))",
        lambda step, decay: jnp.minimum(decay, (step + 2) / (step + 11)),
        decay=saved["decay"],
    )


def diffusers_decay(saved: Mapping[str, Any]) -> Expression:
    call = Expression(ema.decay_schedule, saved["decay"], warmup="ratio")
    if saved["use_ema_warmup"]:
        call = call.having(warmup="power", inv_gamma=saved["inv_gamma"], power=saved["power"])
    return call.having(start=saved["update_after_step"], min_decay=saved["min_decay"])


class SavedAverage:
    """`names` gives, for each of its tensors' keys, the name of the model's tensor."""

    def __init__(
        self, run: TorchRun, entry: Entry, parameters: Callable[[], Sequence[Candidate]]
    ) -> None:
        """`parameters()` are the module's, for a class that keeps a list without names."""
        self.entry = entry
        self.tensors = entry.value.get("shadow_params", entry.value)
        if isinstance(self.tensors, Mapping):
            self.names: dict[Any, str] = _names_in_model(run, entry)
        else:
            self.names = dict(enumerate(_listed_parameters(entry, parameters())))

    def weights(self) -> dict[str, HostArray]:
        return {name: self.tensors[key] for key, name in self.names.items()}

    def advance(self, updates: int, moves: int) -> None:
        """After `updates` more updates, of which `moves` changed the average."""
        saved = self.entry.value
        for key in ("optimization_step", "num_updates"):
            if isinstance(saved.get(key), int):
                saved[key] += updates
        for key, amount in (("n_averaged", moves), ("step", updates)):
            if key in saved and key not in self.names:
                saved[key] = np.asarray(saved[key] + amount, saved[key].dtype)


def _names_in_model(run: TorchRun, average: Entry) -> dict[str, str]:
    keys = [key for key in average.value if key not in _COUNTERS]
    keys = [key for key in keys if not key.startswith("online_model.")]  # ema-pytorch's
    weights = {without_wrappers(name): name for name in run.weights()}
    prefixes = dict.fromkeys(["", *(f"{entry.model}." for entry in run.all("weights"))])
    readings = []
    for prefix in prefixes:
        for wrapper in _WRAPPERS:
            names = {key: without_wrappers(prefix + key.removeprefix(wrapper)) for key in keys}
            if all(name in weights for name in names.values()):
                readings.append({key: weights[name] for key, name in names.items()})
                break
    if len(readings) != 1:
        which = "more than one model" if readings else "no model"
        raise ValueError(
            f"the average {average.place!r} has the names of {which} in the file, such as "
            f"{keys[0]!r}. To go on without it, pass ignore={[average.place]}."
        )
    return readings[0]


def _listed_parameters(average: Entry, parameters: Sequence[Candidate]) -> list[str]:
    """diffusers and torch_ema keep a list, in the order of `model.parameters()`."""
    shapes = [tuple(tensor.shape) for tensor in average.value["shadow_params"]]
    if shapes != [parameter.shape for parameter in parameters]:
        raise ValueError(
            f"the {len(shapes)} shadow_params of {average.place!r} are not the {len(parameters)} "
            "parameters of the model in their order. Pass the torch module as order=, or go on "
            f"without the average with ignore={[average.place]}."
        )
    return [parameter.name for parameter in parameters]
