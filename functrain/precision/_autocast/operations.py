"""torch's autocast lists for CUDA, in the names of JAX's primitives.

A primitive that is in no list runs as it was written.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("dot_general conv_general_dilated ragged_dot_general")
"""Run in half precision."""

POWERS = _names("integer_pow square")

FLOAT32_ELEMENTWISE = POWERS | _names(
    "acos asin cosh erf_inv exp exp2 expm1 log log1p pow rsqrt sinh tan"
)

FLOAT32 = FLOAT32_ELEMENTWISE | _names(
    "cumlogsumexp cumprod cumsum reduce_prod reduce_sum reduce_window_sum"
)
"""Run in float32. torch also lists softmax, norms and losses, which JAX builds from these."""

ARITHMETIC = _names("add add_any div mul sub")

ELEMENTWISE = ARITHMETIC | _names(
    "abs acosh asinh atan atanh ceil clamp cos erf erfc floor logistic max min neg round select_n "
    "sign sin sqrt tanh"
)

MOVES = _names(
    "all_gather all_to_all broadcast_in_dim copy device_put dynamic_slice mesh_cast name ppermute "
    "pvary reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile "
    "transpose unstack"
)
"""Only move or repeat the elements of their first input."""

FOLLOW_INPUTS = ELEMENTWISE | _names(
    "argmax argmin concatenate cummax cummin dynamic_update_slice eq gather ge gt is_finite le lt "
    "ne pad reduce_max reduce_min reduce_window_max reduce_window_min scatter sort stack top_k"
)
"""Run in half precision if their inputs are, and otherwise in float32."""

NO_AUTOCAST = "functrain_no_autocast"
"""The name scope that marks a region. It costs nothing, and every transformation keeps it."""
