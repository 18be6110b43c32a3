"""What is lowered and compiled. Each program is a function and the shapes of its arguments."""

import functools

import jax
import jax.numpy as jnp

from functrain import gradients, make_trainer, optim, precision, schedules, tree
from parity_tests.helpers.optimizers import OPTIMIZERS, RATE
from parity_tests.schedules.test_cases import SWEPT

SCHEDULES = {
    **SWEPT,
    "cosine_annealing_warm_restarts": SWEPT["warm_restarts"],
    "exponential_lr": lambda x: schedules.exponential_lr(x, x),
    "from_timm": lambda x: schedules.from_timm("cosine", x, t_initial=4, warmup_t=2, cycle_limit=2),
    "lambda_lr": lambda x: schedules.lambda_lr(x, lambda step: 1 / (1 + step)),
    "linear_warmup": lambda x: schedules.linear_warmup(x, 4),
    "linear_warmup_decay": lambda x: schedules.linear_warmup_decay(x, 2, 8),
    "per_epoch": lambda x: schedules.per_epoch(schedules.exponential_lr(x, x), 3),
    "reduce_lr_on_plateau": lambda x: lambda n: schedules.reduce_lr_on_plateau(x).update(n * x),
    "switch": lambda x: schedules.switch(RATE, x, 2),
    "update_plateau": lambda x: lambda n: schedules.update_plateau(_plateau_state(x), n * x),
    "warmup_cosine": lambda x: schedules.warmup_cosine(x, 2, 8),
}
del SCHEDULES["warm_restarts"]


def _plateau_state(rate):
    return optim.sgd(schedules.reduce_lr_on_plateau(rate)).init({"w": jnp.zeros(2)})


def _weights(dtype):
    return {"w": jax.ShapeDtypeStruct((8, 4), dtype), "b": jax.ShapeDtypeStruct((8, 2), dtype)}


def every_schedule():
    def rates(step, traced):
        # A plain number is worked on in Python's float64, a traced one on the device.
        return [make(x)(step) for make in SCHEDULES.values() for x in (0.5, traced)]

    return rates, jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct((), jnp.float32)


def optimizer_step(name):
    opt, params = OPTIMIZERS[name](), _weights(jnp.bfloat16)
    return opt.step, params, jax.eval_shape(opt.init, params), params


def _loss(params, batch, key, buffers):
    hidden = batch.astype(params["w"].dtype) @ params["w"]
    hidden = hidden * jax.random.bernoulli(key, 0.9, hidden.shape)
    loss = jnp.square(hidden + params["b"].sum()).astype(jnp.float32).mean()
    return loss, {"mean": 0.9 * buffers["mean"] + 0.1 * batch.mean()}, hidden.max()


def trainer_step(dtype, max_grad_norm, **options):
    trainer = make_trainer(
        _loss,
        optim.adamw(RATE),
        dtype,
        max_grad_norm=max_grad_norm,
        has_key=True,
        has_buffers=True,
        has_aux=True,
        **options,
    )

    def init(params):
        return trainer.init(params, key=jax.random.key(0), buffers={"mean": jnp.float32(0)})

    batch = jax.ShapeDtypeStruct((16, 8), jnp.float32)
    return trainer.step, jax.eval_shape(init, _weights(jnp.float32)), batch


def lbfgs_step():
    def loss(params, batch):
        return jnp.square(batch @ params["w"] + params["b"].sum()).mean()

    trainer = make_trainer(loss, optim.lbfgs(history_size=3, line_search_fn="strong_wolfe"))
    batch = jax.ShapeDtypeStruct((16, 8), jnp.float32)
    return trainer.step, jax.eval_shape(trainer.init, _weights(jnp.float32)), batch


PROGRAMS = {
    "schedules": every_schedule,
    **{name: functools.partial(optimizer_step, name) for name in OPTIMIZERS},
    "lbfgs": lbfgs_step,
    "trainer in float16": lambda: trainer_step(
        jnp.float16, 1.0, loss_scale=precision.DynamicScale(), microbatches=2, ema_decay=0.999
    ),
    "trainer in bfloat16": lambda: trainer_step(
        jnp.bfloat16, gradients.PercentileClip(), ema_decay=(0.9, 0.99), advance_on_skip=False
    ),
    "trainer with autocast and accumulation": lambda: trainer_step(
        jnp.float16, 1.0, loss_scale=precision.DynamicScale(), autocast=True, accumulate=4
    ),
}


def transformer(layers=32, width=4096, hidden=11008, vocabulary=32000):
    """The shapes of Llama 2's weights. By default, its 6.74 billion parameters in 291 leaves."""
    block = {
        **dict.fromkeys(("query", "key", "value", "out"), (width, width)),
        **dict.fromkeys(("gate", "up"), (width, hidden)),
        **dict.fromkeys(("attention_norm", "mlp_norm"), (width,)),
        "down": (hidden, width),
    }
    shapes = {
        "embedding": (vocabulary, width),
        **{f"{layer}_{name}": shape for layer in range(layers) for name, shape in block.items()},
        "norm": (width,),
        "head": (width, vocabulary),
    }
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def whole_update(params, dtype=jnp.bfloat16):
    """Unscale, clip, AdamW, average and cast: `update(state, grads) -> (state, cast weights)`."""
    trainer = make_trainer(
        _loss, optim.adamw(RATE), dtype, precision.DynamicScale(), 1.0, ema_decay=0.999
    )

    def update(state, grads):
        state, _ = trainer.apply_gradients(state, grads)
        return state, tree.cast(state.params, dtype)

    grads = jax.tree.map(lambda leaf: leaf.update(dtype=dtype), params)
    return update, jax.eval_shape(trainer.init, params), grads
