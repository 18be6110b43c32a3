"""A program goes on in JAX from mid-epoch, ends where an unbroken run does, and can go back."""

import copy

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

from functrain import checkpoint, devices, take_over
from parity_tests.helpers import programs
from parity_tests.helpers.programs import distance, text_model, text_trainer, trained
from parity_tests.helpers.tiny_run import asked

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.mark.slow_unless("name", {"llama"})
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_trainer_with_shuffling_unequal_rows_and_accumulation(tmp_path, name):
    start, unbroken = text_model(name).state_dict(), text_trainer(name, tmp_path)
    unbroken.train()
    end = unbroken.model.state_dict()
    program = text_trainer(name, tmp_path / "unused")
    run = take_over(program, tmp_path / "checkpoint-2", check=False)
    assert run.state.params.keys() == dict(program.model.named_parameters()).keys()
    assert len(run.batches(run.state)) == 21 - 4
    report = run.verify()
    report.assert_ok()
    assert {"batch", "loss", "gradients", "rate", "weights"} <= set(report.compared)

    state = trained(run, until=7)
    run.export(tmp_path / "back", state)
    state = trained(run, state)
    assert (state.step, len(run.batches(state))) == (12, 0)
    assert distance(end, state.params, start) < 1e-4
    assert all(torch.equal(start[key], one) for key, one in program.model.state_dict().items())
    program.train(str(tmp_path / "back"))
    assert distance(end, program.model.state_dict(), start) < 1e-4


@pytest.mark.slow
def test_adapters_with_label_smoothing_from_the_start(tmp_path):
    peft = pytest.importorskip("peft")

    def program(folder):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(text_model("llama"), config)
        return text_trainer("llama", folder, model, label_smoothing_factor=0.1, num_train_epochs=2)

    unbroken, resumed = program(tmp_path), program(tmp_path / "resumed")
    start = copy.deepcopy(unbroken.model.state_dict())
    unbroken.train()
    end = unbroken.model.state_dict()
    run = take_over(resumed)
    run.verify().assert_ok()
    run.export(tmp_path / "back", trained(run, until=3))
    later = take_over(resumed, tmp_path / "back", check=False)
    later.to_torch(trained(later))
    assert distance(end, resumed.model.state_dict(), start) < 1e-4
    resumed.train(str(tmp_path / "back"))
    assert distance(end, resumed.model.state_dict(), start) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("from_start", [False, True])
def test_lightning_with_batch_norm_and_clipping(tmp_path, from_start):
    def trainer():
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        options = {"max_epochs": 3, "gradient_clip_val": 0.5, "accumulate_grad_batches": 4}
        return lightning.Trainer(callbacks=[saver], **options, **QUIET)

    unbroken, start = programs.Classifier(), programs.Classifier().state_dict()
    trainer().fit(unbroken, programs.images(shuffle=from_start))
    end, module = unbroken.state_dict(), programs.Classifier()
    path = None if from_start else tmp_path / "step=1.ckpt"
    run = take_over(trainer(), path, module=module, loader=programs.images(shuffle=from_start))
    run.verify().assert_ok()
    batch = next(iter(run.batches(run.state)))
    assert run.step(run.state, batch)[1]["largest"] == batch[0].max()

    state = trained(run, until=4)
    run.export(tmp_path / "back.ckpt", state)
    state = trained(run, state)
    assert distance(end, state.params, start) < 1e-4
    for name, buffer in state.buffers.items():
        np.testing.assert_allclose(buffer, end[name], rtol=1e-4, atol=1e-6)
    x, y = next(iter(programs.images()))
    expected = programs.image_loss(unbroken.net.eval(), (x, y)).item()
    assert float(run.evaluate(state, [x, y])) == pytest.approx(expected, rel=1e-4)

    loader = programs.images(shuffle=from_start)
    for _ in range(2):  # Lightning does not save a loader's generator
        list(loader)
    trainer().fit(module, loader, ckpt_path=tmp_path / "back.ckpt")
    assert distance(end, module.state_dict(), start) < 1e-4


class Script:
    """Three epochs of six batches, with a scheduler that counts epochs."""

    def __init__(self):
        self.module, self.loader = programs.conv_net(), programs.images()
        self.optimizer = torch.optim.AdamW(self.module.parameters(), 0.02, eps=1e-4)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.parts = {
            "model": self.module,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }

    def train(self, first=0, last=18):
        for epoch in range(3):
            for step, batch in enumerate(self.loader, 6 * epoch):
                if step == last:
                    return self
                if step >= first:
                    self.optimizer.zero_grad()
                    programs.image_loss(self.module, batch).backward()
                    torch.nn.utils.clip_grad_norm_(self.module.parameters(), 0.5)
                    self.optimizer.step()
                    if step % 6 == 5:
                        self.scheduler.step()
        return self

    def take_over(self, *path, **keywords):
        parts = {"loader": self.loader, "optimizer": self.optimizer, "scheduler": self.scheduler}
        facts = {"max_grad_norm": 0.5, "accumulate": None, "dtype": None, "check": False}
        return take_over(
            self.module, *path, loss=programs.image_loss, epochs=3, **parts | facts | keywords
        )


@pytest.mark.parametrize("source", ["a file", "the live objects", "the start"])
def test_a_script(tmp_path, source):
    start, end = Script().module.state_dict(), Script().train().module.state_dict()
    stopped = Script().train(last=8)
    torch.save({key: part.state_dict() for key, part in stopped.parts.items()}, tmp_path / "a.pt")
    if source == "the start":
        assert asked(Script().take_over, dtype=...) == {"scheduler_every", "dtype"}
        run = Script().take_over(scheduler_every=6)
    else:
        run = Script().take_over(tmp_path / "a.pt") if source == "a file" else stopped.take_over()
    run.verify(updates=7).assert_ok()
    state = trained(run, until=13)
    run.export(tmp_path / "back.pt", state)
    assert distance(end, trained(run, state).params, start) < 1e-4
    resumed, back = Script(), torch.load(tmp_path / "back.pt")
    for key, part in resumed.parts.items():
        part.load_state_dict(back[key])
    assert distance(end, resumed.train(first=13).module.state_dict(), start) < 1e-4


def test_a_checkpoint_in_mid_window_on_a_mesh_needs_nothing_more(tmp_path):
    mesh = devices.make_mesh(devices=jax.devices("cpu")[:4])
    facts = {"accumulate": 4, "reduce": "mean", "scheduler_every": 2}
    alone, run = (Script().take_over(**facts, mesh=one) for one in (None, mesh))
    step, state = jax.jit(run.step), run.state
    assert not state.params["4.weight"].is_fully_replicated
    for batch, _ in zip(run.batches(state), range(9), strict=False):
        assert batch[0].is_fully_replicated == (len(batch[0]) == 2)
        state, _ = step(state, batch)
    checkpoint.save(tmp_path / "state", state)
    state = checkpoint.load(tmp_path / "state", run.state)
    assert (state.step, state.pending_calls, len(run.batches(state))) == (2, 3, 9)
    start = Script().module.state_dict()
    assert distance(trained(alone).params, trained(run, state).params, start) < 1e-5
