"""What a save or a partial load cannot carry is refused or reported."""

import dataclasses
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint, make_trainer, optim, schedules
from functrain.checkpoint._tree_checks import MAX_DEPTH
from parity_tests.helpers.stored_trees import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Layer:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return self.weight * x


@dataclasses.dataclass(slots=True)
class SlottedLayer:
    weight: Any

    def __call__(self, x):
        return self.weight * x


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class WithStatic:
    leaf: Any
    static: Any = dataclasses.field(metadata={"static": True})


HOLDERS = {
    "object": Layer,
    "nested object": lambda w: Layer({"layers": [Layer(w)]}),
    "slots": SlottedLayer,
    "partial": lambda w: functools.partial(jnp.dot, w),
    "keyword": lambda w: functools.partial(jnp.dot, b=w),
    "closure": lambda w: lambda x: w * x,
    "default": lambda w: lambda x, w=w: w * x,
    "method": lambda w: Layer(w).__call__,
    "array's method": lambda w: w.dot,
    "jitted": lambda w: jax.jit(lambda x: w * x),
}


@pytest.mark.parametrize("ones", [np.ones, jnp.ones])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_callable_with_weights_is_refused_by_name(path, holder, ones):
    with pytest.raises(TypeError, match=r"'model.head' is a \w+ that holds arrays"):
        checkpoint.save(path, {"model": {"head": HOLDERS[holder](ones(2))}})
    assert not path.exists()


def test_a_torch_module_is_refused_if_it_has_weights(path):
    torch = pytest.importorskip("torch")
    checkpoint.save(path, {"head": torch.nn.ReLU()})
    with pytest.raises(TypeError, match="'head' is a Sequential that holds arrays"):
        checkpoint.save(path, {"head": torch.nn.Sequential(torch.nn.Linear(1, 1))})


def test_a_template_does_not_keep_such_weights_silently(path):
    checkpoint.save(path, {"head": jax.nn.relu})  # What the first release wrote for any callable.
    with pytest.raises(ValueError, match="'head': expected the arrays inside a Layer"):
        checkpoint.load(path, {"head": Layer(np.ones(2))})


def test_functions_without_arrays_come_from_the_template(path):
    functions = [value for value in vars(jax.nn).values() if callable(value)]
    functions += [jnp.tanh, jnp.add, np.tanh, len, jnp.float32, Layer(2.0), lambda x: x]
    functions += [functools.partial(jax.nn.gelu, approximate=False), optim.adamw(0.1)]
    functions += [schedules.warmup_cosine(0.1, 2, 6)]
    jax.nn.relu(jax.nn.silu(jnp.ones(2)))  # Their caches now hold compiled code.
    checkpoint.save(path, functions)
    assert jax.tree.leaves(checkpoint.load(path, functions)) == jax.tree.leaves(functions)


@pytest.mark.parametrize("static", [np.ones(2), (1, np.ones(2)), Layer(np.ones(2))])
def test_an_array_in_a_static_field_is_refused(path, static):
    with pytest.raises(TypeError, match="the WithStatic at model has an array in a static field"):
        checkpoint.save(path, {"model": WithStatic(1, static)})


def test_a_static_function_with_arrays_is_refused(path):
    with pytest.raises(TypeError, match="static function that holds arrays"):
        checkpoint.save(path, WithStatic(1, functools.partial(jnp.dot, np.ones(2))))


def test_a_flax_train_state_saves_without_a_word(path):
    linen = pytest.importorskip("flax.linen")
    train_state = pytest.importorskip("flax.training.train_state")
    table = jnp.array([0.1, 0.01])
    state = train_state.TrainState.create(
        apply_fn=linen.Dense(2).apply, params={"w": table}, tx=optim.adam(lambda i: table[i])
    )
    checkpoint.save(path, [state, WithStatic(1, jax.sharding.Mesh(jax.devices(), ("x",)))])
    assert_same(checkpoint.load_partial(path, [state])[0], [state])


def test_a_flax_model_with_constants_is_saved_as_the_error_says(path):
    train_state = pytest.importorskip("flax.training.train_state")
    state = train_state.TrainState.create(
        apply_fn=Layer(np.ones(2)).__call__, params={"w": jnp.ones(2)}, tx=optim.sgd(0.1)
    )
    with pytest.raises(TypeError, match=r"state.replace\(apply_fn=None\)"):
        checkpoint.save(path, state)
    checkpoint.save(path, state.replace(apply_fn=None))
    assert_same(checkpoint.load(path, state), state)


class CallableText(str):
    def __call__(self):
        return self


@pytest.mark.parametrize(
    "leaf", [np.ma.array([1, 2], mask=[0, 1]), enum.IntEnum("Mode", "a").a, CallableText("a")]
)
def test_a_subclass_with_more_than_its_value_is_refused(path, leaf):
    with pytest.raises(TypeError, match=f"'a' is a {type(leaf).__name__}"):
        checkpoint.save(path, {"a": leaf})


def test_json_keys_that_would_collide_are_refused(path):
    with pytest.raises(ValueError, match="both be written as '1'"):
        checkpoint.write_json(path, {1: "a", "1": "b"})


def nested(depth):
    return functools.reduce(lambda t, _: {"a": t}, range(depth), 1)


def test_a_tree_that_is_too_deep_is_refused_and_later_saves_work(path):
    endless = []
    endless.append(endless)
    for t in (nested(MAX_DEPTH + 1), nested(600), nested(2000), endless):
        for call in (checkpoint.save, checkpoint.load, checkpoint.load_partial):
            with pytest.raises(ValueError, match="more than 200 levels deep"):
                call(path, t)
    t = nested(MAX_DEPTH)
    checkpoint.save(path, t)
    assert checkpoint.load(path) == checkpoint.load_partial(path, t)[0] == t


def params_of(names):
    return {name: jnp.ones(2) for name in names}


def with_counts(state, counts):
    return state._replace(step=jnp.array(counts, state.step.dtype))


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize(
    ("params", "counts"),
    [
        (params_of("abc"), [0, 5, 7]),
        (params_of("cd"), [7, 9]),
        (params_of("bcde"), [5, 7, 9, 0]),
        ({**params_of("bd"), "c": jnp.ones(3)}, [5, 0, 9]),
    ],
)
def test_a_partial_load_gives_each_leaf_its_own_count(path, params, counts, abstract):
    adam = optim.adam(0.1)
    checkpoint.save(path, {"opt": with_counts(adam.init(params_of("bcd")), [5, 7, 9])})
    like = jax.eval_shape(adam.init, params) if abstract else adam.init(params)
    loaded, left_out = checkpoint.load_partial(path, {"opt": like})
    assert_same(loaded["opt"].step, jnp.array(counts, like.step.dtype))
    assert left_out
    assert "opt.step" not in left_out.mismatched


def test_a_partial_load_pairs_what_an_open_window_has_seen(path):
    optimizer = optim.accumulate(optim.adam(0.1), 4)
    state = optimizer.init(params_of("bc"))
    inner = with_counts(state.inner, [5, 7])
    checkpoint.save(path, state._replace(has_grad=jnp.array([True, False]), inner=inner))
    loaded, _ = checkpoint.load_partial(path, optimizer.init(params_of("ab")))
    assert loaded.has_grad.tolist() == [False, True]
    assert loaded.inner.step.tolist() == [0, 5]


@pytest.mark.parametrize("names", ["ab", "b", "abc", "bcd"])
def test_a_partial_load_keeps_the_gradients_in_a_trainer_s_window(path, names):
    trainer = make_trainer(lambda params, batch: 0.0, optim.sgd(1.0), accumulate=2)
    state = trainer.init({"b": jnp.zeros(()), "c": jnp.zeros(())})
    state, _ = trainer.apply_gradients(state, {"b": jnp.ones(()), "c": None})
    checkpoint.save(path, state)
    like = trainer.init({name: jnp.zeros(()) for name in names})
    loaded, _ = checkpoint.load_partial(path, like)
    assert loaded.window.has_grad.tolist() == [name == "b" for name in names]
    if names == "ab":
        assert trainer.flush(loaded).params == {"a": 0, "b": -1}


@pytest.mark.parametrize(("names", "counts"), [("bc", [5, 7]), ("ab", [0, 0])])
def test_counts_without_slots_are_reported_if_the_leaves_differ(path, names, counts):
    sgd = optim.sgd(0.1)
    checkpoint.save(path, (params_of("bc"), with_counts(sgd.init(params_of("bc")), [5, 7])))
    like = params_of(names), sgd.init(params_of(names))
    loaded, left_out = checkpoint.load_partial(path, like)
    assert loaded[1].step.tolist() == counts
    assert ("1.step" in left_out.mismatched) == (names == "ab")
