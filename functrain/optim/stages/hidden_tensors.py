"""Warnings for a rule on whole tensors whose leaves are plainly not torch's tensors."""

import warnings

import numpy as np

from functrain._core import layers
from functrain._core.leaves import Leaves, quoted
from functrain._mapping.linking import Linker
from functrain.optim.stages.rule import Rule


def warn_of_hidden_tensors(rule: Rule, params: Leaves) -> None:
    """Warn if a rule on whole tensors lacks the mapping that the leaves show it to need."""
    if not rule.whole_tensor or not params:
        return
    if rule.mapping is not None:
        linker = Linker.of(params, rule.mapping)
        for name in params:
            linker.patterns(name)
        for doubt in linker.overruled_entries():
            warnings.warn(doubt, stacklevel=4)
        return
    suspects = [name for name, param in params.items() if np.ndim(param) > 2]
    modules = layers.modules(params.merge({})) if suspects else {}
    for name in suspects:
        layer = name.rpartition(".")[0]
        arguments = layer, params.source.leaves, modules.get(layer)
        if layers.stacked_axes(*arguments):
            what = "is a stack of layers"
        elif rule.reads_axes and layers.input_axes(*arguments) is not None:
            what = "has an axis for the heads"
        else:
            continue
        warnings.warn(
            f"{quoted(name)} {what}, but {rule.name} takes it as one tensor. To take torch's step "
            f"for each matrix, give {rule.name} the model's mapping=, or {{}} if it needs none.",
            stacklevel=4,
        )
        return
