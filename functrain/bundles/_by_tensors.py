"""Selectors that judge a leaf by the tensors of torch's that it holds."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from functrain._mapping.entries import NameMapping, ParsedMapping
from functrain._mapping.link import Link
from functrain._mapping.linking import Linker

Predicate: TypeAlias = Callable[[str, Any], bool]


class ByTensors:
    def __init__(self, mapping: NameMapping | None) -> None:
        self._mapping = None if mapping is None else ParsedMapping(mapping)

    def selector(self, predicate: Predicate) -> Predicate:
        """`predicate`, asked about torch's names and shapes if there is a mapping."""
        mapping = self._mapping
        if mapping is None:
            return predicate

        @functools.wraps(predicate)
        def of_tensors(name: str, leaf: Any) -> bool:
            link = _link_of(name, leaf, mapping)
            shapes = link.checked_packing().part_shapes()
            answers = set()
            for index, tensor in enumerate(link.first_names):
                shaped = jax.ShapeDtypeStruct(shapes[index % len(shapes)], np.float32)
                answers.add(predicate(tensor, shaped))
            if len(answers) > 1:
                raise ValueError(
                    f"the bundle treats the tensors {link.torch_label} differently, "
                    f"so they cannot share {link.our_label}"
                )
            return answers.pop()

        return of_tensors


def _link_of(name: str, leaf: Any, mapping: ParsedMapping) -> Link:
    """A selector sees one leaf, so only a resolved mapping can tell it about the others."""
    linker = Linker({name: leaf}, mapping)
    fits = mapping.fits(name, linker.root(name))
    if fits and len(fits[0].leaves) > 1:
        if fits[0].entry.link is not None:
            return fits[0].entry.link
        raise ValueError(
            f"mapping: a bundle cannot tell the shape of the tensor that {fits[0].entry} splits. "
            "Pass it interop.resolve_mapping(like, mapping)."
        )
    return linker.link(name)
