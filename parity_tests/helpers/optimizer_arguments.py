"""Hypothesis strategies for the arguments that each of torch's optimizers accepts."""

from hypothesis import strategies as st

from parity_tests.helpers.rule_cases import POSITIVE_RATE, RATE, ROWS, Number, OneOf


def number(low, high, *edges):
    """A float from `low` to `high`, or one of `edges`. Sizes that need a subnormal are left out."""
    inside = st.floats(low, high).filter(lambda value: value == 0 or abs(value) > 1e-6)
    return st.one_of(inside, st.sampled_from(edges))


def strategy(values):
    """For an entry of a row's `ranges`."""
    if isinstance(values, Number):
        return number(values.low, values.high, *values.edges)
    if isinstance(values, OneOf):
        return st.one_of(*map(strategy, values.choices))
    if isinstance(values, tuple):
        return st.tuples(*map(strategy, values))
    return st.just(values)


@st.composite
def options_of(draw, name):
    """Keywords for the rule `name`. Each one but `lr` may be left at its default."""
    rate = strategy(POSITIVE_RATE if name == "sparse_adam" else RATE)
    optional = {key: strategy(values) for key, values in ROWS[name].ranges.items()}
    options = draw(st.fixed_dictionaries({"lr": rate}, optional=optional))
    if "dampening" in optional and options.get("nesterov"):
        options.update(momentum=options.get("momentum") or 0.9, dampening=0)
    if options.get("corrected_weight_decay"):
        options["lr"] = options["lr"] or 0.01
    if "relative_step" in optional:
        if options.get("relative_step", True):
            options["lr"] = None
        else:
            options["warmup_init"] = False
    return options
