"""What the real TPU or GPU compiler makes of the library. Run by `make compile-check`."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.contenders import gpt2_shapes
from benchmarks.small_gpt import gpt_step
from functrain import optim, precision
from parity_tests.compilers import targets
from parity_tests.helpers.compiled_programs import PROGRAMS, transformer, whole_update
from parity_tests.helpers.kernel_census import census

CHIPS = {"tpu": 256, "cuda": 8}[targets.platform()]
LAYERS = 32
PARAMETERS = sum(leaf.size for leaf in transformer(LAYERS).values())
SHARE = PARAMETERS // CHIPS
# A TPU stores rows in tiles of 8, so a chip's 43 rows of a matrix take the room of 48.
PADDING = {"tpu": 1.03, "cuda": 1.001}[targets.platform()]
# In bytes a parameter. The TPU's compiler reserves some for optax's update too, so there the bound
# only rules out a float32 copy of the weights.
TEMPORARY = {"tpu": 4, "cuda": 0.01}[targets.platform()]


@functools.cache
def update(layers):
    program = whole_update(transformer(layers))
    compiled = targets.compile_for(*program, chips=CHIPS, donate_argnums=(0, 1))
    return compiled, census(compiled)


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiles(name):
    compiled = targets.compile_for(*PROGRAMS[name]())
    (device,) = jax.tree.leaves(compiled.output_shardings)[0].device_set
    assert device.platform == {"tpu": "tpu", "cuda": "gpu"}[targets.platform()]
    assert census(compiled).kernels > 0


def test_state_is_split_evenly():
    compiled, counts = update(LAYERS)
    shapes, shardings = map(jax.tree.leaves, (compiled.out_info, compiled.output_shardings))
    whole = [
        leaf.size
        for leaf, sharding in zip(shapes, shardings, strict=True)
        if math.prod(sharding.shard_shape(leaf.shape)) * CHIPS != leaf.size
    ]
    assert max(whole) <= len(transformer(LAYERS)), "only scalars and step counts may be replicated"
    # Float32 weights, two moments and an average; the gradient or the cast weight in bfloat16.
    for held in (counts.argument_bytes, counts.output_bytes):
        assert 1 <= held / (18 * SHARE) <= PADDING


def test_donated_buffers_are_reused():
    _, counts = update(LAYERS)
    print(
        f"{PARAMETERS:,} parameters on {CHIPS} x {targets.mesh(CHIPS).devices[0].device_kind}:",
        f"{counts.total_bytes / 2**20:,.1f} MiB per chip,",
        f"of which {counts.temporary_bytes / 2**20:,.1f} MiB are temporary.\n{counts}",
    )
    assert counts.reused_bytes == counts.argument_bytes
    assert counts.temporary_bytes < TEMPORARY * SHARE


def test_nothing_is_gathered():
    assert set(update(LAYERS)[1].collectives) == {"all-reduce"}


def test_all_reduces_do_not_grow_with_the_leaves():
    few, many = (update(layers)[1].collectives["all-reduce"] for layers in (1, LAYERS))
    assert 0 < many <= few


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_cpu_s_forms_stay_off_one_accelerator(dtype):
    shapes = gpt2_shapes()
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    counts = census(targets.compile_for(*whole_update(params, dtype), donate_argnums=(0, 1)))
    print(counts)
    assert (counts.conditionals, counts.loops) == (0, 0)
    assert counts.temporary_bytes < TEMPORARY * sum(leaf.size for leaf in params.values())
    if targets.platform() == "cuda":
        assert counts.kernels <= 178  # what the update takes when written as one plain function


def operand_dtypes_of_products(compiled):
    """Of each product in a GPU's program, whether the compiler's own or a call to cuBLAS."""
    text = compiled.as_text()
    dtypes = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    operands = r"\((%[\w.-]+), (%[\w.-]+)"
    pairs = re.findall(rf" dot{operands}", text)
    pairs += re.findall(rf' custom-call{operands}.*custom_call_target="__cublas', text)
    return [(dtypes[left], dtypes[right]) for left, right in pairs]


only_for_cuda = pytest.mark.skipif(targets.platform() != "cuda", reason="reads a GPU's program")


@only_for_cuda
@pytest.mark.parametrize("scanned", [False, True], ids=["unrolled", "scanned"])
def test_autocast_is_as_lean_as_casts_placed_by_hand(scanned):
    def compiled(autocast):
        program = gpt_step(jnp.bfloat16, autocast=autocast, scanned=scanned)
        return targets.compile_for(*program, donate_argnums=0)

    automatic, by_hand = compiled(autocast=True), compiled(autocast=False)
    products = operand_dtypes_of_products(automatic)
    ours, theirs = (census(step).temporary_bytes / 2**20 for step in (automatic, by_hand))
    print(f"{len(products)} products; temporary: {ours:,.0f} MiB, by hand {theirs:,.0f} MiB")
    assert set(products) == {("bf16", "bf16")}
    assert ours <= 1.2 * theirs


@only_for_cuda
def test_muon_s_roundings_to_bfloat16_are_kept():
    """torch rounds three times before the iteration and three times in it. Plain casts are lost."""
    params = {"w": jax.ShapeDtypeStruct((64, 128), jnp.float32)}
    round_trip = targets.compile_for(lambda w: w.astype(jnp.bfloat16).astype(w.dtype), params["w"])
    assert "bf16" not in round_trip.as_text()
    opt = optim.muon(ns_steps=1)
    step = targets.compile_for(opt.step, params, jax.eval_shape(opt.init, params), params)
    assert step.as_text().count(" reduce-precision(") >= 6


@only_for_cuda
def test_a_bias_s_gradient_can_overflow_in_float16():
    loss = precision.autocast(lambda bias, x: jax.nn.logsumexp(x @ x + bias), jnp.float16)
    bias, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(64,), (64, 64)])
    text = targets.compile_for(jax.grad(loss), bias, x).as_text()
    assert re.search(r"f16\[1,64\]\S* convert\(", text)


@only_for_cuda
def test_a_float32_product_is_seen():
    matrix = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    compiled = targets.compile_for(jnp.matmul, matrix, matrix)
    assert operand_dtypes_of_products(compiled) == [("f32", "f32")]


def test_the_census_sees_a_gather_a_conditional_and_a_buffer_that_is_not_reused():
    def wasteful(x, n):
        # Branches with a loop, since the GPU's compiler turns cheap ones into a select.
        x = jax.lax.cond(n > 0, lambda: jax.lax.fori_loop(0, n, lambda _, y: y * y, x), lambda: -x)
        return jax.lax.with_sharding_constraint(x, NamedSharding(targets.mesh(CHIPS), P()))

    shapes = jax.ShapeDtypeStruct((4096, 4096), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    counts = census(targets.compile_for(wasteful, *shapes, chips=CHIPS))
    assert counts.collectives["all-gather"] > 0
    assert (counts.conditionals, counts.loops, counts.reused_bytes) == (1, 1, 0)
    assert counts.kernels >= 3
