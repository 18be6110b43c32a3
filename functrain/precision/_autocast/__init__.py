"""torch's autocast, as an interpreter of jaxprs.

`transform` traces the user's function and `interpreter` walks the result. `rules` picks the dtype
of a single operation, from the lists in `operations` and from what `values` knows of its inputs.
`control_flow` and `derivatives` reach into the operations that hold programs of their own.
"""
