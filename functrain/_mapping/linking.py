"""How a leaf finds its names in torch and its layout: by the mapping, its module and its name."""

import copy
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import layers
from functrain._core.leaves import Leaves, flatten, is_array, is_instance, quoted
from functrain._core.types import PyTree, Shape
from functrain._mapping import layouts
from functrain._mapping.entries import Fit, MappingEntry, ParsedMapping, joined
from functrain._mapping.equinox_statistics import find_statistics, is_model_with_state
from functrain._mapping.layouts import NAMED, SAME, Layout
from functrain._mapping.link import Link
from functrain._mapping.packing import Packing, with_length

_COLLECTIONS = {"params", "batch_stats", "buffers"}
_WEIGHTS = {"kernel", "embedding", "scale"}
_UNCHANGED = MappingEntry(("",), ("",), None)
_WITHOUT_MAPPING: "weakref.WeakKeyDictionary[object, Linker]" = weakref.WeakKeyDictionary()


class LayoutChoice(NamedTuple):
    """A leaf's layout, with the fields of `Packing` and `Link` that follow from it."""

    layout: Layout
    axis: int = 0
    may_have_heads: bool = False
    doubt: str = ""


class Linker:
    def __init__(self, tree: PyTree, mapping: ParsedMapping) -> None:
        self.leaves = _weights(flatten(tree))
        self.modules = layers.modules(tree)
        self.statistics = find_statistics(tree, self.leaves, self.modules)
        self._mapping = mapping
        self._roots = ["0.", ""] if is_model_with_state(tree) else _collection_roots(self.leaves)
        self._used: set[MappingEntry] = set()
        self._overruled: dict[MappingEntry, MappingEntry] = {}

    @staticmethod
    def of(leaves: Leaves, mapping: ParsedMapping) -> "Linker":
        """For the tree that `leaves` come from. An optimizer's groups share one look at it."""
        if leaves.source not in _WITHOUT_MAPPING:
            _WITHOUT_MAPPING[leaves.source] = Linker(leaves.merge({}), ParsedMapping(None))
        linker = copy.copy(_WITHOUT_MAPPING[leaves.source])
        linker._mapping, linker._used, linker._overruled = mapping, set(), {}
        return linker

    def link(self, name: str, *, find_stack: bool = False) -> Link:
        """With `find_stack`, a stack that the mapping does not name counts too, if it shows."""
        fits = self._best_fits(name)
        entry = fits[0].entry
        depth = entry.stack_depth
        if find_stack:
            layer = name.rpartition(".")[0]
            depth = max(depth, layers.stacked_axes(layer, self.leaves, self.modules.get(layer)))
        leaves = fits[0].leaves if len(entry.ours) > 1 else (name,)
        self._check_members(name, leaves, entry)
        whole_shapes = [np.shape(self.leaves[leaf]) for leaf in leaves]
        stack = whole_shapes[0][:depth]
        shapes = tuple(shape[depth:] for shape in whole_shapes)
        patterns = self.patterns(name)
        is_as_resolved = depth == entry.stack_depth and name not in self.statistics.renamed
        if entry.link is not None and is_as_resolved:
            packing = replace(entry.link.packing, stack=stack, shapes=shapes)
            return replace(entry.link, leaves=leaves, patterns=patterns, packing=packing)
        choices = [
            self.choice(leaf, depth, _given_layout(fits, shape))
            for leaf, shape in zip(leaves, shapes, strict=True)
        ]
        chosen = tuple(choice.layout for choice in choices)
        packing = Packing(stack, shapes, chosen, choices[0].axis, len(entry.torch))
        may_have_heads = all(choice.may_have_heads for choice in choices)
        if entry.joins:
            _check_joinable(entry, packing, may_have_heads)
            packing = replace(packing, sizes=_evident_sizes(name, packing))
        return Link(leaves, patterns, packing, may_have_heads, choices[0].doubt)

    def patterns(self, name: str) -> tuple[tuple[str, ...], ...]:
        """torch's names for the leaf, which need not be in the tree. See `Link.patterns`."""
        field = self.torch_field(name)
        patterns = []
        for fit in self._best_fits(name):
            # An entry for a branch renames the way to the leaf; its last part follows the defaults.
            below = joined(fit.rest.rpartition(".")[0], field) if fit.rest else ""
            patterns.append(tuple(joined(branch, below) for branch in fit.torch))
        return tuple(dict.fromkeys(patterns))

    def root(self, name: str) -> str:
        return next(root for root in self._roots if name.startswith(root))

    def without_root(self, name: str) -> str:
        return name.removeprefix(self.root(name))

    def torch_field(self, name: str) -> str:
        name = self.on_its_layer(name)
        field = name.rpartition(".")[2]
        layer = name.removesuffix(field)
        if field in ("mean", "var") and all(f"{layer}{s}" in self.leaves for s in ("mean", "var")):
            return f"running_{field}"
        return "weight" if field in _WEIGHTS else field

    def idle_entries(self) -> list[str]:
        """Layouts that reach no leaf. No other check might notice: a square fits either way."""
        problems = []
        for entry in self._mapping.entries:
            if entry.layout is not None and entry not in self._used:
                problems.append(
                    f"{' + '.join(entry.ours)!r} gives a layout to no leaf. Correct or remove it. "
                    "For a part of the model, pass interop.resolve_mapping(whole_model, mapping)."
                )
        return problems

    def overruled_entries(self) -> list[str]:
        """Joins that were perhaps meant to add to another entry."""
        return [
            f"{entry} joins nothing, because {winner} is more specific. Entries do not "
            "combine, so write the whole way to these leaves in one."
            for entry, winner in self._overruled.items()
            if entry not in self._used
        ]

    def on_its_layer(self, name: str) -> str:
        return self.statistics.renamed.get(name, (name,))[0]

    def _best_fits(self, name: str) -> list[Fit]:
        """The most specific entries for the leaf. Several make a tie."""
        fits = self._mapping.fits(name, self.root(name))
        is_resolved = fits and fits[0].entry.link is not None
        if name in self.statistics.renamed and not is_resolved:
            name = self.on_its_layer(name)
            fits = self._mapping.fits(name, self.root(name))
        if not fits:
            return [Fit(_UNCHANGED, "", ("",), (name,), self.without_root(name))]
        first = fits[0]
        best = [fit for fit in fits if fit.pattern == first.pattern]
        for fit in best:
            self._used.add(fit.entry)
            if _form(fit) != _form(first):
                raise ValueError(
                    f"mapping: {first.entry} and {fit.entry} both name {quoted(name)}, "
                    "but stack or join it in different ways"
                )
        for fit in fits[len(best) :]:
            if fit.entry.joins and not first.entry.joins:
                self._overruled[fit.entry] = first.entry
        return best

    def _check_members(self, name: str, leaves: Sequence[str], entry: MappingEntry) -> None:
        stack = np.shape(self.leaves[name])[: entry.stack_depth]
        if len(stack) < entry.stack_depth or 0 in stack:
            raise ValueError(
                f"mapping: {entry} needs an axis of layers for each #, "
                f"but {quoted(name)} has shape {np.shape(self.leaves[name])}"
            )
        for other in leaves:
            if other == name:
                continue
            if other not in self.leaves:
                problem = "there is no such leaf"
            elif self._best_fits(other)[0].leaves != leaves:
                problem = f"that leaf follows {self._best_fits(other)[0].entry}"
            elif np.shape(self.leaves[other])[: entry.stack_depth] != stack:
                problem = "they have different numbers of layers"
            else:
                continue
            raise ValueError(f"mapping: {entry} joins {name!r} with {other!r}, but {problem}")

    def choice(self, name: str, depth: int, given: Layout | str | None) -> LayoutChoice:
        """The layout for a leaf with `depth` stacked axes, if the mapping has `given` for it."""
        shape = np.shape(self.leaves[name])[depth:]
        if not shape:
            return LayoutChoice(SAME)
        if name in self.statistics.renamed:
            return LayoutChoice(self.statistics.renamed[name][1])
        if isinstance(given, Layout):
            return LayoutChoice(given)

        layer, _, field = name.rpartition(".")
        module = self.modules.get(layer)
        if given in ("split_heads", "merge_heads"):
            return _linear(field, shape, 1 if given == "split_heads" else len(shape) - 1, given)
        may_be_linear = field in ("kernel", "bias") and given in (None, "linear", "conv1d")
        unmapped_stack = layers.stacked_axes(layer, self.leaves, module) > depth
        if may_be_linear and not unmapped_stack:
            inputs = layers.input_axes(layer, self.leaves, module, depth)
            if inputs is not None:
                return _linear(field, shape, inputs, given)

        has_more_axes = len(shape) > (1 if field == "bias" else 2)
        may_have_heads = may_be_linear and has_more_axes and not layers.is_known_layer(module)
        axis = layouts.output_axis(name, shape, module)
        if given is not None:
            if given in ("conv1d", "conv_transpose") and len(shape) > 1 and field != "bias":
                axis = 1
            return LayoutChoice(NAMED[given], axis, may_have_heads)
        doubt = self._stack_doubt(name) if unmapped_stack and field == "kernel" else ""
        return LayoutChoice(
            layouts.default_layout(name, shape, module), axis, may_have_heads, doubt
        )

    def _stack_doubt(self, name: str) -> str:
        branch = self.without_root(name).rpartition(".")[0].partition(".")[0]
        return (
            f"{quoted(name)}, of shape {np.shape(self.leaves[name])}, is the kernel of a stack of "
            "layers and not of one convolution. Say in mapping where torch numbers them, as in "
            f"{{{joined(branch, '#')!r}: {branch!r}}}, or give the leaf a layout."
        )


def _given_layout(fits: Sequence[Fit], shape: Shape) -> Layout | str | None:
    """The layout of an entry for a branch is meant for its matrices, and not for its vectors."""
    given = None
    for fit in fits:
        if fit.entry.layout and (not fit.rest or len(shape) > 1):
            given = fit.entry.layout
    return given


def _linear(field: str, shape: Shape, input_axes: int, given: str | None) -> LayoutChoice:
    if field == "bias":
        return LayoutChoice(layouts.flattened(shape))
    if given == "conv1d":
        return LayoutChoice(layouts.with_heads(shape, input_axes, transposed=False), axis=1)
    return LayoutChoice(layouts.with_heads(shape, input_axes))


def _form(fit: Fit) -> tuple[int, int, tuple[str, ...]]:
    """What the entries of a tie must have in common."""
    return fit.entry.stack_depth, len(fit.torch), fit.leaves if len(fit.leaves) > 1 else ()


def _check_joinable(entry: MappingEntry, packing: Packing, may_have_heads: bool) -> None:
    pieces = packing.piece_shapes()
    if any(len(piece) <= packing.axis for piece in pieces):
        raise ValueError(f"mapping: {entry} cannot join scalars, which have no output features")
    if len({with_length(piece, packing.axis, 0) for piece in pieces}) > 1 and not may_have_heads:
        raise ValueError(
            f"mapping: {entry} joins leaves that differ in more than their output features: "
            f"in torch's layout they have the shapes {pieces}"
        )


def _evident_sizes(name: str, packing: Packing) -> tuple[int, ...] | None:
    """The parts are equal if the leaf has an axis for them, as in `(inputs, 3, heads, size)`."""
    if packing.parts == 1 or len(packing.shapes) > 1:
        return None
    shape, outputs = packing.shapes[0], packing.joined_shape()[packing.axis]
    field = name.rpartition(".")[2]
    if field == "kernel" and packing.layouts[0] in (
        layouts.with_heads(shape, 1),
        layouts.with_heads(shape, 1, transposed=False),
    ):
        output_axes = shape[1:]
    elif field == "bias" and packing.layouts[0] == layouts.flattened(shape):
        output_axes = shape
    else:
        return None
    if output_axes[0] != packing.parts or math.prod(output_axes) != outputs:
        return None
    return (outputs // packing.parts,) * packing.parts


def _weights(leaves: Leaves) -> Leaves:
    """The leaves that a `state_dict` would hold: no settings, functions or random streams."""
    floating = leaves.floating()
    nodes = dict(zip(leaves.source.names, leaves.source.nodes, strict=True))
    names = []
    for name, leaf in leaves.items():
        has_numbers = is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        is_stream = is_instance(nodes[name], "flax.nnx", "RngState")
        if (has_numbers or name in floating) and not is_stream:
            names.append(name)
    return leaves.only(names)


def _collection_roots(names: Iterable[str], root: str = "") -> list[str]:
    """The prefixes, such as `params.`, of a tree that has nothing but collections at its top."""
    names = list(names)
    heads = {name.partition(".")[0] if "." in name else "" for name in names}
    if not heads or not heads <= _COLLECTIONS:
        return [root]
    roots = []
    for head in heads:
        below = [name.partition(".")[2] for name in names if name.startswith(f"{head}.")]
        roots += _collection_roots(below, f"{root}{head}.")
    return [*roots, root]
