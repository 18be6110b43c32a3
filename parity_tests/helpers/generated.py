"""How hard generated tests search.

They are seeded. Hypothesis also draws on the numbers in the source that a process has imported, so
a change anywhere may bring other examples.
"""

import os

from hypothesis import HealthCheck, settings

IS_DEEP = os.environ.get("GENERATED_TESTS") == "deep"  # as under `make test-slow`


def effort(quick, deep, **others):
    """Hypothesis settings with `quick` examples under `make test`, and `deep` under `test-slow`."""
    # The fixtures that these tests take hold settings, so the examples may share them.
    tolerated = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    count = deep if IS_DEEP else quick
    return settings(max_examples=count, suppress_health_check=tolerated, **others)
