"""What makes the update fast, read from the compiled program. Nothing here is timed."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import devices, gradients, make_trainer, optim, precision, tree

pytestmark = pytest.mark.optimized  # it reads compiled programs

# The first has a number of rows that nothing divides, as GPT-2's vocabulary does.
SHAPES = {
    "wte": (5003, 256),
    "up": (256, 1024),
    "conv": (3, 3, 64, 128),
    "long": (300_001,),
    "bias": (256,),
}
COUNT = sum(map(math.prod, SHAPES.values()))
TRAINER = make_trainer(None, optim.adamw(), None, precision.DynamicScale(), 1.0, ema_decay=0.999)


def abstract(dtype, shapes=SHAPES):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def update(state, grads):
    state, _ = TRAINER.apply_gradients(state, grads)
    return state, tree.cast(state.params, grads["bias"].dtype)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_at_most_half_a_temporary_byte_a_parameter(dtype):
    state = jax.eval_shape(TRAINER.init, abstract(jnp.float32))
    compiled = jax.jit(update, donate_argnums=0).lower(state, abstract(dtype)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.5 * COUNT


IN_PLACE = {
    "wrappers": optim.skip_nonfinite(optim.clipped(optim.adamw(), 1.0)),
    **{
        name: getattr(optim, name)()
        for name in ("adagrad", "adamax", "lars", "nadam", "radam", "rmsprop", "rprop", "sgd")
    },
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_wrappers_and_other_rules_need_no_temporaries_either(name):
    opt, params = IN_PLACE[name], abstract(jnp.float32)
    step = jax.jit(lambda p, s, grads: opt.step(grads, s, p), donate_argnums=(0, 1))
    lowered = step.lower(params, jax.eval_shape(opt.init, params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= 0.5 * COUNT


def test_the_rule_is_traced_once_for_each_shape_and_form():
    traces = []

    def rule(param, grad, state, options, step):
        traces.append(param.shape)
        return param - grad, state

    trainer = make_trainer(None, optim.from_rule("counting", rule))
    params = abstract(jnp.float32, {"bias": (4,), **{f"w{i}": (4, 4) for i in range(50)}})
    jax.eval_shape(trainer.apply_gradients, jax.eval_shape(trainer.init, params), params)
    assert len(traces) == 4  # two shapes, in the CPU's form and in the accelerators'


@pytest.mark.parametrize("told", ["by the arguments", "by in_shardings"])
def test_no_gather_on_eight_devices(told):
    mesh, shapes = (
        devices.make_mesh(devices=jax.devices("cpu")),
        {**SHAPES, "few_rows": (48, 4096), "tall": (2000, 8)},
    )
    arguments = (
        jax.eval_shape(TRAINER.init, abstract(jnp.float32, shapes)),
        abstract(jnp.bfloat16, shapes),
    )
    placed, options = devices.shard(arguments, mesh), {}
    if told == "by in_shardings":
        placed, options = arguments, {"in_shardings": jax.tree.map(lambda x: x.sharding, placed)}
    text = jax.jit(update, donate_argnums=0, **options).lower(*placed).compile().as_text()
    assert set(re.findall(r" (all-\w+|all-to-all|collective-permute)\(", text)) == {"all-reduce"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_the_fast_sum_misses_no_element(dtype):
    rng = np.random.default_rng(0)
    grads = {name: rng.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}
    measure = jax.jit(
        lambda grads: {
            n: (gradients.total_norm(g), gradients.all_finite(g)) for n, g in grads.items()
        }
    )
    for name, (norm, finite) in measure(grads).items():
        assert (norm, finite) == (
            pytest.approx(np.linalg.norm(np.float64(grads[name])), rel=1e-6),
            True,
        )
    for end, bad in ((0, np.nan), (-1, np.inf)):
        spoilt = {name: grad.copy() for name, grad in grads.items()}
        for grad in spoilt.values():
            grad.flat[end] = bad
        assert not any(finite for _, finite in measure(spoilt).values())
