import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pyplot = pytest.importorskip("matplotlib.pyplot")

from functrain import cli, make_trainer, optim, plot, precision, schedules


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def step_lr_of_torch(lr=1.0):
    torch = pytest.importorskip("torch")
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], lr), 300, 0.5)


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


def test_a_difference_from_torch_shows_and_is_said():
    scheduler = step_lr_of_torch()
    ax = plot.schedules(lambda t: 1.0, 400, scheduler=scheduler)
    (below,) = ax.child_axes
    assert below.lines[0].get_ydata()[[299, 300]].tolist() == [0, 0.5]
    assert "The largest difference is 0.5, at step 300" in below.texts[0].get_text()
    assert (scheduler.last_epoch, scheduler.optimizer.param_groups[0]["lr"]) == (0, 1.0)
    ax.figure.draw_without_rendering()
    assert below.texts[0].get_window_extent().y0 >= 0


def test_a_chain_is_drawn_from_where_it_stands():
    first = step_lr_of_torch()
    chain = pytest.importorskip("torch").optim.lr_scheduler.ChainedScheduler([first])
    first.optimizer.step()
    chain.step()
    ax = plot.schedules(schedules.step_lr(1.0, 300, 0.5), 400, scheduler=chain)
    assert ax.child_axes[0].texts[0].get_text() == "Steps 1 to 399. The rates are equal."


def test_equal_flat_curves_lie_on_each_other():
    ax = plot.schedules(schedules.step_lr(1e-3, 300), 200, scheduler=step_lr_of_torch(1e-3))
    (below,) = ax.child_axes
    gap = abs(below.lines[0].get_ydata()).max()
    assert 0 < gap < 1e-4 * np.ptp(ax.get_ylim())
    assert gap < 0.01 * np.ptp(below.get_ylim())
    assert "float32's rounding" in below.texts[0].get_text()


LABELS = ["_hidden", r"$\frac$", "<b>", "", "from $1 to $2"]


def assert_shown_as_text(ax, expected):
    ax.figure.draw_without_rendering()
    texts = ax.get_legend().get_texts()
    assert [text.get_text() for text in texts if not text.get_parse_math()] == expected


def test_labels_stay_text():
    ax = pyplot.subplots()[1]
    ax.plot([1], label=r"$\eta$")
    plot.schedules(dict.fromkeys(LABELS[:2], abs), 3, ax=ax)
    plot.schedules(dict.fromkeys(LABELS[2:], abs), 3, ax=ax)
    assert_shown_as_text(ax, LABELS)
    assert labels(ax) == [r"$\eta$", *LABELS]  # the user's own formula stays one
    (ax,) = plot.run({"lr": {label: [1.0, 2.0] for label in LABELS}})
    assert_shown_as_text(ax, LABELS)


def test_the_gallery_has_every_schedule():
    drawn = {labels(ax)[0] for ax in plot.gallery().flat if ax.lines}
    assert drawn == set(schedules.__all__) - {"Plateau", "reduce_lr_on_plateau", "update_plateau"}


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


@pytest.mark.parametrize(
    ("grads", "float16", "bfloat16"),
    [
        ([1, np.inf, -np.inf, np.nan], "50.0%", "50.0%"),
        ([np.inf], "100.0%", "100.0%"),
        ([65519, 65520], "50.0%", "0.0%"),  # the first rounds down to 65504
        ([1e300, 1], "50.0%", "50.0%"),
        ([1] * 9999 + [np.inf], "1 of 10,000", "1 of 10,000"),
    ],
)
def test_overflows_are_counted(grads, float16, bfloat16):
    ax = plot.gradient_range(np.array(grads, np.float64))
    assert labels(ax)[1:] == [
        f"float16: 0.0% become 0, {float16} overflow",
        f"bfloat16: 0.0% become 0, {bfloat16} overflow",
    ]


def test_gradients_that_cannot_be_drawn_are_counted():
    ax = plot.gradient_range(jnp.array([1, np.inf, np.nan, np.nan], jnp.bfloat16))
    assert labels(ax)[0] == "gradients times 1, with 1 inf and 2 NaN not drawn"


@pytest.mark.parametrize("steps", [10, 1_000_000])
def test_a_loss_that_is_not_finite_is_marked(steps):
    losses = np.ones(steps)
    losses[[steps // 2, steps - 1]] = np.nan, np.inf
    (ax,) = plot.run({"loss": losses})
    assert ax.lines[1].get_xdata().tolist() == [steps // 2, steps - 1]
    assert labels(ax)[1] == f"2 NaN or inf,\nfirst at step {steps // 2:,}"


def test_a_run_shows_its_only_finite_loss_and_a_loss_of_0():
    (ax,) = plot.run({"loss": [0.0, np.nan, np.nan]})
    assert ax.lines[0].get_markevery().tolist() == [True, False, False]
    assert (ax.get_yscale(), ax.get_xlim()[1] >= 2) == ("linear", True)


@pytest.mark.parametrize("kind", [list, np.array, jnp.array])
def test_decays_in_a_list_or_an_array(kind):
    assert labels(plot.ema_memory(kind([0.9, 0.99]))) == [
        "decay 0.9: half in 7 updates",
        "decay 0.99: half in 69 updates",
    ]


def test_the_command_reads_typed_numbers_or_refuses_them(capsys):
    lengths = ["--steps", "6e5", "--every", "300,000"]
    assert cli.main(["schedule", "multi_step_lr", "1", "[100,200]", *lengths]) == 0
    assert capsys.readouterr().out == "0\t1\n300000\t0.01\n"
    assert cli.main(["schedule", "multi_step_lr", "1", "2,000", *lengths]) == 1
    assert "may mark thousands or the next number" in capsys.readouterr().err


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
        (lambda: plot.run({"loss": np.ones((3, 2))}), "one number for each step"),
        (lambda: plot.ema_memory([]), "decays is empty"),
        (lambda: plot.ema_memory(1.0), "decays must be above 0 and below 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
