"""What `take_over` cannot translate is asked about, and `verify` finds it if ignored."""

import copy

import jax
import pytest

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

from functrain import interop, models, take_over
from parity_tests.helpers import programs, recipes
from parity_tests.helpers.recipes import Recipe
from parity_tests.take_over.test_programs import QUIET, Script

RECIPE = Recipe("trainer", clip=1.0)


def to_ignore(*arguments, **keywords):
    with pytest.raises(interop.MissingFacts) as error:
        take_over(*arguments, **keywords)
    assert error.value.questions.keys() == {"ignore"}
    return eval(error.value.questions["ignore"].likely)


class Clamping(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.k.weight.data[0, 0] = 0


class Decaying(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        kwargs["optimizer"].param_groups[0]["weight_decay"] = 0.1 * (1 + state.global_step)


class Logging(transformers.TrainerCallback):
    def __init__(self, path):
        self.path, self.steps = path, []

    def on_step_end(self, args, state, control, model=None, **kwargs):
        self.steps.append(state.global_step)
        self.save(model.state_dict())
        control.should_save = True

    def save(self, weights):
        torch.save(weights, self.path)


@pytest.mark.parametrize(
    ("callback", "where"),
    [(Clamping, (1, "weights", "k.weight")), (Decaying, (1, "hyperparameters", "head.weight"))],
)
def test_a_callback_that_changes_the_run(tmp_path, callback, where):
    program = recipes.new_trainer(RECIPE, tmp_path)
    program.add_callback(callback), program.add_callback(logging := Logging(tmp_path / "w.pt"))
    before = copy.deepcopy(program.model.state_dict()), torch.get_rng_state()
    assert to_ignore(program) == [callback.__name__]
    report = take_over(program, ignore=[callback.__name__], check=False).verify()
    assert (report.step, report.quantity, report.name) == where
    assert ("weight_decay is 0.2 there" if callback is Decaying else "outside its") in report.cause
    torch.testing.assert_close(
        (program.model.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0
    )
    assert (program.optimizer, program.state.global_step, logging.steps) == (None, 0, [])
    assert list(tmp_path.iterdir()) == []


def test_a_callback_that_reaches_the_model_through_a_closure(tmp_path):
    program = recipes.new_trainer(RECIPE, tmp_path)

    def halve():
        program.model.head.weight.data *= 0.5

    class Indirect(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            halve()

    program.add_callback(Indirect)
    assert to_ignore(program) == ["Indirect"]


def test_an_overridden_training_step(tmp_path):
    class Twice(transformers.Trainer):
        def training_step(self, *arguments):
            super().training_step(*arguments)
            return super().training_step(*arguments)

    program = recipes.new_trainer(RECIPE, tmp_path)
    program.__class__ = Twice
    assert to_ignore(program) == ["training_step"]
    assert not take_over(program, ignore=["training_step"], check=False).verify()


def test_a_loss_that_reads_the_step_is_refused(tmp_path):
    class Annealing(transformers.Trainer):
        def compute_loss(self, *arguments, **keywords):
            return super().compute_loss(*arguments, **keywords) * (1 + self.state.global_step)

    class ByEpoch(programs.Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + self.current_epoch)

    class ByIndex(programs.Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 if batch_idx % 2 else 0.5)

    program = recipes.new_trainer(RECIPE, tmp_path)
    program.__class__ = Annealing
    with pytest.raises(TypeError, match=r"state.global_step, which changes as the run goes on"):
        take_over(program)
    for module, name in ((ByEpoch(), "current_epoch"), (ByIndex(), "batch_idx")):
        with pytest.raises(TypeError, match=f"{name}, which changes as the run goes on"):
            take_over(lightning.Trainer(max_epochs=1), module=module, loader=programs.images())


def test_lightning_s_hooks_and_callbacks(tmp_path):
    class Hooked(programs.Classifier):
        def on_train_epoch_end(self):
            self.log("epoch", self.current_epoch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.net[4].bias.data.clamp_(-0.01, 0.01)

    stock = lightning.pytorch.callbacks
    callbacks = [stock.EarlyStopping("loss"), stock.StochasticWeightAveraging(0.01), stock.Timer()]
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, default_root_dir=tmp_path)
    parts = {"module": Hooked(), "loader": programs.images(), "check": False}
    assert to_ignore(trainer, **parts) == ["on_train_batch_end", "StochasticWeightAveraging"]
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **QUIET)
    report = take_over(trainer, ignore=["on_train_batch_end"], **parts).verify()
    assert (report.step, report.quantity, report.name) == (0, "weights", "net.4.bias")
    assert list(tmp_path.iterdir()) == []
    parts["module"].automatic_optimization = False
    with pytest.raises(ValueError, match="cannot take over manual optimization"):
        take_over(trainer, **parts)


def test_a_gradient_that_is_one_percent_off_shows():
    script = Script()
    run = script.take_over(scheduler_every=6)
    script.module[0].weight.register_hook(lambda grad: 1.01 * grad)
    report = run.verify()
    assert (report.step, report.quantity, report.name) == (0, "gradients", "0.weight")
    jax.jit(run.step, donate_argnums=0)(run.state, next(iter(run.batches(run.state))))
    with pytest.raises(ValueError, match="call verify before you train"):
        run.verify()


def test_a_loss_that_cannot_be_converted_is_named():
    def branching(module, batch):
        loss = programs.image_loss(module, batch)
        return loss if loss > 1 else 2 * loss

    script = Script()
    facts = {"max_grad_norm": None, "accumulate": None, "dtype": None, "epochs": 1}
    optimizer = torch.optim.SGD(script.module.parameters(), 0.1)
    with pytest.raises(models.ConversionError, match="loss if loss > 1"):
        take_over(script.module, loss=branching, loader=script.loader, optimizer=optimizer, **facts)
    with pytest.raises(TypeError, match=r"missing a required.*'loss'"):
        take_over(script.module, loader=script.loader, optimizer=optimizer, **facts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("bert", {"neftune_noise_alpha": 5}),
        ("llama", {"gradient_checkpointing": True, "bf16": True}),
    ],
)
def test_dropout_has_the_same_masks(tmp_path, name, arguments):
    model = programs.text_model(name, dropout=0.2)
    rows = programs.text_rows(name, range(3, 29) if name == "llama" else [6] * 26)
    program = programs.text_trainer(name, tmp_path, model, rows, **arguments)
    run = take_over(program, check=False)
    run.verify(updates=2).assert_ok()
    assert "forward" not in vars(model)
    assert not model.is_gradient_checkpointing
    assert not model.get_input_embeddings()._forward_hooks
