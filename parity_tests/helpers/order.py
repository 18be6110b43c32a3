"""The order of a parity run, which may be stopped at any moment."""

from collections import Counter

# Their cases take long, or repeat what other files show. Each waits for this many rounds.
_LATER = {"test_generated": 3, "test_optim_db": 2, "test_planted_faults": 4}


def most_telling_first(items):
    """One case of each test and optimizer, then a second of each, and so on."""
    seen, turns = Counter(), {}
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        subject = item.nodeid.partition("[")[0], str(params.get("name"))
        turns[item] = seen[subject] + _LATER.get(item.path.stem, 0)
        seen[subject] += 1
    return sorted(items, key=turns.get)
