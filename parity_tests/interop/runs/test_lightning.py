"""Lightning's checkpoints, with one optimizer or two."""

import pytest

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")

from functrain import interop
from parity_tests.helpers.tiny_run import (
    BATCHES,
    PLAIN,
    Net,
    advanced,
    asked,
    assert_at_step,
    assert_same_end,
    like,
    loss_fn,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests)"),
]
schedulers = torch.optim.lr_scheduler
PER_EPOCH = 6


class Module(lightning.LightningModule):
    def __init__(self, interval="epoch"):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net()

    def training_step(self, batch, index):
        # By Lightning's own counters, so that a wrong one shows in the weights.
        return self.net(BATCHES[self.current_epoch * PER_EPOCH + index])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        if self.hparams.interval is None:
            return optimizer
        scheduler = schedulers.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": self.hparams.interval}]


class TwoOptimizers(Module):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        body = torch.optim.SGD([*self.net.q.parameters(), *self.net.k.parameters()], 0.05, 0.9)
        head = torch.optim.RMSprop(self.net.head.parameters(), 0.01)
        return [body, head], [schedulers.StepLR(head, 5, 0.5)]


def fit(module, folder, resume=None, callbacks=(), **options):
    every_step = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    every_epoch = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=4,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[every_step, every_epoch, *callbacks],
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(PER_EPOCH)), ckpt_path=resume)
    return module.net.state_dict(), trainer.global_step


@pytest.mark.parametrize(
    ("module", "options", "name", "first", "last"),
    [
        (Module, {}, "epoch=0", 6, 18),
        (Module, {"accumulate_grad_batches": 2}, "step=4", 8, 14),
        (lambda: Module("step"), {"gradient_clip_val": 0.5}, "step=6", 6, 12),
        (lambda: Module(None), {}, "step=9", 9, 18),
        (TwoOptimizers, {}, "epoch=1", 12, 18),
    ],
    ids=["epochs", "accumulating, in mid-epoch", "steps", "no scheduler", "two optimizers"],
)
def test_there_and_back(tmp_path, module, options, name, first, last):
    end, steps = fit(module(), tmp_path, **options)
    original, back = tmp_path / f"{name}.ckpt", tmp_path / "back.ckpt"
    facts = {"max_grad_norm": options.get("gradient_clip_val"), "dtype": None}
    facts |= {"schedule": None, "together": True}
    trainer, state = interop.import_run(original, loss_fn, like(), {"net": ""}, **facts)
    interop.export_run(back, trainer, advanced(trainer, state, BATCHES[first:last]), original)
    assert_at_step(back, last // options.get("accumulate_grad_batches", 1))
    resumed, resumed_steps = fit(module(), tmp_path / "resumed", back, **options)
    assert resumed_steps == steps
    assert_same_end(end, resumed)


def test_weight_averaging(tmp_path):
    def averaging():
        return [lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.8)]

    end, _ = fit(Module(), tmp_path, callbacks=averaging())  # it ends with the average as weights
    original, back = tmp_path / "epoch=0.ckpt", tmp_path / "back.ckpt"
    with pytest.raises(ValueError, match="Pass ema_decay="):
        interop.import_run(original, loss_fn, like(), {"net": ""}, **PLAIN)
    trainer, state = interop.import_run(
        original, loss_fn, like(), {"net": ""}, ema_decay=0.8, **PLAIN
    )
    interop.export_run(back, trainer, advanced(trainer, state, BATCHES[6:18]), original)
    assert_same_end(end, fit(Module(), tmp_path / "resumed", back, averaging())[0])
    saved = torch.load(back, weights_only=False)
    assert saved["averaging_state"]["n_averaged"] == 18
    assert saved["callbacks"]["EMAWeightAveraging"] == {"latest_update_step": 18}


def test_a_run_that_max_steps_has_stopped_in_mid_epoch(tmp_path):
    def fit_until(steps, resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(max_steps=steps, **quiet)
        trainer.fit(Module(), torch.utils.data.DataLoader(range(10)), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return tmp_path / f"{steps}.ckpt"

    stopped = fit_until(14)
    for path in (stopped, fit_until(30, stopped)):
        assert interop.read_schedules(path)[0].schedule.steps_per_epoch == 10
    # From mid-epoch, 20 batches in two and a bit epochs may be 10 and 10, or 8, 4 and 8.
    facts = {"max_grad_norm": None, "dtype": None}
    path = fit_until(23, stopped)
    assert asked(interop.trainer_source, path, **facts) == {"steps_per_epoch"}
    assert ", 10)" in interop.trainer_source(path, steps_per_epoch=10, **facts)


def test_a_group_that_finetuning_has_added(tmp_path):
    class Thaw(lightning.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net.q)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net.q, optimizer)

    class Finetuned(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.02)
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.5)]

    end, _ = fit(Finetuned(), tmp_path, callbacks=[Thaw()])
    path = tmp_path / "epoch=1.ckpt"
    run = interop.import_run(path, loss_fn, like(), {"net": ""}, max_grad_norm=None, dtype=None)
    params = advanced(*run, BATCHES[12:24]).params
    assert_same_end(end, interop.to_torch(interop.export_weights(params)))
