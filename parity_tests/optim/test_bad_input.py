import jax.numpy as jnp
import pytest

from functrain import optim

SGD, ADAM = optim.sgd(0.1), optim.adam(0.1)
PARAMS = {"enc": {"LayerNorm": {"scale": jnp.ones(3)}, "w": jnp.ones((2, 3))}}


def step(grads=PARAMS, state=None, opt=ADAM, **keywords):
    return opt.step(grads, opt.init(PARAMS) if state is None else state, PARAMS, **keywords)


def with_w(w):
    return {"enc": {**PARAMS["enc"], "w": w}}


CASES = [
    (lambda: optim.sgd(-0.1), "lr must be at least 0, got -0.1"),
    (lambda: optim.sgd(jnp.asarray(-0.5)), "lr must be at least 0, got -0.5"),
    (lambda: optim.sgd(float("nan")), "lr must be finite, got nan"),
    (lambda: optim.sgd(PARAMS), "lr must be a number"),
    (lambda: optim.sgd(jnp.ones(2)), r"lr must be a single number, got shape \(2,\)"),
    (lambda: optim.sgd(momentum=-1), "momentum .* -1"),
    (lambda: optim.sgd(nesterov=True), "nesterov needs a momentum"),
    (lambda: optim.sgd(momentum=0.9, dampening=0.1, nesterov=True), "dampening=0.1"),
    (lambda: optim.adam(betas=(1.0, 0.9)), r"betas\[0\] must be at least 0 and below 1, got 1.0"),
    (lambda: optim.adamw(betas=(0.9, -0.1)), r"betas\[1\] .* -0.1"),
    (lambda: optim.adamw(betas=0.9), "betas must be a pair, got 0.9"),
    (lambda: optim.hf_adamw(eps=-1), "eps .* -1"),
    (lambda: optim.adamw(weight_decay=-1), "weight_decay .* -1"),
    (lambda: optim.adamw(no_decay=3), "no_decay must be a glob"),
    (
        lambda: optim.adamw(no_decay="*.LayerNorm.weight").init(PARAMS),
        "no_decay: .*matches no leaf. Near names: enc.LayerNorm.scale",
    ),
    (lambda: optim.freeze(SGD, "dec.*", until=3).init(PARAMS), r"'dec\.\*' matches no leaf"),
    (lambda: optim.freeze(SGD, "*", until=-1), "until .* -1"),
    (lambda: optim.accumulate(SGD, 0), "every .* 0"),
    (lambda: optim.accumulate(SGD, 2.5), "every must be a whole number, got 2.5"),
    (lambda: optim.accumulate(SGD, 2, "max"), "reduce must be one of 'mean', 'sum', got 'max'"),
    (lambda: optim.accumulate(optim.sgd, 2), "opt must be a functrain optimizer"),
    (lambda: optim.clipped(SGD, -1), "max_norm .* -1"),
    (lambda: optim.groups({"a": SGD}), r"groups\['a'\] must be \(selector, optimizer\)"),
    (lambda: optim.groups({"default": ("*", SGD)}, SGD), "named 'default'"),
    (
        lambda: optim.groups({"a": ("*.w", SGD), "b": ("enc.*", SGD)}).init(PARAMS),
        "'enc.w' is in both 'a' and 'b'",
    ),
    (
        lambda: optim.groups({"a": ("*.w", SGD)}).init(PARAMS),
        "no default:\n  'enc.LayerNorm.scale'",
    ),
    (lambda: ADAM.init({"z": jnp.ones(2, jnp.complex64)}), "'z' is complex"),
    (lambda: step(with_w(jnp.ones((2, 3), jnp.complex64))), "'enc.w' is complex"),
    (lambda: step(with_w(jnp.ones(3))), r"'enc.w': expected shape \(2, 3\), found shape \(3,\)"),
    (lambda: step({"enc": {"w": None}}), "'enc.LayerNorm.scale': expected .* found no such leaf"),
    (lambda: step({**PARAMS, "extra": 1.0}), "'extra': expected no such leaf"),
    (lambda: step(state=PARAMS), "expected AdamState, found dict"),
    (lambda: step(state=ADAM.init(PARAMS), opt=optim.accumulate(ADAM, 2)), "AccumulateState"),
    (
        lambda: step(state=ADAM.init(with_w(jnp.ones(3)))),
        r"exp_avg of 'enc.w': expected \(2, 3\), found \(3,\)",
    ),
    (lambda: step(state=SGD.init(PARAMS), opt=optim.sgd(momentum=0.9)), "momentum_buffer of"),
    (lambda: step(active={"enc": {"w": True}}), "'enc.LayerNorm.scale': expected a bool"),
    (lambda: step(active={"enc": True, "dec": True}), "'dec': expected no such leaf"),
    (lambda: step(active=jnp.ones(2, bool)), "active must hold single bools"),
    (lambda: ADAM.update(PARAMS, ADAM.init(PARAMS)), "update needs params"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
def test_error_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
