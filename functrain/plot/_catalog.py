"""Each schedule as a line of code with its torch counterpart, for the gallery and the explorer."""

from typing import Any, NamedTuple

from functrain import schedules
from functrain._base.extras import require
from functrain._base.types import Schedule

STEPS = 1000


class Slider(NamedTuple):
    value: float
    least: float
    most: float
    step: float


class Entry(NamedTuple):
    ours: str
    torch: str | None
    """With `S` for `torch.optim.lr_scheduler`, and `o` for the optimizer."""
    sliders: dict[str, Slider]

    def code(self, **values: float) -> str:
        return self._filled(self.ours, values)

    def schedule(self, **values: float) -> Schedule:
        built: Schedule = eval(self.code(**values), {"schedules": schedules})
        return built

    def scheduler(self, **values: float) -> Any:
        torch = require("torch", "torch")
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=values.get("lr", 1.0))
        names = {"torch": torch, "S": torch.optim.lr_scheduler, "o": optimizer}
        return self.torch and eval(self._filled(self.torch, values), names)

    def _filled(self, template: str, values: dict[str, float]) -> str:
        values = {"lr": 1.0, **{name: s.value for name, s in self.sliders.items()}, **values}
        return template.format(**{name: f"{value:.6g}" for name, value in values.items()})


def _steps(value: int) -> Slider:
    return Slider(value, 1, STEPS, 1)


def _share(value: float) -> Slider:
    return Slider(value, 0.01, 1, 0.01)


def _like_torch(name: str, cls: str, **sliders: Slider) -> Entry:
    arguments = ", ".join(f"{key}={{{key}}}" for key in sliders)
    return Entry(f"schedules.{name}({{lr}}, {arguments})", f"S.{cls}(o, {arguments})", sliders)


_WARMUP = {"warmup_steps": Slider(100, 0, STEPS, 1), "total_steps": _steps(STEPS)}
_LENGTHS = "warmup_steps={warmup_steps}, total_steps={total_steps}"
_SLOW = Slider(0.997, 0.98, 1, 0.0005)

CATALOG = {
    "warmup_cosine": Entry(
        f"schedules.warmup_cosine({{lr}}, {_LENGTHS}, min_ratio={{min_ratio}})",
        None,
        {**_WARMUP, "min_ratio": Slider(0.1, 0, 1, 0.01)},
    ),
    "linear_warmup": Entry(
        "schedules.linear_warmup({lr}, {warmup_steps})", None, {"warmup_steps": _steps(200)}
    ),
    "linear_warmup_decay": Entry(
        f"schedules.linear_warmup_decay({{lr}}, {_LENGTHS})", None, _WARMUP
    ),
    "switch": Entry(
        "schedules.switch(schedules.linear_warmup_decay({lr}, 100, 1000), {mult}, {switch_step})",
        None,
        {"mult": _share(0.3), "switch_step": _steps(400)},
    ),
    "from_transformers": Entry(
        'schedules.from_transformers("inverse_sqrt", {lr}, {warmup_steps})',
        None,
        {"warmup_steps": _steps(100)},
    ),
    "step_lr": _like_torch("step_lr", "StepLR", step_size=_steps(300), gamma=_share(0.5)),
    "multi_step_lr": Entry(
        "schedules.multi_step_lr({lr}, [{first}, {second}], {gamma})",
        "S.MultiStepLR(o, [{first}, {second}], {gamma})",
        {"first": _steps(500), "second": _steps(750), "gamma": _share(0.3)},
    ),
    "constant_lr": _like_torch(
        "constant_lr", "ConstantLR", factor=_share(0.3), total_iters=_steps(300)
    ),
    "linear_lr": _like_torch(
        "linear_lr",
        "LinearLR",
        start_factor=_share(0.1),
        end_factor=_share(1),
        total_iters=_steps(400),
    ),
    "exponential_lr": _like_torch("exponential_lr", "ExponentialLR", gamma=_SLOW),
    "polynomial_lr": _like_torch(
        "polynomial_lr", "PolynomialLR", total_iters=_steps(900), power=Slider(2, 0.1, 5, 0.1)
    ),
    "cosine_annealing_lr": _like_torch(
        "cosine_annealing_lr", "CosineAnnealingLR", T_max=_steps(700)
    ),
    "cosine_annealing_warm_restarts": _like_torch(
        "cosine_annealing_warm_restarts",
        "CosineAnnealingWarmRestarts",
        T_0=_steps(140),
        T_mult=Slider(2, 1, 4, 1),
    ),
    "one_cycle_lr": Entry(
        "schedules.one_cycle_lr({lr}, 1000, pct_start={pct_start}, div_factor={div_factor})",
        "S.OneCycleLR(o, {lr}, 1000, pct_start={pct_start}, div_factor={div_factor})",
        {"pct_start": Slider(0.3, 0.01, 0.99, 0.01), "div_factor": Slider(25, 1, 100, 1)},
    ),
    "cyclic_lr": Entry(
        'schedules.cyclic_lr({lr} / 10, {lr}, {step_size_up}, mode="triangular2")',
        'S.CyclicLR(o, {lr} / 10, {lr}, {step_size_up}, mode="triangular2")',
        {"step_size_up": _steps(150)},
    ),
    "swa_lr": Entry(
        "schedules.swa_lr({lr}, {lr} * {ratio}, {anneal_epochs})",
        "torch.optim.swa_utils.SWALR(o, {lr} * {ratio}, {anneal_epochs})",
        {"ratio": _share(0.3), "anneal_epochs": _steps(500)},
    ),
    "lambda_lr": Entry(
        "schedules.lambda_lr({lr}, lambda step: 1 / (1 + step / {half_life}))",
        "S.LambdaLR(o, lambda step: 1 / (1 + step / {half_life}))",
        {"half_life": _steps(200)},
    ),
    "multiplicative_lr": Entry(
        "schedules.multiplicative_lr({lr}, lambda step: 1 if step < {hold} else {gamma}, "
        "total_steps=1000)",
        "S.MultiplicativeLR(o, lambda step: 1 if step < {hold} else {gamma})",
        {"hold": _steps(300), "gamma": _SLOW},
    ),
    "sequential_lr": Entry(
        "schedules.sequential_lr([schedules.linear_lr({lr}, 0.01, 1, {warmup_steps}), "
        "schedules.exponential_lr({lr}, {gamma})], [{warmup_steps}])",
        "S.SequentialLR(o, [S.LinearLR(o, 0.01, 1, {warmup_steps}), S.ExponentialLR(o, {gamma})], "
        "[{warmup_steps}])",
        {"warmup_steps": _steps(200), "gamma": _SLOW},
    ),
    "chained_scheduler": Entry(
        "schedules.chained_scheduler([schedules.linear_lr({lr}, 0.01, 1, {warmup_steps}), "
        "schedules.step_lr({lr}, {step_size}, 0.5)])",
        "S.ChainedScheduler([S.LinearLR(o, 0.01, 1, {warmup_steps}), "
        "S.StepLR(o, {step_size}, 0.5)])",
        {"warmup_steps": _steps(400), "step_size": _steps(300)},
    ),
}
