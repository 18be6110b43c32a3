"""Folders of accelerate's save_state, with diffusers' average."""

import pytest

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")
diffusers = pytest.importorskip("diffusers")

from diffusers.training_utils import EMAModel

from functrain import interop
from parity_tests.helpers.tiny_run import (
    BATCHES,
    PLAIN,
    Net,
    advanced,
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


class DiffusersNet(diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self, width=4):
        super().__init__()
        for name, layer in Net().named_children():
            self.add_module(name, layer)

    forward = Net.forward


def train(folder, resume=None, subfolders=False, ticks=1):
    """`ticks` stands for the number of processes, each of which steps the scheduler."""
    accelerator, model = accelerate.Accelerator(cpu=True), DiffusersNet()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 15 * ticks)
    average = EMAModel(
        model.parameters(),
        decay=0.9,
        update_after_step=2,
        use_ema_warmup=subfolders,
        model_cls=DiffusersNet,
        model_config=model.config,
    )
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    def save_hook(models, weights, path):
        average.save_pretrained(f"{path}/unet_ema")
        model.save_pretrained(f"{path}/unet")
        weights.clear()

    def load_hook(models, path):
        saved = EMAModel.from_pretrained(f"{path}/unet_ema", DiffusersNet)
        average.load_state_dict(saved.state_dict())
        models.pop().load_state_dict(
            DiffusersNet.from_pretrained(path, subfolder="unet").state_dict()
        )

    if subfolders:
        accelerator.register_save_state_pre_hook(save_hook)
        accelerator.register_load_state_pre_hook(load_hook)
    else:
        accelerator.register_for_checkpointing(average)
    if resume:
        accelerator.load_state(resume)
    for step in range(average.optimization_step, 12):
        if step == 4:
            accelerator.save_state(folder / "saved")
        optimizer.zero_grad()
        accelerator.backward(model(BATCHES[step]))
        optimizer.step()
        for _ in range(ticks):
            scheduler.step()
        average.step(model.parameters())
    return model.state_dict(), dict(zip(model.state_dict(), average.shadow_params, strict=True))


@pytest.mark.parametrize("options", [{}, {"subfolders": True}, {"ticks": 4}], ids=str)
def test_there_and_back(tmp_path, options):
    unbroken = train(tmp_path, **options)
    with pytest.raises(ValueError, match="Pass order="):
        interop.import_run(tmp_path / "saved", loss_fn, like())
    order = [name for name, _ in Net().named_parameters()]
    trainer, state = interop.import_run(tmp_path / "saved", loss_fn, like(), order=order, **PLAIN)
    state = advanced(trainer, state, BATCHES[4:8])
    interop.export_run(tmp_path / "back", trainer, state, tmp_path / "saved")
    assert_at_step(tmp_path / "back", 8)
    for theirs, ours in zip(unbroken, train(tmp_path, tmp_path / "back", **options), strict=True):
        assert_same_end(theirs, ours)
