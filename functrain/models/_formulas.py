"""Sizes as Python code."""

from collections.abc import Callable

from functrain.models._errors import ConversionError
from functrain.models._graph import Formula, literal

# By the names of sympy's and torch's classes.
_OPERATORS = {
    "Add": " + ",
    "Mul": " * ",
    "Pow": " ** ",
    "PowByNatural": " ** ",
    "FloatPow": " ** ",
    "FloorDiv": " // ",
    "CleanDiv": " // ",
    "Mod": " % ",
    "PythonMod": " % ",
    "IntTrueDiv": " / ",
    "FloatTrueDiv": " / ",
    "Equality": " == ",
    "Unequality": " != ",
    "StrictLessThan": " < ",
    "LessThan": " <= ",
    "StrictGreaterThan": " > ",
    "GreaterThan": " >= ",
    "And": " and ",
    "Or": " or ",
}
_CALLS = {
    "Min": "min({})",
    "Max": "max({})",
    "Abs": "abs({})",
    "Not": "not {}",
    "Identity": "{}",
    "ToFloat": "1.0 * {}",
    "TruncToInt": "int({})",
    "RoundToInt": "round({})",
    "RoundDecimal": "round({})",
    "FloorToInt": "int(np.floor({}))",
    "floor": "int(np.floor({}))",
    "CeilToInt": "int(np.ceil({}))",
    "ceiling": "int(np.ceil({}))",
    "OpaqueUnaryFn_sqrt": "{} ** 0.5",
    "OpaqueUnaryFn_log2": "float(np.log2({}))",
}


def formula_code(formula: Formula, known: Callable[[Formula], str | None]) -> str:
    """Code for `formula`. `known` gives the code for each symbol, and for any larger part."""
    if isinstance(formula, int) or formula.is_Integer:
        return f"({int(formula)})"
    if formula.is_Number:
        return f"({literal(float(formula))})"
    kind = type(formula).__name__
    if kind in ("BooleanTrue", "BooleanFalse"):
        return str(formula)
    code = known(formula)
    if code is not None:
        return code
    arguments = formula.as_ordered_terms() if kind == "Add" else formula.args
    parts = [formula_code(argument, known) for argument in arguments]
    if kind in _OPERATORS:
        return f"({_OPERATORS[kind].join(parts)})"
    if kind in _CALLS:
        return f"({_CALLS[kind].format(', '.join(parts))})"
    raise ConversionError(f"cannot write the size {formula} as Python")
