"""The plan's keywords for `make_trainer`, and its one optimizer from the calls of the groups."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from functrain import precision
from functrain._core import checks
from functrain._core.tensors import plain
from functrain._core.types import Selector
from functrain.interop._saved_parameters import ticks_of, updates_of
from functrain.interop.classes.expression import Expression, Given
from functrain.interop.classes.groups import grouped_call
from functrain.interop.runs.averages import saved_decay
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.torch_run import Entry, Fact, UnknownEpochLength
from functrain.train import make_trainer

TRAINER_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(make_trainer).parameters.items()
    if parameter.default is not parameter.empty
}
_ALWAYS_NEEDED = {
    "max_grad_norm": "with the norm that the gradients were clipped to, or None.",
    "accumulate": "with the number of batches in an update, or None. If each epoch closed its last "
    "window, pass batches_per_epoch= too.",
    "dtype": "with the precision of the forward pass, such as jnp.bfloat16, or None for float32.",
}


def trainer_options(plan: Plan, trained: Collection[str]) -> dict[str, Any]:
    """With a call in place of each object. `trained` are the tensors that the optimizers hold."""
    options: dict[str, Fact] = {}
    for name in TRAINER_DEFAULTS:
        fact = plan.known(name)
        if fact is not None:
            options[name] = fact
    for name, text in _ALWAYS_NEEDED.items():
        if name not in options:
            plan.ask(name, text)
    for name, effect in plan.run.to_confirm.items():
        plan.questions.ask_to_ignore(name, effect)
    _settle_window(plan, options)
    _settle_precision(plan, options, trained)
    if plan.run.all("average") and "ema_decay" not in options:
        _settle_decays(plan, options)
    if plan.run.all("scaler"):
        _settle_scale(plan, options)

    chosen = {}
    for name, fact in options.items():
        is_given = name in plan.answers
        is_default = fact.value is TRAINER_DEFAULTS[name] or (name, fact.value) == (
            "reduce",
            "mean",
        )
        if is_given or not (is_default or (name, fact.value) == ("accumulate", 1)):
            plan.facts[name] = fact
            if not is_default:
                chosen[name] = fact.value
    return chosen


def counts_steps(options: Mapping[str, Any]) -> bool:
    """Whether a trainer with these options acts on the number of the update."""
    decays = options.get("ema_decay")
    if not isinstance(decays, tuple | list):
        decays = [decays]
    has_warm_up = any(callable(decay) or isinstance(decay, Expression) for decay in decays)
    return has_warm_up or "batches_per_epoch" in options


def optimizer_call(
    calls: Sequence[Expression],
    members: Sequence[Sequence[str]],
    as_selector: Callable[[list[str]], Selector],
) -> Expression:
    """One optimizer from each group's call and leaves. Groups whose calls are alike become one."""
    alike: dict[str, tuple[Expression, dict[str, None]]] = {}
    source_of: dict[str, str] = {}
    for call, leaves in zip(calls, members, strict=True):
        source = call.source()
        for leaf in leaves:
            if source_of.setdefault(leaf, source) != source:
                raise ValueError(
                    f"the leaf {leaf!r} holds tensors of param_groups with different settings. "
                    "Keep them in leaves of their own."
                )
            alike.setdefault(source, (call, {}))[1][leaf] = None
    return grouped_call([(call, as_selector(list(leaves))) for call, leaves in alike.values()])


def with_mapping(call: Expression, mapping: Any) -> Expression:
    """A rule that looks at whole tensors must see torch's."""
    takes_one = "mapping" in inspect.signature(call.function).parameters
    return call.having(mapping=Given("mapping", mapping)) if takes_one else call


def _settle_window(plan: Plan, options: dict[str, Fact]) -> None:
    length, saved = plan.value("accumulate") or 1, plan.run.facts.get("accumulate")
    if length == 1:
        for name in {"reduce", "batches_per_epoch"} - plan.answers.keys():
            options.pop(name, None)
        return
    closes_epochs = "batches_per_epoch" in plan.run.facts | plan.run.doubts
    if saved is not None and saved.value != length and "batches_per_epoch" not in plan.answers:
        options.pop("batches_per_epoch", None)  # the batches are other ones now
    if closes_epochs and "batches_per_epoch" not in options:
        plan.ask("batches_per_epoch", "with the number of batches in an epoch, or None.")
    if "reduce" in options or "microbatch_weight" in plan.answers:
        return
    if "reduce" in plan.run.doubts or (plan.value("batches_per_epoch") or 0) % length:
        plan.ask(
            "reduce",
            f'as "sum_over_k" if the loop divides each loss by {length}, also in an epoch\'s last, '
            'short window; as "mean" if it divides by the window\'s length; or as "sum".',
        )


def _settle_precision(plan: Plan, options: dict[str, Fact], trained: Collection[str]) -> None:
    weights = plan.run.weights()
    dtypes = {weights[name].dtype.name for name in trained if name in weights}
    narrow = sorted(dtypes & {"float16", "bfloat16"})
    if narrow and "dtype" not in plan.answers:
        plan.questions.ask(
            "dtype",
            f"as jnp.{narrow[0]} or None, for the forward pass. The run trains {narrow[0]} "
            "weights, which round small updates away. The trainer keeps float32 masters, so it "
            "will move further than the original.",
        )
    if "dtype" not in options or options["dtype"].value is None:
        if "autocast" not in plan.answers:
            options.pop("autocast", None)
        return
    dtype = jnp.dtype(checks.floating_dtype("dtype", options["dtype"].value))
    options["dtype"] = Fact(Given(f"jnp.{dtype.name}", dtype), options["dtype"].source)
    if dtype.itemsize > 2 or narrow or "keep_float32" in options:
        if "autocast" not in plan.answers:
            options.pop("autocast", None)
    elif "autocast" not in options:
        text = "as True if the loop uses torch.autocast, or as False if it casts the model."
        plan.ask("autocast", text, "True")
    if dtype.name == "float16" and not plan.run.all("scaler") and "loss_scale" not in options:
        text = "with the run's loss scale, which the file lacks, or None."
        plan.ask("loss_scale", text, "precision.DynamicScale()")


def _settle_scale(plan: Plan, options: dict[str, Fact]) -> None:
    scaler, *others = plan.run.all("scaler")
    if "loss_scale" in options:
        pass
    elif others:
        plan.ask("loss_scale", "with one loss scale, since the file holds several.")
    elif isinstance(scaler.value, Mapping):
        keys = ("growth_factor", "backoff_factor", "growth_interval")
        settings = {key: plain(scaler.value[key]) for key in keys}
        call = Expression(precision.DynamicScale, plain(scaler.value["scale"]), **settings)
        options["loss_scale"] = Fact(call, scaler.place)
    else:
        text = f"with the growth of {scaler.place}, which the file does not hold."
        plan.ask("loss_scale", text, f"precision.LogScale({scaler.value!r}, growth=0.001)")
    counts_epochs = any((clock.tick_length or 1) > 1 for clock in plan.clocks)
    if counts_epochs and "advance_on_skip" not in plan.answers:
        options.pop("advance_on_skip", None)  # an epoch goes by, whatever it skips
    elif "advance_on_skip" not in options:
        _settle_skips(plan, options)


def _settle_skips(plan: Plan, options: dict[str, Fact]) -> None:
    for optimizer, clock in zip(plan.optimizers, plan.clocks, strict=True):
        if optimizer.scheduler is None or clock.tick_length is None or clock.tick_length > 1:
            continue
        applied = updates_of(optimizer.value)
        if applied is None or clock.step == applied or clock.tick_length < 1:
            text = "as True if the scheduler steps after a skipped update too, or as False."
            plan.ask("advance_on_skip", text)
        else:
            advances = ticks_of(optimizer.scheduler.value) != applied
            if not advances and plan.run.all("average"):
                text = 'as "averages" if the average moves on a skipped update, or as False.'
                plan.ask("advance_on_skip", text)
            options["advance_on_skip"] = Fact(advances, "the scheduler's count")


def _settle_decays(plan: Plan, options: dict[str, Fact]) -> None:
    decays = []
    for average in plan.run.all("average"):
        try:
            decay = _decay(plan, average)
        except UnknownEpochLength:
            return
        if decay is None:
            plan.ask(
                "ema_decay",
                f"with the decay of the average {average.place}, a number or a schedule from ema; "
                "or with None, to go on without it.",
            )
            return
        decays.append(decay)
    values = tuple(decay.value for decay in decays)
    source = ", ".join(decay.source for decay in decays)
    options["ema_decay"] = Fact(values if len(values) > 1 else values[0], source)


def _decay(plan: Plan, average: Entry) -> Fact | None:
    if plan.run.average_decay is not None:
        decay = plan.run.average_decay(average, plan.needed_steps_per_epoch)
        if decay is not None:
            return decay
    call = saved_decay(average.value, plan.clocks[0].step)
    return None if call is None else Fact(call, average.place)
