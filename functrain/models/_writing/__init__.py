"""From the graphs of both modes to one Python file.

`pruning` drops what is unused. `bodies` writes one call of a module, with `loops` and `variables`.
`functions` joins the calls that do the same into one function. `source` puts the file together,
with the helpers from `copying`, in the form that `layout` gives it.
"""
