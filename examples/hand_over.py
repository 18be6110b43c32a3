"""Fine-tune GPT-2 for 5 steps in PyTorch, go on for 5 in JAX, and hand back for 5.

python -m examples.hand_over          # downloads distilbert/distilgpt2
python -m examples.hand_over --tiny   # a tiny random model, no download
"""

import argparse
import copy
import inspect
import tempfile
from pathlib import Path
from typing import Any

import jax
import torch
import transformers
from flax import nnx

from examples.gpt2 import GPT2, MAPPING
from functrain import devices, interop, make_trainer, optim, schedules

LR, WARMUP, TOTAL, LEG = 1e-4, 3, 20, 5


def torch_leg(
    start: Any, batches: Any, resume: Path | None = None, save: Path | None = None
) -> list[float]:
    """An ordinary PyTorch loop, which knows nothing of functrain."""
    model = copy.deepcopy(start).eval()  # dropout would draw other masks in JAX
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.1)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, TOTAL)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for name, state_dict in (torch.load(resume) if resume else {}).items():
        parts[name].load_state_dict(state_dict)
    losses = []
    for tokens in batches:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if save:
        torch.save({name: part.state_dict() for name, part in parts.items()}, save)
    return losses


def jax_leg(
    config: Any, order: list[str], batches: Any, resume: Path, save: Path, weights_only: bool
) -> list[float]:
    """The JAX side, which needs no torch."""
    sizes = config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer
    graph, like = nnx.split(nnx.eval_shape(lambda: GPT2(*sizes, nnx.Rngs(0))))
    opt = optim.adamw(schedules.linear_warmup_decay(LR, WARMUP, TOTAL), weight_decay=0.1)
    trainer = make_trainer(
        lambda p, tokens: nnx.merge(graph, p).loss(tokens), opt, max_grad_norm=1.0
    )

    saved = interop.load(resume)
    state = trainer.init(interop.import_weights(saved["model"], like, MAPPING))
    if not weights_only:
        opt_state = interop.import_optimizer_state(
            saved["optimizer"], opt, state.params, order, saved["scheduler"], MAPPING
        )
        state = state._replace(opt_state=opt_state)

    step, losses = jax.jit(trainer.step, donate_argnums=0), []
    for tokens in batches:
        state, metrics = step(state, devices.put(tokens))
        losses.append(float(metrics["loss"]))

    file: dict[str, Any] = {"model": interop.export_weights(state.params, MAPPING)}
    if not weights_only:
        run = state.opt_state, opt, state.params
        file["optimizer"] = interop.export_optimizer_state(*run, order, MAPPING)
        file["scheduler"] = interop.export_scheduler_state(*run, file["optimizer"])
    interop.save(save, file)
    return losses


def handed_over(model: Any, batches: Any, weights_only: bool) -> list[float]:
    order = [name for name, _ in model.named_parameters()]
    with tempfile.TemporaryDirectory() as folder:
        there, back = Path(folder, "from_torch.pt"), Path(folder, "from_jax.pt")
        return (
            torch_leg(model, batches[:LEG], save=there)
            + jax_leg(model.config, order, batches[LEG : 2 * LEG], there, back, weights_only)
            + torch_leg(model, batches[2 * LEG :], resume=back)
        )


def model_and_batches(tiny: bool) -> tuple[Any, Any]:
    torch.manual_seed(0)
    if tiny:
        config = transformers.GPT2Config(
            vocab_size=64, n_embd=32, n_head=2, n_layer=2, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config), torch.randint(8, (3 * LEG, 2, 32))
    name = "distilbert/distilgpt2"
    text = inspect.getsource(argparse)[:20_000]  # text that every Python has at hand
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    batches = torch.tensor(tokens[: 3 * LEG * 2 * 64]).reshape(3 * LEG, 2, 64)
    return transformers.GPT2LMHeadModel.from_pretrained(name), batches


def main(tiny: bool) -> dict[str, float]:
    """Prints the losses, and returns each hand-over's largest relative error."""
    model, batches = model_and_batches(tiny)
    unbroken = torch_leg(model, batches)
    runs = {
        "whole state": handed_over(model, batches, weights_only=False),
        "weights alone": handed_over(model, batches, weights_only=True),
    }
    print(f"step  {'in':<7} {'unbroken':>14}", *(f"{name:>14}" for name in runs))
    for step, losses in enumerate(zip(unbroken, *runs.values(), strict=True)):
        side = "JAX" if LEG <= step < 2 * LEG else "PyTorch"
        print(f"{step:>4}  {side:<7}", *(f"{loss:14.6f}" for loss in losses))
    errors = {
        name: max(abs(ours / theirs - 1) for ours, theirs in zip(losses, unbroken, strict=True))
        for name, losses in runs.items()
    }
    print(f"{'largest relative error':<28}", *(f"{error:14.1e}" for error in errors.values()))
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="use a tiny random GPT-2")
    jax.config.update("jax_default_matmul_precision", "highest")
    main(parser.parse_args().tiny)
