"""Some of our leaves, and the tensors of torch's that hold the same values."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from functrain._core.leaves import quoted
from functrain._core.types import Shape
from functrain._mapping.layouts import Layout, flattened, with_heads
from functrain._mapping.packing import Packing


@dataclass(frozen=True, eq=False)
class Link:
    leaves: tuple[str, ...]
    """More than one if a tensor is split over them."""
    patterns: tuple[tuple[str, ...], ...]
    """torch's names for the parts, with a `#` for each stacked axis. A tie has several sets."""
    packing: Packing
    may_have_heads: bool = False
    """Only the file can tell whether the leaves are a Linear's with an axis for the heads."""
    doubt: str = ""
    """Why the layout, which was chosen by name, cannot be the right one."""

    @functools.cached_property
    def tensors(self) -> list[tuple[str, ...]]:
        """All the names of each tensor, in the order of `Packing.to_torch`."""
        tensors = []
        for index in np.ndindex(self.packing.stack):
            for names in zip(*self.patterns, strict=True):
                tensors.append(tuple(_numbered(name, index) for name in names))
        return tensors

    @property
    def first_names(self) -> list[str]:
        return [names[0] for names in self.tensors]

    @property
    def names(self) -> tuple[str, ...]:
        """For a link that is one to one, torch's names for the leaf."""
        return self.tensors[0]

    @property
    def layout(self) -> Layout:
        """For a link that is one to one, the leaf's layout."""
        return self.packing.layouts[0]

    @property
    def our_label(self) -> str:
        return quoted(" + ".join(self.leaves))

    @property
    def torch_label(self) -> str:
        return repr(" + ".join(self.patterns[0]))

    def checked_packing(self) -> Packing:
        """The packing, unless a part of it would be a guess."""
        if self.doubt:
            raise ValueError(self.doubt)
        if self.packing.lacks_sizes:
            raise ValueError(
                f"{self.our_label} holds {self.torch_label}, and nothing here tells the sizes of "
                "these parts, which may differ. Take them from torch's weights: "
                "mapping = interop.resolve_mapping(like, mapping, state_dict=saved)"
            )
        return self.packing

    def shape_problems(self, names: Sequence[str], shapes: Sequence[Shape]) -> list[str]:
        """What is wrong with `shapes` as those of all the tensors, which the file calls `names`."""
        packing = self.packing
        if self.doubt:
            return [self.doubt]
        if packing.lacks_sizes:
            return [
                f"{' + '.join(names[: packing.parts])!r}: expected the shape "
                f"{packing.joined_shape()} in all for {self.our_label}, "
                f"found {', '.join(map(str, shapes[: packing.parts]))}"
            ]
        expected = packing.part_shapes() * math.prod(packing.stack)
        return [
            f"{name!r}: expected shape {wanted} for {self.our_label}, found {found}"
            for name, wanted, found in zip(names, expected, shapes, strict=True)
            if wanted != found
        ]

    def fitted_to(self, shapes: Sequence[Shape]) -> "Link":
        """The link with what the shapes of one layer's tensors tell, if they fit it at all."""
        link = self._with_heads(shapes) if self.may_have_heads else self
        packing = link.packing
        if not packing.lacks_sizes:
            return link
        joined = packing.joined_shape()
        if any(len(shape) != len(joined) for shape in shapes):
            return link
        sizes = tuple(shape[packing.axis] for shape in shapes)
        if sum(sizes) != joined[packing.axis]:
            return link
        return replace(link, packing=replace(packing, sizes=sizes))

    def _with_heads(self, shapes: Sequence[Shape]) -> "Link":
        packing, ranks = self.packing, {len(shape) for shape in shapes}
        is_bias = self.leaves[0].rpartition(".")[2] == "bias"
        same_size = sum(map(math.prod, shapes)) == sum(map(math.prod, packing.shapes))
        if not same_size or ranks != {1 if is_bias else 2}:
            return self
        layouts = []
        for shape in packing.shapes:
            if is_bias:
                layouts.append(flattened(shape))
                continue
            inputs = shapes[0][1 - packing.axis]
            # Three axes of inputs would more likely be a convolution's, in an order of its own.
            if shape[0] == inputs:
                input_axes = 1
            elif len(shape) == 3 and shape[0] * shape[1] == inputs:
                input_axes = 2
            else:
                return self
            layouts.append(with_heads(shape, input_axes, transposed=packing.axis == 0))
        return Link(self.leaves, self.patterns, replace(packing, layouts=tuple(layouts)))


def _numbered(pattern: str, index: tuple[int, ...]) -> str:
    for number in index:
        pattern = pattern.replace("#", str(number), 1)
    return pattern
