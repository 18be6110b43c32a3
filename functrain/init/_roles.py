"""What each leaf is to torch: the weight or the bias of which kind of layer."""

import math
from typing import NamedTuple

from functrain._core.layers import Kind, layer_kind
from functrain._core.types import PyTree
from functrain._mapping.entries import NameMapping, ParsedMapping
from functrain._mapping.link import Link
from functrain._mapping.linking import Linker

_WEIGHTS = ("embedding", "kernel", "weight", "scale")
_ATTENTION_INPUTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Role(NamedTuple):
    kind: Kind
    is_bias: bool
    weight: Link
    """The link of the layer's weight, whose shape also decides the values of its bias."""
    in_multihead_attention: bool

    @property
    def is_attention_input(self) -> bool:
        return self.weight.names[0].rpartition(".")[2] in _ATTENTION_INPUTS

    def fan_in(self) -> int:
        """As torch counts it, which for a transposed convolution is by its outputs."""
        packing = self.weight.packing
        shape = packing.joined_shape()
        if self.kind == "linear":
            return shape[1 - packing.axis]
        if packing.axis == 0 or packing.parts == 1:
            return math.prod(shape[1:])
        found = {math.prod(part[1:]) for part in self.weight.checked_packing().part_shapes()}
        if len(found) > 1:
            raise ValueError(f"the parts of {self.weight.our_label} differ in their fan_in")
        return found.pop()


class Roles:
    def __init__(self, params: PyTree, mapping: NameMapping | None) -> None:
        self._linker = Linker(params, ParsedMapping(mapping))
        self._layers: dict[str, dict[str, str]] = {}
        """For each layer, its leaves by the field that each stands for."""
        self._attentions = set()
        """torch's names for the modules that are an `nn.MultiheadAttention`."""
        for name in self._linker.leaves:
            layer, _, field = name.rpartition(".")
            parent, _, torch_field = self._linker.patterns(name)[0][0].rpartition(".")
            if torch_field in _ATTENTION_INPUTS:
                self._attentions.add(parent)
            self._layers.setdefault(layer, {})[_standard_field(field, torch_field)] = name

    def of(self, name: str) -> Role | None:
        layer = name.rpartition(".")[0]
        fields = self._layers[layer]
        weights = [fields[field] for field in _WEIGHTS if field in fields]
        is_bias = name == fields.get("bias")
        if not weights or not (is_bias or name in weights):
            return None
        weight = self._linker.link(weights[0], find_stack=True)
        rank = len(weight.packing.joined_shape())
        kind = layer_kind(layer, fields, rank, self._linker.modules.get(layer))
        if kind is None:
            return None
        module = weight.patterns[0][0].rpartition(".")[0]
        is_output = module.rpartition(".")[2] == "out_proj"
        attention = module.rpartition(".")[0] if is_output else module
        return Role(kind, is_bias, weight, attention in self._attentions)


def _standard_field(field: str, torch_field: str) -> str:
    """The leaf's own last name, unless only torch's name for it says what it is."""
    if field in (*_WEIGHTS, "bias"):
        return field
    if torch_field in ("weight", *_ATTENTION_INPUTS):
        return "weight"
    if torch_field in ("bias", "in_proj_bias"):
        return "bias"
    return field
