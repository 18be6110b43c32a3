"""Each part in the loops of optax, linen, nnx and equinox.

The other side is the same run on a flat dict with `opt.step`, which the parity tests compare with
PyTorch.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

eqx = pytest.importorskip("equinox")
pytest.importorskip("flax")

from flax import linen, nnx
from flax.training.train_state import TrainState

from functrain import bundles, ema, gradients, make_trainer, optim, precision, schedules, tree

_rng = np.random.default_rng(0)
START = {
    f"{layer}.{field}": _rng.normal(size=shape).astype(np.float32)
    for layer in ("body", "head")
    for field, shape in (("bias", (2,)), ("kernel", (2, 2)))
}
GRADS = [
    {name: _rng.normal(size=p.shape).astype(np.float32) for name, p in START.items()}
    for _ in range(6)
]
X = _rng.normal(1, 2, (8, 2)).astype(np.float32)


class LinenNet(linen.Module):
    boxed: bool = False

    @linen.compact
    def __call__(self, x):
        init = linen.initializers.ones
        init = linen.with_partitioning(init, (None, "model")) if self.boxed else init
        x = jnp.tanh(linen.Dense(2, kernel_init=init, name="body")(x))
        return linen.Dense(2, kernel_init=init, name="head")(x)


class NnxNet(nnx.Module):
    def __init__(self):
        self.body, self.head = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


class EqxLayer(eqx.Module):
    kernel: jax.Array
    bias: jax.Array


class EqxNet(eqx.Module):
    body: EqxLayer
    head: EqxLayer
    activation: object = jnp.tanh
    dropout: eqx.nn.Dropout = eqx.field(default_factory=lambda: eqx.nn.Dropout(0.1, inference=True))

    def __call__(self, x):
        x = self.dropout(self.activation(x @ self.body.kernel + self.body.bias))
        return x @ self.head.kernel + self.head.bias


def flat_net(p, x):
    return jnp.tanh(x @ p["body.kernel"] + p["body.bias"]) @ p["head.kernel"] + p["head.bias"]


def filled(t, values):
    """`t` with these values. It does not use functrain's names, which are under test."""

    def fill(path, leaf):
        name = ".".join(jax.tree_util.keystr(path, simple=True, separator=".").split(".")[:2])
        return jnp.asarray(values[name]) if name in values else leaf

    return jax.tree_util.tree_map_with_path(fill, t)


def linen_params(boxed=False):
    return filled(LinenNet(boxed).init(jax.random.key(0), X)["params"], START)


def nnx_model():
    model = NnxNet()
    nnx.update(model, filled(nnx.state(model), START))
    return model


def eqx_model():
    return filled(EqxNet(EqxLayer(0, 0), EqxLayer(0, 0)), START)


def assert_close(t, expected, atol=2e-6):
    leaves = {n: leaf for n, leaf in tree.named_leaves(t).items() if eqx.is_array(leaf)}
    assert set(leaves) == set(expected)
    for name, leaf in leaves.items():
        assert np.isfinite(leaf).all(), name
        np.testing.assert_allclose(leaf, expected[name], rtol=0, atol=atol, err_msg=name)


def chain_loop(opt, stream):
    tx, params = optax.chain(optax.identity(), opt), linen_params()
    state, update = tx.init(params), jax.jit(tx.update)
    for grads in stream:
        updates, state = update(filled(params, grads), state, params)
        params = optax.apply_updates(params, updates)
    return params


def train_state_loop(opt, stream, boxed=False):
    state = TrainState.create(apply_fn=None, params=linen_params(boxed), tx=opt)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    for grads in stream:
        state = step(state, filled(state.params, grads))
    assert isinstance(state.params["head"]["kernel"], linen.Partitioned) == boxed
    return state.params


def nnx_loop(opt, stream):
    model = nnx_model()
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for grads in stream:
        step(model, optimizer, filled(nnx.state(model), grads))
    return model


def equinox_loop(opt, stream):
    model = eqx_model()
    state = opt.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state, grads):
        updates, state = opt.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    for grads in stream:
        model, state = step(model, state, filled(eqx.filter(model, eqx.is_array), grads))
    assert model.dropout.p == 0.1
    return model


LOOPS = {
    "chain": chain_loop,
    "TrainState": train_state_loop,
    "Partitioned": functools.partial(train_state_loop, boxed=True),
    "nnx": nnx_loop,
    "equinox": equinox_loop,
}
_adamw = optim.adamw(schedules.warmup_cosine(0.1, 2, 8), weight_decay=0.5, no_decay="*.bias")
_sgd = optim.sgd(0.1, momentum=0.9)
OPTIMIZERS = {
    "no_decay": _adamw,
    "groups": optim.groups(
        {"head": ("head.*", optim.hf_adamw(0.1)), "plain": ("body.bias", optax.adam(0.1))}, _sgd
    ),
    "accumulate": optim.accumulate(_sgd, 2),
    "freeze": optim.freeze(optim.freeze(_sgd, "body.*", until=3), "head.bias"),
    "clipped": optim.clipped(_sgd, 0.5),
    "skip_nonfinite": optim.skip_nonfinite(_sgd),
    "master_weights": optim.master_weights(_sgd),
    "bundle": bundles.base("sgd", 0.1, 10),
}


@functools.cache
def flat_run(name):
    opt, stream = OPTIMIZERS[name], list(GRADS)
    if name == "skip_nonfinite":
        stream[2] = stream[2] | {"head.bias": np.full(2, np.nan, np.float32)}
    params, state, step = START, opt.init(START), jax.jit(opt.step)
    for grads in stream:
        params, state = step(grads, state, params)
    assert np.abs(params["head.kernel"] - START["head.kernel"]).max() > 1e-2
    return stream, params


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("loop", LOOPS)
def test_optimizer_in_a_loop(loop, name):
    stream, expected = flat_run(name)
    assert_close(LOOPS[loop](OPTIMIZERS[name], stream), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_chain_forwards_active(name):
    tx = optax.chain(optax.identity(), OPTIMIZERS[name])
    state, update = tx.init(START), jax.jit(tx.update)
    for grads in GRADS[:2]:
        updates, state = update(grads, state, START, active=tree.mask(START, "head.kernel"))
    assert [name for name, change in updates.items() if change.any()] == ["head.kernel"]


def test_no_decay_inside_nnx_optimizer_without_jit():
    model = nnx_model()
    opt = optim.adamw(0.1, weight_decay=1.0, no_decay="*.bias")
    optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
    optimizer.update(model, optax.tree.zeros_like(nnx.state(model)))
    assert_close(model, {n: p * (1 if "bias" in n else 0.9) for n, p in START.items()})


def test_nnx_optimizer_forwards_active():
    model = nnx_model()
    optimizer = nnx.Optimizer(model, optim.sgd(1.0), wrt=nnx.Param)
    grads = filled(nnx.state(model), GRADS[0])
    optimizer.update(model, grads, active={"body": False, "head": True})
    assert_close(model, {n: p - GRADS[0][n] * ("head" in n) for n, p in START.items()})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_next_lr_reads_the_boxed_state_of_nnx_optimizer(name):
    opt = OPTIMIZERS[name]
    optimizer = nnx.Optimizer(nnx_model(), opt, wrt=nnx.Param)
    assert opt.next_lr(optimizer.opt_state) == opt.next_lr(opt.init(START))


@pytest.mark.parametrize("loop", LOOPS)
def test_mask_is_an_optax_mask(loop):
    def kernels(params):
        return tree.mask(params, "*.kernel")

    opt = optax.chain(optax.masked(optax.scale(2.0), kernels), optim.sgd(1.0))
    expected = {n: p - GRADS[0][n] * (2 if "kernel" in n else 1) for n, p in START.items()}
    assert_close(LOOPS[loop](opt, GRADS[:1]), expected)


def test_equinox_leaf_without_a_gradient_stays():
    model, opt = eqx_model(), optim.adamw(0.1, weight_decay=0.5)
    trained, fixed = eqx.partition(model, tree.mask(model, "head.*"))
    grads = eqx.filter_grad(lambda part: eqx.combine(part, fixed)(X).sum())(trained)
    moved, _ = eqx.filter_jit(opt.step)(grads, opt.init(model), model)
    assert grads.body.kernel is None
    assert eqx.tree_equal(moved.body, model.body)
    assert (moved.head.kernel != model.head.kernel).all()


def _nnx_state():
    graph, params = nnx.split(nnx_model())
    return params, lambda params, x: nnx.merge(graph, params)(x)


def _linen(boxed):
    return linen_params(boxed), lambda params, x: LinenNet(boxed).apply({"params": params}, x)


MODELS = {
    "linen": lambda: _linen(False),
    "Partitioned": lambda: _linen(True),
    "nnx.State": _nnx_state,
    "nnx.Module": lambda: (nnx_model(), lambda model, x: model(x)),
    "equinox": lambda: (eqx_model(), lambda model, x: model(x)),
}
TIES = {"head.kernel": "body.kernel"}


def run_by_hand(params, apply):
    """A tie, half precision, a loss scale, both clips and an average, with no trainer."""
    opt = optim.skip_nonfinite(optim.sgd(0.1))
    master = precision.to_master(tree.drop_tied(params, TIES))

    @eqx.filter_jit
    def step(master, state, average, scale):
        def loss(half):
            return scale.scale(jnp.mean(apply(tree.tie(half, TIES), X) ** 2))

        grads = scale.unscale(eqx.filter_grad(loss)(tree.cast(master, jnp.float16)))
        finite = gradients.all_finite(grads)
        grads = gradients.clip_grad_value(gradients.clip_grad_norm(grads, 1.0)[0], 0.4)
        master, state = opt.step(grads, state, master)
        return master, state, ema.update(average, master, 0.5), scale.update(finite)

    # The first scale overflows float16.
    carry = master, opt.init(master), ema.init(master), precision.DynamicScale(2.0**30, 2, 2**-24)
    for _ in range(4):
        carry = step(*carry)
    return carry


@functools.cache
def flat_run_by_hand():
    return run_by_hand(START, flat_net)


@pytest.mark.parametrize("model", MODELS)
def test_parts_in_a_loop_written_by_hand(model):
    master, state, average, scale = run_by_hand(*MODELS[model]())
    expected, _, expected_average, _ = flat_run_by_hand()
    assert (int(state.skipped_steps), float(scale.value)) == (1, 64.0)
    assert np.abs(expected["body.kernel"] - START["body.kernel"]).max() > 1e-2
    assert_close(master, tree.named_leaves(expected))
    assert_close(average, tree.named_leaves(expected_average))


def run_trainer(params, apply):
    traces = []
    trainer = make_trainer(
        lambda params, x: jnp.mean(apply(params, x) ** 2),
        _adamw,
        dtype=jnp.float16,
        loss_scale=precision.DynamicScale(64.0),
        max_grad_norm=1.0,
        microbatches=2,
        ema_decay=0.5,
        frozen="body.bias",
    )

    @eqx.filter_jit(donate="all")
    def step(state):
        traces.append(None)
        return trainer.step(state, X)[0]

    state = trainer.init(params)
    for _ in range(3):
        state = step(state)
    assert len(traces) == 1
    return state


@functools.cache
def flat_trainer_run():
    return run_trainer(START, flat_net)


@pytest.mark.parametrize("model", MODELS)
def test_trainer(model):
    params, apply = MODELS[model]()
    state, expected = run_trainer(params, apply), flat_trainer_run()
    assert jax.tree.structure(state.params) == jax.tree.structure(params)
    assert np.abs(expected.params["head.kernel"] - START["head.kernel"]).max() > 1e-2
    assert_close(state.params, expected.params)
    assert_close(state.ema, expected.ema)
    assert_close(params, START, atol=0)


class LinenNormed(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False, momentum=0.5, name="norm")(x)
        return linen.Dropout(0.5, deterministic=False)(jnp.tile(x, 8))


class NnxNormed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        return self.dropout(jnp.tile(self.norm(x), 8), rngs=rngs)


def linen_normed():
    def loss_fn(params, x, key, buffers):
        y, buffers = LinenNormed().apply(
            {"params": params, **buffers}, x, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return jnp.mean(y**2), buffers, y == 0

    variables = LinenNormed().init(jax.random.key(0), X)
    return loss_fn, variables["params"], {"batch_stats": variables["batch_stats"]}


def nnx_normed():
    graph, params, stats = nnx.split(NnxNormed(), nnx.Param, nnx.BatchStat)

    def loss_fn(params, x, key, buffers):
        model = nnx.merge(graph, params, buffers)
        y = model(x, nnx.Rngs(dropout=key))
        return jnp.mean(y**2), nnx.state(model, nnx.BatchStat), y == 0

    return loss_fn, params, stats


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("build", [linen_normed, nnx_normed])
def test_trainer_with_batch_norm_and_dropout(build, microbatches):
    loss_fn, params, buffers = build()
    options = {"has_key": True, "has_buffers": True, "has_aux": True}
    trainer = make_trainer(loss_fn, _sgd, microbatches=microbatches, ema_decay=0.5, **options)
    state = trainer.init(params, key=jax.random.key(0), buffers=buffers)
    step = jax.jit(trainer.step, donate_argnums=0)
    mean, average, masks = np.zeros(2), np.zeros(2), set()
    for _ in range(2):
        state, metrics = step(state, X)
        masks |= {mask.tobytes() for mask in np.reshape(metrics["aux"], (microbatches, -1))}
        for rows in np.split(X, microbatches):
            mean = (mean + rows.mean(0)) / 2
        average = (average + mean) / 2

    def running_mean(t):
        return next(leaf for name, leaf in tree.named_leaves(t).items() if name.endswith(".mean"))

    assert len(masks) == 2 * microbatches
    np.testing.assert_allclose(running_mean(state.buffers), mean, rtol=1e-5)
    np.testing.assert_allclose(running_mean(state.ema_buffers), average, rtol=1e-5)
    assert not running_mean(buffers).any()
    assert (tree.named_leaves(state.params)["norm.scale"] < 1).all()


def test_trainer_with_equinox_batch_norm():
    model, buffers = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "rows", mode="batch")

    def loss_fn(model, x, buffers):
        y, buffers = jax.vmap(model, (0, None), (0, None), axis_name="rows")(x, buffers)
        return jnp.mean(y**2), buffers

    trainer = make_trainer(loss_fn, _sgd, microbatches=2, ema_decay=0.5, has_buffers=True)
    state, _ = eqx.filter_jit(trainer.step)(trainer.init(model, buffers=buffers), X)
    for rows in np.split(X, 2):
        _, buffers = loss_fn(model, rows, buffers)
    assert_close(state.buffers, tree.named_leaves(buffers))
    assert (state.params.weight < 1).all()
