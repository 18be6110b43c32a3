"""Every bound of the parity tests, by platform and dtype, with its reason.

Each is a few times the worst error in reports/cpu.json. The margin is for other processors, which
fuse and order operations differently. test_planted_faults.py shows what each bound catches.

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
    frobenius: bool = False  # otherwise a leaf's distance is that of its farthest element

    def on(self, platform):
        return getattr(self, platform)


BOUNDS = {
    "schedule": Bound(
        "float32", 1e-6, 1e-6, 1e-6, "the peak",
        "torch computes rates in float64; ours take a few float32 roundings",
    ),
    "float32": Bound(
        "float32", 3e-5, 3e-5, 3e-5, "the distance travelled",
        "the two sides order and fuse operations differently, over hundreds of steps",
    ),
    "float64": Bound(
        "float64", 3e-12, 3e-12, None, "the distance travelled",
        "whole loops add up many roundings, and torch's RAdam subtracts nearly equal numbers",
    ),
    "float64 rule": Bound(
        "float64", 3e-14, 3e-14, None, "the distance travelled",
        "an optimizer alone differs only in its last bits, so any difference in a formula shows",
    ),
    "float64 ASGD": Bound(
        "float64", 3e-8, 3e-8, None, "the distance travelled",
        "torch keeps ASGD's rate in float32",
    ),
    "float64 NAdam": Bound(
        "float64", 1e-9, 1e-9, None, "the distance travelled",
        "torch keeps NAdam's product of momenta in float32",
    ),
    "Muon": Bound(
        "float32, float64", 3e-4, 3e-4, 3e-4, "the distance travelled, in Frobenius norm",
        "Muon multiplies in bfloat16, and now and then a product rounds the other way",
        frobenius=True,
    ),
    "loss": Bound(
        "float32", 1e-6, 1e-6, 1e-6, "the loss",
        "each side runs its own forward and backward pass, and sums in its own order",
    ),
    "generated float32": Bound(
        "float32", 5e-5, 5e-5, 5e-5, "each weight's largest size",
        "ten steps with extreme arguments, which may amplify a rounding a hundred times",
    ),
    "generated float64": Bound(
        "float64", 1e-11, 1e-11, None, "each weight's largest size",
        "the same, and torch's `1 - beta**t` loses four digits at 0.9999",
    ),
    "generated float64 RAdam": Bound(
        "float64", 1e-9, 1e-9, None, "each weight's largest size",
        "torch's rectifier loses seven digits at a `beta2` of 0.9999",
    ),
}  # fmt: skip
