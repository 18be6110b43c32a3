"""Refusing a rule on whole tensors whose leaves are plainly not torch's tensors."""

import numpy as np

from functrain._core import layers
from functrain._core.leaves import Leaves, quoted, refuse
from functrain._mapping.linking import Linker
from functrain.optim.stages.rule import Rule


def refuse_hidden_tensors(rule: Rule, params: Leaves) -> None:
    """Raise if a rule on whole tensors lacks the mapping that the leaves show it to need."""
    if not rule.whole_tensor or not params:
        return
    if rule.mapping is not None:
        linker = Linker.of(params, rule.mapping)
        for name in params:
            linker.patterns(name)
        refuse("the mapping has entries that do nothing", linker.overruled_entries())
        return
    suspects = [name for name, param in params.items() if np.ndim(param) > 2]
    modules = layers.modules(params.merge({})) if suspects else {}
    for name in suspects:
        layer = name.rpartition(".")[0]
        arguments = layer, params.source.leaves, modules.get(layer)
        if layers.stacked_axes(*arguments):
            what = "is a stack of layers"
            remedy = "the model's mapping=, with a '#' where torch numbers the layers"
        elif rule.reads_axes and layers.input_axes(*arguments) is not None:
            what = "has an axis for the heads"
            remedy = "the model's mapping=, or mapping={} if it needs no entries"
        else:
            continue
        raise ValueError(
            f"{quoted(name)} {what}, so {rule.name} would not take torch's step for each matrix. "
            f"Give {rule.name} {remedy}. To update such leaves as whole tensors, give them "
            "layouts in the mapping: 'conv' for a kernel, and 'same' for a bias."
        )
