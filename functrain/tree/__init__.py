"""Names, selectors and ties for the leaves of any pytree.

A leaf's name is its key path joined with dots, such as `encoder.layers.0.bias`; a flax box counts
as a leaf. A selector is a glob, a list of globs, or a function `(name, leaf) -> bool`. In a glob,
`*` also matches dots, and a glob that matches nothing is an error.
"""

from functrain.tree._leaves import cast, count, drop_tied, mask, named_leaves, tie

__all__ = ["cast", "count", "drop_tied", "mask", "named_leaves", "tie"]
