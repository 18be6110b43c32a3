"""`compare_models`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from functrain._core.extras import require
from functrain._core.tensors import on_host
from functrain._core.types import HostArray
from functrain.parity._models.ends import compare_outputs
from functrain.parity._models.gradients import (
    NoGradients,
    compare_gradients,
    gradient_fault,
    leaf_parts,
)
from functrain.parity._models.jax_recording import Arguments, trace_model
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.placing import Weights, forward_fault
from functrain.parity._models.reference import padding_from_masks, spread
from functrain.parity._models.report import ModelReport
from functrain.parity._models.summary import ModelComparison, summarize
from functrain.parity._models.torch_recording import Recording, record_forward
from functrain.parity._models.torch_runs import Module
from functrain.parity._models.weights import find_weights

Inputs = tuple[Any, ...] | Mapping[str, Any]


def compare_models(
    torch_model: Module,
    torch_inputs: Inputs,
    jax_model: Callable[..., Any],
    jax_inputs: Inputs,
    *,
    float64: bool = False,
    gradients: bool = True,
    padding: Any = None,
    tolerance: float | None = None,
) -> ModelReport:
    """Find the first module of a PyTorch model whose result a JAX model does not reproduce.

    Values are matched by their numbers, so the two models need not share names, layouts or
    structure. Give both the same weights and inputs, with dropout off. Neither is changed.

    Args:
        torch_model: A `torch.nn.Module`.
        torch_inputs: A tuple of its arguments, or a dict of its keywords.
        jax_model: Any function or module that JAX can trace. A linen module takes its variables as
            the first argument.
        jax_inputs: A tuple of its arguments, or a dict of its keywords.
        float64: Run both forward passes in float64, to find faults below float32's rounding.
        gradients: If the forward passes agree, compare the gradients too.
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

    uncompiled = getattr(torch_model, "_orig_mod", torch_model)
    recording = record_forward(uncompiled, torch_arguments, float64)
    padded_by, padded = _padding(recording, padding)
    matching = MatchedPasses(recording, traced, padded, tolerance)
    _check_outputs(matching)
    weights = find_weights(matching)
    comparison = ModelComparison(matching, compare_outputs(matching), padded_by)
    comparison.finding = forward_fault(matching, comparison.outputs, weights)
    if not gradients:
        comparison.no_gradients = "gradients=False was passed"
    elif comparison.finding is None:
        _add_gradients(comparison, weights)
    return summarize(comparison)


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
        found = padding_from_masks(recording.inputs)
        return (None, None) if found is None else (repr(found[0]), found[1])
    padded = on_host(padding)
    if padded.dtype != bool or padded.ndim != 2:
        raise ValueError(
            "padding must be a boolean array of shape (batch, positions), such as "
            f"`attention_mask == 0`, not {padded.dtype} of shape {padded.shape}"
        )
    if all(spread(padded, value.array.shape) is None for value in recording.values):
        raise ValueError(f"padding has the shape {padded.shape}, which fits none of torch's values")
    return "`padding`", padded


def _check_outputs(matching: MatchedPasses) -> None:
    for key, value in matching.torch.outputs.items():
        reference = matching.references[value]
        if reference.left_out is not None and np.all(reference.left_out):
            name = f"output {key!r}" if key else "output"
            raise ValueError(
                f"torch's {name} holds only NaNs, infinities or padding, so nothing can be compared"
            )


def _add_gradients(comparison: ModelComparison, weights: Weights) -> None:
    matching, outputs = comparison.matching, comparison.outputs
    parts = leaf_parts(matching, weights)
    try:
        comparison.leaves = compare_gradients(matching, outputs, parts)
    except NoGradients as reason:
        comparison.no_gradients = str(reason)
    if comparison.leaves.failing():
        found = gradient_fault(matching, outputs, weights, parts, comparison.leaves)
        comparison.finding, comparison.inner = found
