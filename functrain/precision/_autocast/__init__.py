"""torch's autocast, as a rewriting of jaxprs.

JAX drops `x.astype(float32)` from a float32 program, so any operation may be one that the user
has protected. Hence only products run in half precision, and all else runs as it was written.

`transform` traces the user's function and `interpreter` walks the result. `products` picks the
products and casts them. `recompute` lets the backward pass keep their half results, in place of
the float32 values that follow from them. `derivatives` reaches into custom rules.
"""
