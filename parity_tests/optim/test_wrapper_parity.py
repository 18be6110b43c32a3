"""Each wrapper against the PyTorch loop that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import optim, schedules
from parity_tests.helpers.optimizer_runs import SHAPES, assert_parity, inputs, run_torch, stepper
from parity_tests.reference import schedulers

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def adamw():
    return optim.adamw(schedules.warmup_cosine(0.01, 10, 200), weight_decay=0.1)


def torch_adamw(params):
    optimizer = torch.optim.AdamW(params, lr=0.01, weight_decay=0.1)
    return optimizer, schedulers.warmup_cosine(optimizer, 10, 200)


def loop(*, every=1, first=None, mean=False, clip=None, norm_type=2, advance=True, thaw=0):
    """A PyTorch loop with GradScaler's skipping, in which `weight` is frozen until `thaw`."""

    def build(params):
        optimizer, scheduler = torch_adamw(params.values())
        window = []

        def step(number):
            if number < thaw:
                params["weight"].grad = None
            window.append(number)
            if len(window) < (first if first and window[0] == 0 else every):
                return
            grads = [p.grad for p in params.values() if p.grad is not None]
            for grad in grads if mean else []:
                grad /= len(window)
            finite = all(grad.isfinite().all() for grad in grads)
            if clip:
                torch.nn.utils.clip_grad_norm_(params.values(), clip, norm_type)
            if finite:
                optimizer.step()
            if finite or advance:
                scheduler.step()
            optimizer.zero_grad()
            window.clear()

        return step

    return build


skip, clipped, accumulate, freeze = (
    optim.skip_nonfinite,
    optim.clipped,
    optim.accumulate,
    optim.freeze,
)
CASES = {
    "skip": (lambda o: skip(o), loop()),
    "skip, holding the schedule": (lambda o: skip(o, False), loop(advance=False)),
    "clip": (lambda o: skip(clipped(o, 1.0)), loop(clip=1.0)),
    "clip 1-norm": (lambda o: clipped(skip(o), 2.0, norm_type=1), loop(clip=2.0, norm_type=1)),
    "skip inside mean": (lambda o: accumulate(skip(o), 3), loop(every=3, mean=True)),
    "skip around mean": (lambda o: skip(accumulate(o, 3)), loop(every=3, mean=True)),
    "held skip around sum": (
        lambda o: skip(accumulate(o, 4, "sum", first=1), False),
        loop(every=4, first=1, advance=False),
    ),
    "held skip inside sum": (
        lambda o: accumulate(skip(o, False), 4, "sum", first=1),
        loop(every=4, first=1, advance=False),
    ),
    "nested windows": (lambda o: skip(accumulate(accumulate(o, 2), 3)), loop(every=6, mean=True)),
    "clip each window": (
        lambda o: skip(accumulate(clipped(o, 1.0), 3)),
        loop(every=3, mean=True, clip=1.0),
    ),
    "freeze around clip": (
        lambda o: freeze(skip(clipped(o, 1.0)), "weight", until=60),
        loop(clip=1.0, thaw=60),
    ),
    "freeze inside clip": (
        lambda o: skip(clipped(freeze(o, "weight", until=60), 1.0)),
        loop(clip=1.0, thaw=60),
    ),
    "frozen for good": (
        lambda o: skip(clipped(freeze(o, "weight"), 1.0)),
        loop(clip=1.0, thaw=np.inf),
    ),
}


@pytest.mark.slow_unless("dtype", {"float64"})
@pytest.mark.parametrize("case", CASES)
def test_wrappers(device, dtype, case):
    wrap, build = CASES[case]
    start, stream = inputs(dtype, sometimes=["conv"])
    for step, leaf, value in [(7, "weight", np.nan), (8, "bias", np.inf), (99, "weight", -np.inf)]:
        stream[step][leaf].flat[1] = value
    assert_parity(device, dtype, wrap(adamw()), build, start, stream)


def test_groups(device, dtype):
    def build(params):
        head = stepper(torch.optim.SGD([params["bias"], params["gain"]], 0.02, momentum=0.9))
        rest = stepper(*torch_adamw([params["weight"], params["conv"]]))
        return lambda number: (head(number), rest(number))

    opt = optim.groups({"head": (["bias", "gain"], optim.sgd(0.02, momentum=0.9))}, adamw())
    assert_parity(device, dtype, opt, build, *inputs(dtype, sometimes=["gain"]))


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_master_weights(device, half):
    start, stream = inputs(half)
    opt, params = optim.master_weights(adamw()), device.put(start)
    state, step, masters = opt.init(params), jax.jit(opt.step), []
    for grads in stream:
        params, state = step(device.put(grads), state, params)
        masters.append(device.fetch(state.master))
        cast = {name: master.astype(half) for name, master in masters[-1].items()}
        device.assert_same_bits([device.fetch(params)], [cast])

    start, *stream = [{n: x[n].astype(np.float32) for n in SHAPES} for x in [start, *stream]]
    theirs = run_torch(device, lambda p: stepper(*torch_adamw(p.values())), start, stream)
    device.assert_same_path(masters, theirs, start, "float32")
