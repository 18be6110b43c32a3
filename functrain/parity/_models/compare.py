"""`compare_models`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import jaxpr_as_fun

from functrain._core.extras import require
from functrain._core.selectors import listed
from functrain._core.tensors import on_host
from functrain._core.types import HostArray, Selector
from functrain.models.draws import made_by
from functrain.parity._models.disturbing import Disturbance, beside_ties, off_special_values, tie_in
from functrain.parity._models.ends import Finding, compare_outputs
from functrain.parity._models.gradients import compare_gradients, gradient_fault, trained_parts
from functrain.parity._models.jax_recording import Arguments, Traced, trace_model
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.placing import forward_fault
from functrain.parity._models.reference import padding_from_masks
from functrain.parity._models.report import ModelComparison, ModelReport, summarize
from functrain.parity._models.torch_recording import Recording, record_forward, upstream
from functrain.parity._models.torch_runs import Module, RunSetup
from functrain.parity._models.weights import find_weights

_Comparer = Callable[[RunSetup, Traced], ModelComparison]
Inputs = tuple[Any, ...] | Mapping[str, Any]


def compare_models(
    torch_model: Module,
    torch_inputs: Inputs,
    jax_model: Callable[..., Any],
    jax_inputs: Inputs,
    *,
    float64: bool = False,
    gradients: bool = True,
    ignore: Selector = (),
    padding: Any = None,
    tolerance: float | None = None,
) -> ModelReport:
    """Find the first module of a PyTorch model whose result a JAX model does not reproduce.

    Values are matched by their numbers, so the two models need not share names, layouts or
    structure. Give both the same weights and inputs. Neither is changed. With dropout on, torch
    takes JAX's masks. Weights that are all 0 or 1 are also compared at other values.

    Args:
        torch_model: A `torch.nn.Module`.
        torch_inputs: A tuple of its arguments, or a dict of its keywords.
        jax_model: Any function or module that JAX can trace. A linen module takes its variables as
            the first argument.
        jax_inputs: A tuple of its arguments, or a dict of its keywords.
        float64: Run both forward passes in float64, to find faults below float32's rounding.
        gradients: If the forward passes agree, compare the gradients too.
        ignore: Selects weights, buffers and outputs that need not be compared, by torch's names.
        padding: A boolean array of shape `(batch, positions)` that is true at the positions to
            leave out. By default, those of torch's `attention_mask` or `key_padding_mask`.
        tolerance: The relative error to allow everywhere. By default, it is measured for each
            value from how rounding errors grow in `torch_model`.

    Returns:
        A report that is true if the models agree. `name` is the torch module's, and `cause` says
        what is wrong if the numbers show it. It also has `table()`, `plot()` and `assert_ok()`.

    >>> torch = __import__("pytest").importorskip("torch")
    >>> model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.GELU())
    >>> x = np.linspace(-2, 2, 8, dtype="float32")
    >>> report = compare_models(model, (torch.tensor(x),), lambda x: jax.nn.gelu(jnp.tanh(x)), (x,))
    >>> report.name, report.cause
    ('1', "JAX computes GELU's tanh approximation: pass approximate=False for the exact one")
    """
    torch = require("torch", "torch")
    if not isinstance(torch_model, torch.nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, not {type(torch_model).__name__}")
    if any(isinstance(own, torch.jit.ScriptModule) for own in torch_model.modules()):
        raise TypeError("TorchScript hides a model's modules: pass the model that was scripted")
    if not callable(jax_model):
        raise TypeError(f"jax_model must be a function or a module, not {type(jax_model).__name__}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance is a relative error between 0 and 1, not {tolerance}")
    torch_arguments = _arguments("torch_inputs", torch_inputs)
    traced = trace_model(jax_model, _arguments("jax_inputs", jax_inputs))

    draws = made_by(jaxpr_as_fun(traced.jaxpr), *traced.inputs)
    draws = [draw for draw in draws if draw.rate not in (0, 1)]  # torch draws none for these
    uncompiled = getattr(torch_model, "_orig_mod", torch_model)

    def compared(setup: RunSetup, traced: Traced) -> ModelComparison:
        recording = record_forward(setup, ignore)
        padded_by, padded = _padding(recording, padding)
        matching = MatchedPasses(recording, traced, padded, tolerance)
        _check_outputs(matching, padding)
        outputs, weights = compare_outputs(matching), find_weights(matching)
        finding = forward_fault(matching, outputs, weights)
        return ModelComparison(matching, outputs, weights, padded_by, gradients, finding)

    comparison = compared(RunSetup(uncompiled, torch_arguments, float64, draws, {}), traced)
    if comparison.finding is None:
        comparison = _as_it_will_train(comparison, compared)
    if comparison.tie is not None:
        comparison = _beside_its_ties(comparison, compared)
    comparison.finding = comparison.finding or _first_gap(comparison)
    return summarize(comparison)


def _as_it_will_train(given: ModelComparison, compared: _Comparer) -> ModelComparison:
    """A fault that both comparisons show is placed better at the disturbed weights."""
    weights, disturbance = dict(given.weights), Disturbance(given.matching)
    off_special_values(disturbance, given.outputs, given.weights)
    _add_gradients(given)
    if not disturbance.tensors:
        return given
    moved = _add_gradients(compared(*disturbance.sides()))
    if moved.finding is not None and disturbance.has_ties:
        other_way = Disturbance(given.matching, tie_order=-1)
        off_special_values(other_way, given.outputs, weights)
        other = _add_gradients(compared(*other_way.sides()))
        moved = moved if other.finding else other
    if moved.finding is None and given.finding is not None and given.tie is None:
        return given
    moved.notes.append(
        f"The figures are for disturbed weights: {len(disturbance.tensors)} had values that can "
        "hide a fault, such as 0 or 1, and were moved alike in both models."
    )
    if disturbance.unpaired:
        names = listed([own.title for own in disturbance.unpaired])
        moved.notes.append(f"JAX uses no array in place of {names}, so only torch's were moved.")
    if disturbance.guessed and moved.finding is not None:
        names = listed([own.title for own in disturbance.guessed])
        moved.notes.append(f"The partners of {names} in JAX are not certain.")
    _note_tie(given, moved)
    return moved


def _beside_its_ties(tied: ModelComparison, compared: _Comparer) -> ModelComparison:
    parts = trained_parts(tied.matching, tied.outputs, tied.weights)
    disturbance = beside_ties(tied.matching, parts, tied.leaves.failing())
    moved = _add_gradients(compared(*disturbance.sides()))
    moved.notes = tied.notes
    _note_tie(tied, moved)
    return moved


def _note_tie(tied: ModelComparison, moved: ModelComparison) -> None:
    if tied.tie is not None and moved.finding is None and moved.tie is None:
        moved.notes.append(
            f"The gradients differ at a tie, as in `{tied.tie.name}` at {tied.tie.line}, where "
            "both derivatives are valid. Just beside it they agree."
        )


def _add_gradients(comparison: ModelComparison) -> ModelComparison:
    matching, outputs, weights = comparison.matching, comparison.outputs, comparison.weights
    if comparison.finding is None and comparison.wants_gradients:
        leaves = compare_gradients(matching, outputs, trained_parts(matching, outputs, weights))
        comparison.leaves, comparison.tie = leaves, tie_in(matching, leaves)
        if leaves.failing():
            placed = gradient_fault(matching, outputs, weights, leaves)
            comparison.finding, comparison.inner = placed
    return comparison


def _first_gap(comparison: ModelComparison) -> Finding | None:
    """What keeps two models that show no difference from being known to agree."""
    torch = comparison.matching.torch
    first = next(iter(torch.outputs.values()))
    for problem in torch.unmet_draws:
        if problem.startswith("torch"):
            call = next((own for own in torch.calls if own.random_shapes), torch.calls[0])
            return Finding("draws", call, next(iter(call.outputs), first), cause=problem)
    failure = comparison.leaves.failure
    if failure is not None:
        cause = f"no gradients, since {failure}. To do without them, pass gradients=False"
        return Finding("gradients", torch.calls[0], first, cause=cause)
    for key in torch.opaque_outputs:
        if key not in torch.waived:
            cause = f"the output {key!r} is complex or sparse. To go on, pass ignore=[{key!r}]"
            return Finding("activations", torch.calls[0], first, cause=cause)
    needed = upstream(torch.outputs.values()) - comparison.leaves.errors.keys()
    trained = [own for own in torch.weights.values() if own.is_trained and not own.is_waived]
    unchecked = [own for own in trained if own in needed]
    if not unchecked or not comparison.wants_gradients:
        return None
    lacking = [own for own in unchecked if own not in comparison.weights]
    names, first = listed([own.title for own in lacking or unchecked]), (lacking or unchecked)[0]
    cause = f"no floating output that JAX returns depends on {names}"
    if lacking:
        cause = f"no JAX array holds the values of {names}, unless in a changed form"
    cause += f". To leave such a weight unchecked, name it: ignore=[{first.title}]"
    return Finding("weights", first.readers[0], first, cause=cause)


def _arguments(name: str, inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    raise TypeError(
        f"{name} must be a tuple of arguments, such as (x,), or a dict of keywords, "
        f"not {type(inputs).__name__}"
    )


def _padding(recording: Recording, padding: Any) -> tuple[str | None, HostArray | None]:
    if padding is None:
        found = padding_from_masks({name: own.array for name, own in recording.inputs.items()})
        return (None, None) if found is None else (repr(found[0]), found[1])
    padded = on_host(padding)
    if padded.dtype != bool or padded.ndim != 2:
        raise ValueError(
            "padding must be a boolean array of shape (batch, positions), such as "
            f"`attention_mask == 0`, not {padded.dtype} of shape {padded.shape}"
        )
    return "`padding`", padded


def _check_outputs(matching: MatchedPasses, padding: Any) -> None:
    if padding is not None and all(own.padding is None for own in matching.references.values()):
        raise ValueError(f"padding of shape {np.shape(padding)} fits none of torch's values")
    for key, value in matching.torch.outputs.items():
        reference = matching.references[value]
        if reference.left_out is not None and np.all(reference.left_out):
            name = f"output {key!r}" if key else "output"
            raise ValueError(f"torch's {name} holds only NaNs, infinities or padding")
