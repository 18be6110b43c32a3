"""The samples with which torch tests its own operations and modules: values and gradients.

CI takes a seeded share of them. `FUNCTRAIN_WHOLE_DATABASES=1` takes every entry, and `-rP` shows
what each came to. An entry may be refused, but never wrong.
"""

import functools
import itertools
import os
import random
import warnings

import jax
import pytest

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_flatten, tree_unflatten

from functrain import models
from functrain.models._ops import TABLE
from parity_tests.models.comparing import Comparison, Function, converted, tensors_of

pytestmark = pytest.mark.slow

WHOLE = bool(os.getenv("FUNCTRAIN_WHOLE_DATABASES"))
SAMPLES = 16 if WHOLE else 4
SHARDS = 8

# Their results are not defined by their inputs.
UNDEFINED = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
    "chalf",
    "as_strided.partial_views",  # it reads the memory around its input
}
# Which of equal elements these take is not defined. And where `scatter_reduce` leaves out the old
# element, torch still counts it in a tie, and drops its share of the gradient.
WITHOUT_TIES = {"topk", "sort", "argsort", "msort", "kthvalue", "median", "scatter_reduce"}
# At the hinge, torch's decomposition takes another of the valid derivatives than its kernel.
WITHOUT_TIES |= {"nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"}
# In float32, torch's own gradient is off by more than the bound: for an exponent of 10,000, and for
# the norm of a single element. The third has indices that need 64 bits.
IN_64_BITS = {"logcumsumexp", "native_layer_norm", "unravel_index"}


@functools.cache
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    entries = {}
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        if name not in UNDEFINED and not name.startswith(("jiterator", "sparse.")):
            entries[name] = info
    return entries


@functools.cache
def modules():
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db if not info.is_lazy}


def chosen(entries, count, shard):
    names = sorted(entries)
    if only := os.getenv("FUNCTRAIN_ONLY"):
        names = [name for name in names if name in only.split()]
    elif not WHOLE:
        names = random.Random(0).sample(names, count)
    return names[shard::SHARDS]


def some(samples, name):
    samples = list(itertools.islice(samples, 200))
    return random.Random(name).sample(samples, min(SAMPLES, len(samples)))


def is_supported(tensor):
    return tensor.layout == torch.strided and not tensor.is_complex()


def as_module(function, calls):
    """A module that makes these calls, and the tensors among their arguments as its inputs."""
    leaves, structure = tree_flatten(calls)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def forward(_, *tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return [function(*args, **kwargs) for args, kwargs in calls]

    return Function(forward), tuple(leaves[index] for index in places)


def try_operation(name):
    info = operations()[name]
    dtypes = info.supported_dtypes("cpu")
    real = torch.float64 if name in IN_64_BITS else torch.float32
    dtype = next((d for d in (real, torch.int64, torch.bool) if d in dtypes), None)
    if dtype is None:
        return "no samples"
    torch.manual_seed(0)
    samples = some(
        info.sample_inputs("cpu", dtype, info.supports_autograd and dtype.is_floating_point), name
    )
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    calls = [call for call in calls if all(map(is_supported, tensors_of(call)))]
    if not calls:
        return "no samples"
    try:
        compare(info, calls)
    except models.ConversionError:
        accepted = [call for call in calls if converts(*as_module(info.op, [call]))]
        if not accepted:
            raise
        compare(info, accepted)
        return f"agrees on {len(accepted)} samples, and refuses {len(calls) - len(accepted)}"
    return "agrees"


def converts(module, inputs):
    try:
        models.from_torch(module, inputs, check=False)
    except models.ConversionError:
        return False
    return True


def compare(info, calls):
    module, inputs = as_module(info.op, calls)
    comparison = Comparison(module, models.from_torch(module, inputs, check=False))
    gradients = [tensor.requires_grad for tensor in inputs]
    comparison.assert_agrees(inputs, 2e-4, gradients)
    # Whole numbers tie with each other, and sit on the kinks.
    tied = tuple((x.detach() / 3).round() + 0 if x.is_floating_point() else x for x in inputs)
    if info.name not in WITHOUT_TIES and is_finite_for(module, tied):
        comparison.assert_agrees(tied, 2e-4, gradients)


def is_finite_for(module, inputs):
    try:
        outputs = module(*map(torch.clone, inputs))
    except (RuntimeError, ValueError):
        return False
    return all(output.isfinite().all() for output in tensors_of(outputs))


def try_module(name):
    info = modules()[name]
    torch.manual_seed(0)
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
    for sample in some(info.module_inputs_func(info, **options), name)[:2]:
        built, called = sample.constructor_input, sample.forward_input
        layer = info.module_cls(*built.args, **built.kwargs)
        module, inputs = as_module(layer, [(called.args, called.kwargs)])
        module.layer = layer
        comparison = Comparison(module, models.from_torch(module, inputs, check=False))
        comparison.assert_agrees(inputs, 2e-4, [tensor.requires_grad for tensor in inputs])
    return "agrees"


def assert_none_is_wrong(names, attempt):
    wrong, agreeing = {}, 0
    for name in names:
        try:
            with warnings.catch_warnings(action="ignore"), jax.enable_x64(name in IN_64_BITS):
                outcome = attempt(name)
        except models.ConversionError as error:
            outcome = f"refused: {' '.join(str(error).split())[:200]}"
        except Exception as error:
            outcome = wrong[name] = (
                f"wrong: {type(error).__name__} {' '.join(str(error).split())[:300]}"
            )
        agreeing += outcome == "agrees"
        print(f"{name}: {outcome}", flush=True)
    assert not wrong
    assert agreeing >= len(names) // 2


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operations(shard, monkeypatch):
    operations()
    # It seeds torch's generator around a draw.
    database = "torch.testing._internal.common_methods_invocations"
    monkeypatch.setattr(f"{database}.wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    assert_none_is_wrong(chosen(operations(), 64, shard), try_operation)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_modules(shard):
    assert_none_is_wrong(chosen(modules(), 16, shard), try_module)


def test_entries_of_the_table_that_no_sample_reaches():
    aten = torch.ops.aten

    def forward(_, x, ids):
        cube, pairs = x[None], torch.complex(x, x.sin())
        pads = [
            getattr(aten, f"{mode}_pad{axes}d")(cube[(0,) * (3 - axes)], [2, 1] * axes)
            for mode in ("reflection", "replication")
            for axes in (1, 2, 3)
        ]
        return [
            *pads,
            *(ids << 2, ids >> 1, ids ^ 5, aten._is_all_true(ids > 0), aten._is_any_true(ids > 0)),
            *(aten._adaptive_avg_pool2d(x, [3, 2]), aten._adaptive_avg_pool3d(cube, [2, 3, 2])),
            *(aten._softmax(x, 1, False), aten._log_softmax(x, 2, False), aten._to_copy(x)),
            *(torch.concat([x, x], 1), torch.concatenate([x, x], 2), x.swapaxes(0, 3)),
            *(x.multiply(x), x.negative(), x.positive(), x.resolve_conj(), x.resolve_neg()),
            *(pairs.real, pairs.imag),
            aten.nll_loss(x[:, :, 0, 0], ids[:, 0, 0]),
            aten.nll_loss2d(x, ids),
            torch.nn.functional.interpolate(x, (3, 7), mode="bicubic", antialias=True),
        ]

    torch.manual_seed(0)
    converted(Function(forward), (torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))))


def test_the_core_operations_are_covered():
    from torch._decomp import decomposition_table

    uncovered = set()
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if "::" in name or name in TABLE or "backward" in name:
            continue
        operation = getattr(getattr(torch.ops.aten, name), overload or "default")
        decomposes = operation in decomposition_table or operation._can_decompose()
        if torch.Tag.core in operation.tags and not decomposes:
            uncovered.add(name)
    # Two have no fixed shape. The recorder has `.item()`, and the table `embedding_bag`.
    assert uncovered == {"nonzero", "resize_", "_local_scalar_dense", "_embedding_bag"}
