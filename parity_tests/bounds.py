"""Every bound of the parity tests, by platform and dtype, with its reason.

The reasons are those of the arithmetic, so the platforms share their values. To give one platform
another value takes a report from that platform, and a reason here.
"""

from typing import NamedTuple

PLATFORMS = ("cpu", "gpu", "tpu")
NOT_APPLICABLE = "not applicable"


class Bound(NamedTuple):
    dtype: str
    cpu: float
    gpu: float
    tpu: float | None  # None: not applicable
    share_of: str
    reason: str

    def on(self, platform):
        return getattr(self, platform)


BOUNDS = {
    "schedule": Bound(
        "float32", 1e-6, 1e-6, 1e-6, "the peak",
        "torch computes rates in float64; ours take a few float32 roundings",
    ),
    "float64": Bound(
        "float64", 1e-10, 1e-10, None, "the distance travelled",
        "rounding is far below this, so any difference in a formula shows",
    ),
    "float32": Bound(
        "float32", 5e-5, 5e-5, 5e-5, "the distance travelled",
        "the two sides order and fuse operations differently, over hundreds of steps",
    ),
    "float32 scalars": Bound(
        "float64", 1e-6, 1e-6, None, "the distance travelled",
        "torch keeps NAdam's and ASGD's scalars in float32",
    ),
    "bfloat16 products": Bound(
        "float32, float64", 0.1, 0.1, 0.1, "the distance travelled, in Frobenius norm",
        "Muon multiplies in bfloat16, and its iteration amplifies each rounding",
    ),
    "loss": Bound(
        "float32", 2e-6, 2e-6, 2e-6, "the loss",
        "each side runs its own forward and backward pass, and sums in its own order",
    ),
}  # fmt: skip
