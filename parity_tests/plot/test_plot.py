import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pyplot = pytest.importorskip("matplotlib.pyplot")

from functrain import cli, make_trainer, optim, plot, precision, schedules
from functrain._torch_classes.schedulers import STEP_SCHEDULES
from functrain._torch_classes.sliders import sliders_in, with_numbers
from functrain.plot._counterpart import has_torch_class, torch_scheduler


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def example(name, **positions):
    return with_numbers(STEP_SCHEDULES[name].example, positions)


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_any_kind_of_schedule_on_the_given_axes():
    ax = pyplot.subplots()[1]
    given = [schedules.step_lr(1.0, 2), optax.constant_schedule(0.5), lambda t: 1 if t < 2 else 3]
    assert plot.schedules(given, 4, log=True, ax=ax) is ax
    assert labels(ax)[:2] == ["step_lr(lr=1.0, step_size=2)", "constant_schedule"]
    expected = [[1, 1, 0.1, 0.1], [0.5] * 4, [1, 1, 3, 3]]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected, rtol=1e-6)
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_yscale()) == ("update", "rate", "log")


def test_an_optimizer_s_groups():
    opt = optim.groups({"head": ("w", optim.sgd(0.5))}, optim.adam(schedules.linear_warmup(1.0, 2)))
    ax = plot.schedules(optim.clipped(opt, 1.0), 2)
    assert labels(ax) == ["head", "default"]
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0.5, 0.5], [0.5, 1]]


def test_ten_million_steps_keep_a_short_warm_up_and_a_spike():
    warm = schedules.warmup_cosine(1.0, 10, 10**7)
    (line,) = plot.schedules(lambda t: warm(t) + 5 * (t == 7_654_321), 10**7).lines
    steps, rates = line.get_data()
    assert len(steps) < 10_000
    np.testing.assert_allclose(rates[:10], np.arange(1, 11) / 10, rtol=1e-6)
    assert steps[rates.argmax()] == 7_654_321


@pytest.mark.parametrize(
    "name", [name for name in STEP_SCHEDULES if has_torch_class(example(name))]
)
def test_the_explorer_s_torch_curves_lie_on_ours(name):
    pytest.importorskip("torch")
    scheduler = torch_scheduler(example(name, lr=0.5), 0.5)
    before = scheduler.optimizer.param_groups[0]["lr"], scheduler.get_last_lr()
    ax = plot.schedules(example(name, lr=0.5).build(), 1000, scheduler=scheduler)
    difference = ax.child_axes[0].lines[0].get_ydata()
    assert (len(difference), abs(difference).max() < 5e-7) == (1000, True)
    assert (scheduler.optimizer.param_groups[0]["lr"], scheduler.get_last_lr()) == before


def test_a_difference_from_torch_shows():
    pytest.importorskip("torch")
    ax = plot.schedules(lambda t: 1.0, 400, scheduler=torch_scheduler(example("step_lr"), 1.0))
    assert ax.child_axes[0].lines[0].get_ydata()[[299, 300]].tolist() == [0, 0.5]


def test_the_gallery_has_every_schedule():
    drawn = {labels(ax)[0] for ax in plot.gallery().flat if ax.lines}
    assert drawn == set(schedules.__all__) - {"Plateau", "reduce_lr_on_plateau", "update_plateau"}


@pytest.mark.parametrize("name", STEP_SCHEDULES)
def test_the_explorer_s_code_makes_the_curve_that_it_draws(name):
    sliders = sliders_in(STEP_SCHEDULES[name].example)
    moved = {key: slider.value - slider.step for key, slider in sliders.items()}
    call, steps = example(name, lr=0.5, **moved), np.arange(1000)
    assert call.source() != example(name, lr=0.5).source()
    copied = eval(call.source(), {"schedules": schedules})
    np.testing.assert_array_equal(copied(steps), call.build()(steps))


def test_a_run_from_a_list_or_from_scan():
    opt = optim.groups({"all": ("*", optim.sgd(0.1))})
    trainer = make_trainer(lambda w, x: w * x, opt, loss_scale=precision.DynamicScale(8.0))
    _, stacked = jax.lax.scan(trainer.step, trainer.init(jnp.ones(())), jnp.array([1, jnp.inf, 1]))
    for metrics in (stacked, [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(3)]):
        axes = plot.run(metrics)
        assert [ax.get_ylabel() for ax in axes] == ["loss", "rate", "gradient norm", "loss scale"]
        assert labels(axes[1]) == ["all", "skipped"]
        assert axes[3].lines[0].get_ydata().tolist() == [8, 8, 4]
        assert [segment[0, 0] for segment in axes[0].collections[0].get_segments()] == [1]


def test_the_shares_that_float16_loses_are_those_of_a_cast():
    grads = np.float32(10 ** np.random.default_rng(0).uniform(-14, 4, 5000))
    with np.errstate(over="ignore"):
        cast = (grads * 256).astype(np.float16)
    expected = f"float16: {(cast == 0).mean():.1%} become 0, {np.isinf(cast).mean():.1%} overflow"
    assert expected in labels(plot.gradient_range(grads, loss_scale=256))


def test_the_explorer_follows_its_controls():
    pytest.importorskip("ipywidgets")
    beside, code = plot.explorer().children
    (name, _, own, _, _, buttons), (image,) = (box.children for box in beside.children)
    name.value, pictures = "step_lr", [bytes(image.value)]
    buttons.children[0].click()
    own.children[0].value = 50
    assert code.value == "schedules.step_lr(0.001, step_size=50, gamma=0.5)"
    pictures.append(bytes(image.value))
    buttons.children[1].click()
    assert len({*pictures, bytes(image.value)}) == 3


def test_the_command(tmp_path, capsys):
    assert (
        cli.main(["schedule", "step_lr", "1", "2", "gamma=0.5", "--steps", "5", "--every", "2"])
        == 0
    )
    assert capsys.readouterr().out == "0\t1\n2\t0.5\n4\t0.25\n"
    file = tmp_path / "new" / "rate.png"
    assert (
        cli.main(
            [
                "schedule",
                "from_transformers",
                "cosine",
                "1",
                "5",
                "50",
                "--steps",
                "50",
                "--plot",
                str(file),
            ]
        )
        == 0
    )
    assert file.read_bytes().startswith(b"\x89PNG")
    assert cli.main(["schedule", "step_lr", "1", "--steps", "5"]) == 1
    assert "step_lr(lr, step_size, gamma): missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.schedules(0.1, 5), "schedules must be schedules"),
        (lambda: plot.schedules(optax.sgd(0.1), 5), "schedules must be schedules"),
        (lambda: plot.schedules(abs, 0), "steps must be at least 1"),
        (lambda: plot.run([]), "metrics is empty"),
        (lambda: plot.run({"accuracy": [1]}), "must have some of loss"),
        (lambda: plot.gradient_range(jnp.zeros(2)), "no element that is finite and not 0"),
        (lambda: plot.ema_memory(1.0), "decays must be above 0 and below 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_difference_s_label_is_inside_the_figure():
    pytest.importorskip("torch")
    call = example("step_lr")
    ax = plot.schedules(call.build(), 1000, scheduler=torch_scheduler(call, 1.0))
    ax.figure.draw_without_rendering()
    assert ax.child_axes[0].xaxis.label.get_window_extent().y0 >= 0
