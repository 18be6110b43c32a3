"""`compare_models`: its verdicts, its report, and that it leaves both models alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import equinox as eqx
from flax import nnx
from torch import nn

from functrain import precision
from functrain.parity import Report, compare_models, with_unbiased_variance
from parity_tests.helpers.ported_models.weights import arrays
from parity_tests.helpers.ported_models.wired import (
    BATCH,
    KEPT,
    LENGTH,
    WIDTH,
    Net,
    X,
    around,
    chain,
    compared,
    dense,
    layer_norm,
)


def tanh_gelu(x):
    return jax.nn.gelu(x, approximate=True)


@pytest.fixture(scope="module")
def wrong_gelu():
    return compared(chain(act=nn.GELU()), around(tanh_gelu))


def test_a_fault_has_its_module_line_errors_and_cause(wrong_gelu):
    report = wrong_gelu
    assert isinstance(report, Report)
    assert (report.ok, bool(report), report.name, report.quantity) == (
        False,
        False,
        "act",
        "activations",
    )
    assert report.line == (__file__, tanh_gelu.__code__.co_firstlineno + 1)
    assert report.error_before < 1e-6 < report.tolerance < report.error_after < 1e-3
    assert "tanh" in report.cause
    assert f"{__file__}:{report.line.number}" in str(report)
    with pytest.raises(AssertionError, match="The models part in 'act'"):
        report.assert_ok()


def test_the_table_the_notebook_form_and_the_plot(wrong_gelu):
    rows = wrong_gelu.table().splitlines()[1:]
    assert [row[1:].split()[0] for row in rows] == ["(model)", "a", "act", "b"]
    assert [row[0] for row in rows] == [" ", " ", ">", " "]
    assert "<b>The models part in &#x27;act&#x27; (GELU).</b>" in wrong_gelu._repr_html_()
    figure = pytest.importorskip("matplotlib.figure").Figure()
    lines = {own.get_label(): own for own in wrong_gelu.plot(figure.subplots()).lines}
    assert lines["values that differ"].get_ydata()[0] == wrong_gelu.error_after
    assert lines["first difference: act"].get_xdata()[0] == 2


def test_the_plot_keeps_names_as_text_and_shows_what_has_no_error(wrong_gelu):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    first, a, act, b = wrong_gelu.layers
    name = r"$\frac$"
    layers = first, a._replace(error=None), act._replace(name=name), b._replace(error=np.nan)
    ax = dataclasses.replace(wrong_gelu, name=name, layers=layers).plot(figure.subplots())
    figure.draw_without_rendering()
    assert name in [label.get_text() for label in ax.get_xticklabels()]
    lines = {own.get_label(): own for own in ax.lines}
    assert list(lines["no JAX value is near"].get_xdata()) == [1, 3]


def test_agreement_says_what_was_compared_and_what_could_have_been_seen():
    model = Net(lambda m, x: {"y": m.b(m.a(x)), "extra": m.c(x).sum()})
    unchecked = compared(model, around(lambda x: x))
    assert (unchecked.quantity, unchecked.name) == ("weights", "c")
    assert "no floating output that JAX returns depends on 'c.weight'" in unchecked.cause
    compared(model, around(lambda x: x), ignore="extra").assert_ok()
    report = compared(model, around(lambda x: x), ignore="c.*")
    assert (report.ok, report.name, report.cause) == (True, None, None)
    text = str(report)
    assert "changes an output by 1e-05, or a gradient by 1e-04" in text
    assert "1 of torch's 2 outputs" in text
    assert "Not compared: torch's outputs 'extra'" in text
    assert "Not compared, as ignore= says: 'c.weight', 'c.bias'" in text


def in_while(function, x):
    return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, function(s[1])), (0, x))[1]


def in_custom_vjp(function, x):
    wrapped = jax.custom_vjp(lambda x: function(x))
    wrapped.defvjp(lambda x: (function(x), x), lambda x, g: jax.vjp(function, x)[1](g))
    return wrapped(x)


def in_custom_jvp(function, x):
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped(x)


WRAPPERS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "cond": lambda f, x: jax.lax.cond(x[0, 0, 0] > 99, jnp.zeros_like, f, x),
    "scan": lambda f, x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "map": jax.lax.map,
    "while": in_while,
    "custom_vjp": in_custom_vjp,
    "custom_jvp": in_custom_jvp,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_sees_inside(wrapper):
    model = chain(act=nn.Tanh())
    w = arrays(model)

    def port(activation):
        return functools.partial(WRAPPERS[wrapper], functools.partial(around(activation), w))

    report = compare_models(model, (torch.tensor(X),), port(tanh_gelu), (X,))
    assert (report.name, report.line.code) == ("act", "return jax.nn.gelu(x, approximate=True)")
    if not wrapper.startswith("custom"):  # these do not differentiate what they close over
        compare_models(model, (torch.tensor(X),), port(jnp.tanh), (X,)).assert_ok()


def test_the_line_is_that_of_this_call_though_jax_caches_its_traces():
    jax.make_jaxpr(jax.nn.silu)(X)

    def port(w, x):
        hidden = jax.nn.silu(dense(w, "a", x))
        return dense(w, "b", hidden)

    assert compared(chain(act=nn.ReLU()), port).line.code.startswith("hidden = jax.nn.silu")


def test_a_module_called_twice_is_told_apart():
    model = Net(lambda m, x: m.act(m.b(m.act(m.a(x)))), act=nn.ReLU(inplace=True))
    report = compared(model, lambda w, x: tanh_gelu(around(jax.nn.relu)(w, x)))
    assert "'act' (ReLU, call 2)" in str(report)


def test_a_value_without_a_counterpart_is_no_fault():
    model = Net(lambda m, x: m.act(m.b(m.a(x))), act=nn.Tanh())

    def fused(activation, w, x):
        kernel = w["a.weight"].T @ w["b.weight"].T
        return activation(x @ kernel + dense(w, "b", w["a.bias"]))

    report = compared(model, functools.partial(fused, jnp.tanh))
    assert report.ok
    assert "no equal value: the output of 'a'" in str(report)
    assert compared(model, functools.partial(fused, tanh_gelu)).name == "act"


def test_a_value_that_every_layer_changes_on_purpose_is_not_blamed():
    layers = nn.Sequential(*(Net(lambda m, x: m.act(4 * m.a(x)), act=nn.Tanh()) for _ in range(2)))
    model = Net(lambda m, x: m.layers(x), layers=layers)

    def port(w, x):
        folded = {name: 4 * array for name, array in w.items()}
        return tanh_gelu(dense(folded, "layers.1.a", jnp.tanh(dense(folded, "layers.0.a", x))))

    assert compared(model, port).name == "layers.1.act"


def test_a_fault_in_one_of_two_branches_is_not_excused_by_the_other():
    model = Net(lambda m, x: m.act(m.a(x)) + m.b(x), act=nn.Tanh())
    assert (
        compared(model, lambda w, x: tanh_gelu(dense(w, "a", x)) + dense(w, "b", x)).name == "act"
    )


def test_an_extra_operation_between_modules_belongs_to_their_parent():
    report = compared(
        chain(inner=nn.Sequential(nn.Tanh(), nn.ReLU())),
        around(lambda x: jax.nn.relu(jnp.tanh(x) + 0.5)),
    )
    assert (report.name, report.cause) == (
        "inner",
        "'inner.1' is right, but JAX gives it another input",
    )


def test_nans_are_traced_to_their_origin_past_those_that_are_dropped():
    def dropped(x):
        return jnp.where(x > 0, jnp.sqrt(x), x)

    model = chain(act=nn.GELU())
    assert "NaN" not in str(compared(model, around(dropped)))
    report = compared(model, around(lambda x: jnp.log(dropped(x))))
    assert report.name == "act"
    assert f"NaN, which first appears in `log` at {__file__}" in str(report)


def test_a_missing_factor_is_named():
    report = compared(Net(lambda m, x: m.b(4 * m.a(x))), around(lambda x: x))
    assert (report.name, report.cause) == ("", "JAX's value is 0.25 times torch's")


def test_a_zero_initialised_layer_does_not_hide_a_fault():
    model = Net(lambda m, x: m.c(x + m.b(m.act(m.a(x)))), act=nn.Tanh())
    nn.init.zeros_(model.b.weight)
    nn.init.zeros_(model.b.bias)

    def port(activation):
        return lambda w, x: dense(w, "c", x + around(activation)(w, x))

    compared(model, port(jnp.tanh)).assert_ok()
    assert compared(model, port(jax.nn.relu)).name == "act"


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (lambda y, z: (z, y), "returns torch's output '0' as its output '1'"),
        (lambda y, z: (y, z.reshape(LENGTH, BATCH, WIDTH)), "another order"),
        (lambda y, z: (y, z.swapaxes(0, 1).reshape(z.shape)), "another order"),
        (lambda y, z: (y, z[:, 0]), "torch returns the shape (3, 6, 16)"),
        (lambda y, z: (y, z + np.where(X.max() == X, np.nan, 0)), "something else"),
    ],
)
def test_what_is_returned_must_be_torchs_in_torchs_order(returned, words):
    model = Net(lambda m, x: (m.a(x), m.b(x)))
    report = compared(model, lambda w, x: returned(dense(w, "a", x), dense(w, "b", x)))
    assert report.name == ""
    assert words in report.cause


def test_outputs_may_have_their_axes_in_another_order():
    report = compared(Net(lambda m, x: m.a(x)), lambda w, x: dense(w, "a", x).swapaxes(0, 1))
    assert report.ok
    assert "(6, 3, 16) in JAX and (3, 6, 16) in torch" in str(report)


def test_a_dataclass_of_outputs():
    output = dataclasses.make_dataclass("Output", ["loss", "logits"])
    model = Net(lambda m, x: output(None, m.a(x)))
    assert compared(model, lambda w, x: {"logits": dense(w, "a", x)}).ok
    assert compared(model, lambda w, x: {"logits": dense(w, "b", x)}).name == "a"


def test_masked_scores_may_differ_and_hide_nothing():
    hidden = X > 1
    model = Net(lambda m, x: m.a(x).masked_fill(torch.tensor(hidden), torch.finfo().min))
    assert compared(model, lambda w, x: jnp.where(hidden, -1e9, dense(w, "a", x))).ok
    assert not compared(model, lambda w, x: jnp.where(hidden, -1e9, 2 * dense(w, "a", x)))
    assert not compared(model, lambda w, x: dense(w, "a", x))


def test_padded_positions_may_differ_and_no_others():
    model = Net(lambda m, x, mask: m.b(m.a(x)))
    theirs = {"x": torch.tensor(X), "attention_mask": torch.tensor(KEPT).long()}

    def port(w, x, kept):
        return dense(w, "b", dense(w, "a", x) * kept[..., None])

    report = compare_models(model, theirs, port, {"w": arrays(model), "x": X, "kept": KEPT})
    assert report.ok
    assert "the positions that 'attention_mask' marks as padding" in str(report)
    shorter = np.roll(KEPT, 1, axis=0)
    assert not compare_models(model, theirs, port, (arrays(model), X, shorter))

    model, port = Net(lambda m, x: m.b(m.a(x))), functools.partial(port, kept=KEPT)
    assert not compared(model, port)
    assert compared(model, port, padding=~KEPT).ok


@pytest.mark.parametrize(
    ("ours", "words"),
    [(X + np.float32(0.1), "inputs differ"), (X.reshape(LENGTH, BATCH, WIDTH), "do not reshape")],
)
def test_different_inputs_are_named(ours, words):
    report = compared(chain(act=nn.Tanh()), around(jnp.tanh), ours=ours)
    assert (report.ok, report.quantity, report.name) == (False, "inputs", None)
    assert words in report.cause


def test_dropout_in_torch_is_named():
    report = compared(chain(drop=nn.Dropout(0.1)).train(), around(lambda x: x))
    assert report.name == "drop"
    assert "dropout is missing in JAX. If it is to be off, call torch_model.eval()" in report.cause


def test_dropout_in_jax_is_named_and_its_stream_is_not_advanced():
    dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    model = chain(drop=nn.Dropout(0.1))
    report = compared(model, lambda w, x: dense(w, "b", dropout(dense(w, "a", x))))
    assert report.name == "drop"
    assert "JAX draws random numbers, so dropout is on" in report.cause
    model = Net(lambda m, x: m.drop(m.a(x)), drop=nn.Dropout(0.1))
    assert compared(model, lambda w, x: dropout(dense(w, "a", x))).name == "drop"
    assert dropout.rngs.count[...] == 0


def normed(eps):
    return lambda w, x: dense(w, "b", layer_norm(w, dense(w, "a", x), eps))


def test_float64_finds_an_eps_below_the_noise_of_float32():
    model = chain(norm=nn.LayerNorm(WIDTH))
    assert compared(model, normed(1e-6), 100 * X, gradients=False).ok
    report = compared(model, normed(1e-6), 100 * X, float64=True)
    assert (report.name, report.cause) == ("norm", "eps is 1e-06 in JAX, and 1e-05 in torch")
    compared(model, normed(1e-5), 100 * X, float64=True).assert_ok()
    assert model.a.weight.dtype == torch.get_default_dtype() == torch.float32
    assert not jax.config.jax_enable_x64


def test_autocast_agrees_within_bfloat16_and_says_so():
    model = chain(act=nn.Tanh())
    report = compared(model, precision.autocast(around(jnp.tanh), jnp.bfloat16))
    assert report.ok, report
    assert report.tolerance > 1e-2
    assert "computes in bfloat16, which hides small faults" in str(report)
    with torch.autocast("cpu", torch.bfloat16):
        report = compared(model, precision.autocast(around(jax.nn.relu), jnp.bfloat16))
    assert (report.name, report.line.file) == ("act", dense.__code__.co_filename)


class Teacher(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.cut, self.fc = cut, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if self.cut == "no_grad":
            with torch.no_grad():
                return self.fc(x)
        return self.fc(x.detach() if self.cut == "detach" else x)


@pytest.mark.parametrize("cut", ["detach", "no_grad", None])
def test_a_stop_gradient_on_one_side_is_placed(cut):
    def wiring(m, x):
        hidden = m.a(x)
        return m.b(hidden) * m.teacher(hidden)

    def port(cut, w, x):
        hidden = dense(w, "a", x)
        student = dense(w, "b", hidden)
        target = dense(w, "teacher.fc", jax.lax.stop_gradient(hidden) if cut else hidden)
        return student * (jax.lax.stop_gradient(target) if cut == "no_grad" else target)

    model = Net(wiring, teacher=Teacher(cut))
    compared(model, functools.partial(port, cut)).assert_ok()
    wrong = functools.partial(port, None if cut else "detach")
    report = compared(model, wrong)
    assert report.quantity == "gradients"
    assert report.name == ("teacher" if cut else ""), report
    assert ("JAX has no stop_gradient" if cut else "JAX has a stop_gradient") in report.cause
    assert "the gradients, since gradients=False" in str(compared(model, wrong, gradients=False))


def test_a_wrong_custom_derivative_is_placed():
    tanh = jax.custom_vjp(lambda x: jnp.tanh(x))
    tanh.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g,))
    report = compared(chain(act=nn.Tanh()), around(tanh))
    assert (report.quantity, report.name) == ("gradients", "act")


def test_a_relu_that_falls_the_other_way_raises_no_alarm():
    model = chain(act=nn.ReLU())
    with torch.no_grad():
        model.a.bias[0] -= model.a(torch.tensor(X))[0, 0, 0] + 1e-7
    lift = np.zeros_like(X)
    lift[0, 0, 0] = 3e-7
    report = compared(model, around(lambda x: jax.nn.relu(x + lift)))
    assert report.ok, report
    assert max(layer.gradient_error or 0 for layer in report.layers) > 1e-3


def test_one_tensor_given_as_several_arguments():
    class Both(nn.Module):
        def forward(self, first, second):
            return first * second.tanh()

    model, x = Both(), torch.tensor(X)
    for theirs in ((x, x), (x, x.clone())):
        compare_models(model, theirs, lambda x: x * jnp.tanh(x), (X,)).assert_ok()
        compare_models(model, theirs, lambda a, b: a * jnp.tanh(b), (X, X)).assert_ok()


def test_a_bucket_on_its_edge_does_not_widen_the_tolerance():
    def wiring(m, x):
        buckets = (torch.full((WIDTH,), 0.75) * 0.5 * 8).long()
        return m.a(x) * buckets

    report = compared(Net(wiring), lambda w, x: dense(w, "a", x) * 3)
    assert report.ok
    assert report.tolerance < 1e-4


def test_a_model_that_jax_cannot_differentiate_says_so():
    def tanh(x):
        return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    assert "gradients, since JAX cannot" in compared(chain(act=nn.Tanh()), around(tanh)).cause
    compared(chain(act=nn.Tanh()), around(tanh), gradients=False).assert_ok()


def test_weights_that_only_jax_packs_have_their_gradients_compared():
    model = Net(lambda m, x: m.a(x) * m.b(x))
    w = arrays(model)
    kernel, bias = (np.concatenate([w[f"a.{own}"], w[f"b.{own}"]]) for own in ("weight", "bias"))

    def port(x):
        first, second = jnp.split(x @ kernel.T + bias, 2, -1)
        return first * second

    report = compare_models(model, (torch.tensor(X),), port, (X,))
    assert report.ok
    assert "the gradients of 4 of its 6 weights" in str(report)


def test_the_torch_model_and_its_inputs_are_left_as_they_were():
    def wiring(m, x):
        m.calls = getattr(m, "calls", 0) + 1
        m.a.weight.data.clamp_(-0.1, 0.1)
        return m.drop(m.norm(m.a(x.relu_())))

    model = Net(wiring, norm=nn.BatchNorm1d(LENGTH), drop=nn.Dropout()).train()
    x, before, parameters = torch.tensor(X), arrays(model), list(model.parameters())
    random_state = torch.get_rng_state()
    for options in ({}, {"float64": True}):
        compare_models(model, (x,), lambda x: x, (X,), **options)
    jax.tree.map(np.testing.assert_array_equal, arrays(model), before)
    np.testing.assert_array_equal(x, X)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert all(own.grad is None for own in parameters)
    assert not hasattr(model, "calls")
    assert not any(own._forward_hooks or own._forward_pre_hooks for own in model.modules())


def test_jax_modules_with_state_are_left_as_they_were():
    theirs, inputs = nn.BatchNorm1d(LENGTH), (torch.tensor(X),)
    ours = with_unbiased_variance(nnx.BatchNorm)(LENGTH, axis=1, momentum=0.9, rngs=nnx.Rngs(0))
    for port in (ours, ours.__call__, functools.partial(ours, use_running_average=False)):
        compare_models(theirs, inputs, port, (X,), gradients=False).assert_ok()
    assert not ours.mean[...].any()

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(LENGTH, "batch", mode="batch")
    port = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
    compare_models(theirs, inputs, port, (X, state), ignore="running_*").assert_ok()
    assert not np.any(state.get(norm.batch_counter))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"torch_model": torch.tanh}, TypeError, "must be a torch.nn.Module"),
        ({"torch_inputs": torch.tensor(X)}, TypeError, r"torch_inputs must be a tuple .* \(x,\)"),
        ({"jax_inputs": X}, TypeError, "jax_inputs must be a tuple"),
        ({"jax_inputs": (torch.tensor(X),)}, TypeError, "holds a torch tensor"),
        ({"jax_model": {}}, TypeError, "must be a function or a module"),
        ({"jax_model": lambda x: None}, ValueError, "jax_model returns no array"),
        ({"torch_inputs": (torch.tensor(X * np.nan),)}, ValueError, "only NaNs"),
        ({"padding": KEPT.astype(int)}, ValueError, "must be a boolean array"),
        ({"padding": KEPT[:2]}, ValueError, "fits none"),
        ({"ignore": ["bias"]}, ValueError, "ignore: 'bias' matches no"),
        ({"tolerance": 0}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments(changes, error, words):
    arguments = {"torch_model": nn.Tanh(), "torch_inputs": (torch.tensor(X),)}
    arguments |= {"jax_model": jnp.tanh, "jax_inputs": (X,)}
    with pytest.raises(error, match=words):
        compare_models(**arguments | changes)


def test_a_given_tolerance_counts():
    assert compared(chain(act=nn.GELU()), around(tanh_gelu), tolerance=1e-2).ok
