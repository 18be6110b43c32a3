"""How hard generated tests search. Each run draws the same examples."""

import os

from hypothesis import HealthCheck, settings

IS_DEEP = os.environ.get("GENERATED_TESTS") == "deep"  # as under `make test-slow`


def effort(quick, deep, **others):
    """Hypothesis settings with `quick` examples under `make test`, and `deep` under `test-slow`."""
    # The fixtures that these tests take hold settings, so the examples may share them.
    tolerated = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    count = deep if IS_DEEP else quick
    return settings(max_examples=count, suppress_health_check=tolerated, **others)
