"""Drawn recipes, and the real libraries' loops that train a tiny model by them.

The model switches autocast off inside, so that a run in mixed precision can be compared to 1e-4
too. Its scaler is real, and skips the updates that meet one infinite batch.
"""

import argparse
import contextlib
import dataclasses
import logging
import math
import random

import accelerate
import jax.numpy as jnp
import lightning
import numpy as np
import timm.optim
import timm.scheduler
import timm.utils
import torch
import transformers

from functrain import ema, precision
from parity_tests.helpers.tiny_run import Net

LIBRARIES = ("trainer", "lightning", "accelerate", "timm")
EPOCHS, BATCH = 3, 4
schedulers = torch.optim.lr_scheduler
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

# An eps this large keeps a gradient's rounding error from deciding the size of a step.
OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, 0.02, eps=1e-4, weight_decay=0.1),
    "fused": lambda params: torch.optim.AdamW(params, 0.02, eps=1e-4, fused=True),
    "SGD": lambda params: torch.optim.SGD(params, 0.02, 0.9, weight_decay=0.01),
    "plain SGD": lambda params: torch.optim.SGD(params, 0.03),
    "RMSprop": lambda params: torch.optim.RMSprop(params, 0.005, eps=1e-3),
}
SCHEDULERS = {
    None: None,
    "step": lambda optimizer: schedulers.StepLR(optimizer, 2, 0.7),
    "exponential": lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9),
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 40),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    library: str
    rows: int = 40
    accumulate: int = 1
    clip: float | None = None
    dtype: str | None = None
    optimizer: str = "AdamW"
    scheduler: str | None = "exponential"
    by_epoch: bool = False
    frequency: int = 1
    average: bool = False
    loss: str = "mean"
    leaves_at: int = 3
    returns_at: int = 6

    @property
    def batches_per_epoch(self):
        return math.ceil(self.rows / BATCH)

    @property
    def steps_per_epoch(self):
        return math.ceil(self.batches_per_epoch / self.accumulate)

    @property
    def total_steps(self):
        return EPOCHS * self.steps_per_epoch

    def data(self):
        """About a third of the rows have no label, so batches weigh differently."""
        rng = np.random.default_rng(self.rows)
        x = rng.normal(size=(self.rows, 4)).astype(np.float32)
        labels = np.where(
            (rng.random(self.rows) < 0.4) & (np.arange(self.rows) % BATCH > 0), -100, 1
        )
        if self.dtype == "float16" and self.steps_per_epoch > 2:
            x[BATCH * self.accumulate] = np.inf
        return [
            {"x": torch.tensor(row), "labels": torch.tensor(label)}
            for row, label in zip(x, labels, strict=True)
        ]

    def loader(self):
        return torch.utils.data.DataLoader(self.data(), BATCH)

    def batches(self, first, last):
        """Those of the updates numbered `first` up to `last`."""
        epoch = [{key: x.numpy() for key, x in batch.items()} for batch in self.loader()]
        for step in range(first, last):
            start = step % self.steps_per_epoch * self.accumulate
            yield from epoch[start : start + self.accumulate]

    def truth(self):
        """What its user would answer to each question."""
        every = self.frequency * (self.steps_per_epoch if self.by_epoch else 1)
        reduce = {"reduce": "sum" if self.loss == "sum" else "mean"}
        if self.loss == "tokens":
            reduce = {"microbatch_weight": count_labels}
        answers = {
            "max_grad_norm": self.clip,
            "accumulate": self.accumulate,
            "dtype": self.dtype,
            "schedule": None,
            "batches_per_epoch": self.batches_per_epoch,
            "steps_per_epoch": self.steps_per_epoch,
            "scheduler_every": every,
            "step": self.leaves_at,
            "order": list(dict(Net().named_parameters())),
            "ema_decay": 0.8,
        }
        if self.library == "trainer":  # whose two groups are the weights and the biases
            answers["order"].sort(key=lambda name: name.endswith("bias"))
        if self.library == "accelerate":
            answers["ema_decay"] = ema.decay_schedule(0.9, warmup="ratio", start=1)
        truth = {keyword: {keyword: value} for keyword, value in answers.items()}
        # The question for an epoch's length says what else to pass.
        truth["steps_per_epoch"] |= {"step": self.leaves_at}
        if self.scheduler and (self.frequency > 1 or not self.by_epoch) and self.library != "timm":
            truth["steps_per_epoch"] |= {"scheduler_every": every}
        return truth | {"reduce": reduce}


def drawn(seed):
    draw, library = random.Random(seed), LIBRARIES[seed % len(LIBRARIES)]
    recipe = Recipe(
        library,
        rows=draw.randint(17, 44),
        accumulate=draw.choice([1, 1, 2, 3, 4]),
        clip=draw.choice([None, 0.5, 3.0]),
        dtype=draw.choice([None, None, "bfloat16", "float16"]),
        optimizer=draw.choice(list(OPTIMIZERS)),
        scheduler=draw.choice(list(SCHEDULERS)),
        by_epoch=library != "trainer" and draw.random() < 0.5,
        average=library != "trainer" and draw.random() < 0.4,
        loss=draw.choice(["mean", "sum", "tokens"]) if library == "trainer" else "mean",
    )
    changes = {}
    if library == "lightning" and recipe.by_epoch and draw.random() < 0.3:
        changes["frequency"] = 2
    if library == "lightning" and recipe.optimizer == "fused" and recipe.dtype:
        changes["clip"] = None  # it refuses to clip for a fused optimizer
    unit = recipe.steps_per_epoch if library == "timm" else 1  # timm saves after an epoch
    leaves_at, returns_at = sorted(draw.sample(range(unit, recipe.total_steps, unit), 2))
    return dataclasses.replace(recipe, leaves_at=leaves_at, returns_at=returns_at, **changes)


class Model(Net):
    def summed(self, x, labels):
        with torch.autocast("cpu", enabled=False):
            errors = self.head(self.k(self.q(x).tanh()).tanh())[:, 0] - 3 * x[:, 0]
            return (errors.square() * (labels != -100)).sum()

    def forward(self, x, labels):
        return {"loss": self.summed(x, labels) / (labels != -100).sum()}


class Summing(Model):
    def forward(self, x, labels, **kwargs):
        return super().forward(x, labels)


class ByTokens(Model):
    def forward(self, x, labels, num_items_in_batch=None, **kwargs):
        return {"loss": self.summed(x, labels) / num_items_in_batch}


def count_labels(batch):
    return (batch["labels"] != -100).sum()


@precision.no_autocast
def loss_fn(params, batch):
    def linear(name, x):
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    x = batch["x"]
    errors = linear("head", jnp.tanh(linear("k", jnp.tanh(linear("q", x)))))[:, 0] - 3 * x[:, 0]
    return (errors**2 * (batch["labels"] != -100)).sum() / count_labels(batch)


def new_scaler():
    return torch.amp.GradScaler("cpu", 64.0, growth_interval=4)


def _with_scaler(accelerator):
    """accelerate makes one only for an accelerator."""
    accelerator.scaler, accelerator.native_amp = new_scaler(), True
    accelerator.state._mixed_precision = "fp16"
    return accelerator


def reset_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def new_trainer(recipe, folder, **arguments):
    reset_accelerate()
    names = {"AdamW": "adamw_torch", "fused": "adamw_torch_fused", "RMSprop": "adafactor"}
    rates = {None: "constant", "step": "linear", "exponential": "polynomial", "cosine": "cosine"}
    arguments = {
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": recipe.accumulate,
        "max_grad_norm": recipe.clip or 0,
        "bf16": recipe.dtype == "bfloat16",
        "optim": names.get(recipe.optimizer, "sgd"),
        "learning_rate": 0.02,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "lr_scheduler_type": rates[recipe.scheduler],
        "warmup_steps": 1,
        "train_sampling_strategy": "sequential",
        "save_steps": recipe.leaves_at,
        "use_cpu": True,
        "disable_tqdm": True,
    } | arguments
    model = {"mean": Model, "sum": Summing, "tokens": ByTokens}[recipe.loss]()
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **arguments), train_dataset=recipe.data()
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if recipe.dtype == "float16":
        _with_scaler(trainer.accelerator)
    return trainer


def _trainer(recipe, folder, resume, on_step):
    trainer = new_trainer(recipe, folder)

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **kwargs):
            on_step(state.global_step, model, optimizer, lr_scheduler)

    trainer.add_callback(Watcher())
    trainer.train(resume and str(resume))
    return folder / f"checkpoint-{recipe.leaves_at}", [trainer.model.state_dict()]


class Module(lightning.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        for name, layer in Model().named_children():
            self.add_module(name, layer)

    summed = Model.summed

    def training_step(self, batch, index):
        loss = Model.forward(self, **batch)["loss"]
        self.log("twice", 2 * loss, batch_size=BATCH)
        return loss

    def configure_optimizers(self):
        recipe = self.recipe
        optimizer = OPTIMIZERS[recipe.optimizer](self.parameters())
        if recipe.scheduler is None:
            return optimizer
        config = {"interval": "epoch" if recipe.by_epoch else "step", "frequency": recipe.frequency}
        return [optimizer], [{"scheduler": SCHEDULERS[recipe.scheduler](optimizer), **config}]


def new_lightning(recipe, folder, callbacks=(), **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=recipe.leaves_at, save_top_k=-1
    )
    callbacks = [*callbacks, saver]
    if recipe.average:
        callbacks.insert(0, lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.8))
    if recipe.dtype == "float16":
        mixed = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", new_scaler())
        options["plugins"] = [mixed]
    elif recipe.dtype:
        options["precision"] = "bf16-mixed"
    return lightning.Trainer(
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        **{"max_epochs": EPOCHS} | options,
    )


class Resuming:
    """Lightning resumes an epoch at the right count, but with the loader's first batches."""

    def __init__(self, loader, skipped):
        self.loader, self.skipped = loader, skipped

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        for batch in list(self.loader)[self.skipped :]:
            self.skipped = 0  # not before, since Lightning makes iterators that it does not use
            yield batch


def _lightning(recipe, folder, resume, on_step):
    ends = []

    class Watcher(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if not trainer.fit_loop._should_accumulate():
                scheduler = next((one.scheduler for one in trainer.lr_scheduler_configs), None)
                on_step(trainer.global_step, module, trainer.optimizers[0], scheduler)
            ends[:] = [{name: x.clone() for name, x in module.state_dict().items()}]

    skipped = recipe.returns_at % recipe.steps_per_epoch * recipe.accumulate if resume else 0
    module = Module(recipe)
    trainer = new_lightning(recipe, folder, [Watcher()])
    trainer.fit(module, Resuming(recipe.loader(), skipped), ckpt_path=resume)
    if recipe.average:  # it ends with the average as its weights
        ends.append(module.state_dict())
    return folder / f"step={recipe.leaves_at}.ckpt", ends


def _accelerate(recipe, folder, resume, on_step):
    from diffusers.training_utils import EMAModel

    reset_accelerate()
    mixed = "bf16" if recipe.dtype == "bfloat16" else "no"
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=recipe.accumulate, mixed_precision=mixed
    )
    if recipe.dtype == "float16":
        _with_scaler(accelerator)
    model = Model()
    optimizer = OPTIMIZERS[recipe.optimizer](model.parameters())
    scheduler = SCHEDULERS[recipe.scheduler](optimizer) if recipe.scheduler else None
    average = EMAModel(model.parameters(), decay=0.9, update_after_step=1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, recipe.loader())
    if scheduler and recipe.by_epoch:
        accelerator.register_for_checkpointing(scheduler)
    elif scheduler:
        scheduler = accelerator.prepare(scheduler)
    if recipe.average:
        accelerator.register_for_checkpointing(average)
    step = recipe.returns_at if resume else 0
    if resume:
        accelerator.load_state(resume)
    while step < recipe.total_steps:
        skipped = step % recipe.steps_per_epoch * recipe.accumulate
        for batch in accelerator.skip_first_batches(loader, skipped):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients and recipe.clip:
                    accelerator.clip_grad_norm_(model.parameters(), recipe.clip)
                optimizer.step()
                if scheduler and not recipe.by_epoch:
                    scheduler.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            step += 1
            average.step(model.parameters())
            if scheduler and recipe.by_epoch and step % recipe.steps_per_epoch == 0:
                scheduler.step()
            on_step(step, model, optimizer, scheduler)
            if step == recipe.leaves_at:
                accelerator.save_state(folder / "saved")
    averages = [dict(zip(model.state_dict(), average.shadow_params, strict=True))]
    return folder / "saved", [model.state_dict(), *averages * recipe.average]


def _timm(recipe, folder, resume, on_step):
    """A loop like that of timm's training script, around timm's own parts."""
    names = {"AdamW": "adamw", "fused": "lamb", "SGD": "momentum", "plain SGD": "lars"}
    rates = {None: "none", "step": "step", "exponential": "poly", "cosine": "cosine"}
    args = argparse.Namespace(
        model="tiny", opt=names.get(recipe.optimizer, "rmsproptf"), lr=0.02, opt_eps=1e-3,
        momentum=0.9, weight_decay=0.05, sched=rates[recipe.scheduler], epochs=EPOCHS,
        decay_epochs=1, decay_rate=0.5, warmup_epochs=1, warmup_lr=1e-3, min_lr=1e-4,
        sched_on_updates=not recipe.by_epoch, clip_grad=recipe.clip, clip_mode="norm",
        grad_accum_steps=recipe.accumulate, amp=recipe.dtype is not None, amp_dtype=recipe.dtype,
        model_ema_decay=0.8, model_ema_warmup=True,
    )  # fmt: skip
    # With the default, its weights would move by little more than their last digit.
    own = {"trust_coeff": 0.5} if args.opt == "lars" else {}
    model, length = Model(), recipe.steps_per_epoch
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args), **own)
    scaler = timm.utils.NativeScaler("cpu") if recipe.dtype == "float16" else None
    first = 0
    if resume:
        first = timm.models.resume_checkpoint(model, str(resume), optimizer, scaler, False)
    average = timm.utils.ModelEmaV3(model, 0.8, use_warmup=True) if recipe.average else None
    if resume and average:
        timm.models.load_checkpoint(average.module, str(resume), use_ema=True)
    scheduler, _ = timm.scheduler.create_scheduler(args, optimizer, updates_per_epoch=length)
    if scheduler and resume:
        scheduler.step(first), scheduler.step_update(first * length)
    folder.mkdir()
    saver = timm.utils.CheckpointSaver(
        model, optimizer, args, average, scaler, checkpoint_dir=str(folder)
    )
    batches = list(recipe.loader())
    for step in range(first * length, recipe.total_steps):
        window = batches[step % length * recipe.accumulate :][: recipe.accumulate]
        optimizer.zero_grad()
        for batch in window:
            loss, closes = model(**batch)["loss"] / len(window), batch is window[-1]
            if scaler:
                parameters = model.parameters()
                scaler(loss, optimizer, recipe.clip, parameters=parameters, need_update=closes)
            else:
                loss.backward()
        if not scaler:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip or math.inf)
            optimizer.step()
        if average:
            average.update(model, step=step + 1)
        if scheduler:
            scheduler.step_update(step + 1)
        if (step + 1) % length == 0:
            saver.save_checkpoint(step // length, metric=step)
            if scheduler:
                scheduler.step(step // length + 1)
        on_step(step + 1, model, optimizer, scheduler)
    ends = [model.state_dict(), *([average.module.state_dict()] if average else [])]
    return folder / f"checkpoint-{recipe.leaves_at // length - 1}.pth.tar", ends


def train(recipe, folder, resume=None, on_step=lambda *_: None):
    """The checkpoint from `leaves_at`, and the last weights with any average of them."""
    loops = {"trainer": _trainer, "lightning": _lightning, "accelerate": _accelerate, "timm": _timm}
    with contextlib.ExitStack() as stack:
        stack.callback(reset_accelerate)
        return loops[recipe.library](recipe, folder, resume, on_step)
