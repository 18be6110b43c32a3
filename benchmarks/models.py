"""Is a converted model's training step faster than PyTorch's own, eager and compiled?

python -m benchmarks.models [llama] [bert] [resnet] [--no-compile] [--one-core]

`--one-core` measures processor time on one core, which other work on the machine hardly changes.
"""

import copy
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from benchmarks import harness
from functrain import models, optim

LR = 1e-4
SIDE = 768  # of matrices that a processor multiplies at its full speed
TEXT = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "vocab_size": 4096}


class Loss(torch.nn.Module):  # type: ignore[misc]
    """A module whose only output is the loss."""

    def __init__(self, model: Any, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Any) -> Any:
        return self.loss(self.model, *batch)


def llama() -> tuple[Loss, tuple[Any, ...]]:
    import transformers

    config = transformers.LlamaConfig(
        **TEXT, intermediate_size=1024, num_key_value_heads=2, tie_word_embeddings=True
    )
    module = Loss(
        transformers.LlamaForCausalLM(config),
        lambda model, ids: model(ids, labels=ids, use_cache=False).loss,
    )
    return module, (torch.randint(4096, (8, 128)),)


def bert() -> tuple[Loss, tuple[Any, ...]]:
    import transformers

    model = transformers.BertForMaskedLM(transformers.BertConfig(**TEXT, intermediate_size=1536))
    mask = torch.arange(128) < torch.randint(96, 129, (8, 1))
    module = Loss(model, lambda model, ids, mask: model(ids, mask, labels=ids).loss)
    return module, (torch.randint(4096, (8, 128)), mask.long())


def resnet() -> tuple[Loss, tuple[Any, ...]]:
    import timm

    module = Loss(
        timm.create_model("resnet18"),
        lambda model, x, labels: torch.nn.functional.cross_entropy(model(x), labels),
    )
    return module, (torch.randn(8, 3, 128, 128), torch.randint(1000, (8,)))


def torch_step(module: Any, batch: tuple[Any, ...], compiled: bool) -> Callable[[], None]:
    module = copy.deepcopy(module)
    optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)
    forward = torch.compile(module) if compiled else module

    def step() -> None:
        forward(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def products_alone(module: Any, batch: tuple[Any, ...]) -> Callable[[], None]:
    """The multiplications of a step's layers, as square products: no step can take less."""
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(module)(*batch).backward()
    count = counter.get_total_flops() // (2 * SIDE**3)
    square, result = torch.randn(SIDE, SIDE), torch.empty(SIDE, SIDE)

    def step() -> None:
        for _ in range(count):
            torch.mm(square, square, out=result)

    return step


class JaxStep:
    """`loss(params, buffers, batch, key)` gives the loss and the buffers."""

    def __init__(self, loss: Callable[..., Any], params: Any, buffers: Any, batch: Any) -> None:
        optimizer = optim.adamw(LR)

        def step(state: Any, batch: Any, count: int) -> Any:
            params, buffers, moments = state
            key = jax.random.fold_in(jax.random.key(0), count)
            grads, buffers = jax.grad(loss, has_aux=True)(params, buffers, batch, key)
            params, moments = optimizer.step(grads, moments, params)
            return params, buffers, moments

        self._state = jax.tree.map(jax.numpy.copy, (params, buffers, optimizer.init(params)))
        self._batch, self._counts = jax.device_put(batch), itertools.count()
        self.compiled = jax.jit(step, donate_argnums=0).lower(self._state, self._batch, 0).compile()

    def __call__(self) -> Any:
        self._state = self.compiled(self._state, self._batch, next(self._counts))
        return self._state

    def megabytes(self) -> float:
        memory: Any = self.compiled.memory_analysis()
        return float(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6


def converted_step(module: Any, batch: tuple[Any, ...], scan: bool = False) -> JaxStep:
    model = models.from_torch(module, batch, scan=scan, check=False)

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        return model.apply(params, buffers, batch, True, key)

    return JaxStep(loss, model.params, model.buffers, tuple(x.numpy() for x in batch))


def llama_by_hand(module: Any, batch: tuple[Any, ...]) -> JaxStep:
    from examples import llama

    config, generator = module.model.config, np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: generator.normal(0, 0.02, leaf.shape).astype(np.float32),
        llama.template(config),
    )
    return JaxStep(
        lambda p, _, ids, key: (llama.loss(config, p, ids), {}), params, {}, batch[0].numpy()
    )


def resnet_by_hand(module: Any, batch: tuple[Any, ...]) -> JaxStep:
    import optax
    from flax import nnx

    from examples.resnet import ResNet

    net = ResNet((64, 128, 256, 512), 2, 1000, nnx.Rngs(0))
    graph, (params, statistics) = nnx.graphdef(net), nnx.state(net, nnx.Param, nnx.BatchStat)

    def loss(params: Any, statistics: Any, batch: Any, key: jax.Array) -> Any:
        model = nnx.merge(graph, params, statistics, copy=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1])
        return losses.mean(), nnx.state(model, nnx.BatchStat)

    return JaxStep(
        loss, params, statistics, (batch[0].permute(0, 2, 3, 1).numpy(), batch[1].numpy())
    )


MODELS = {"llama": llama, "bert": bert, "resnet": resnet}
BY_HAND = {"llama": llama_by_hand, "resnet": resnet_by_hand}


def processor_times(
    steps: dict[str, Callable[[], object]], rounds: int
) -> dict[str, harness.Timing]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in tqdm(range(1 + rounds), leave=False, disable=None):
        for name, step in steps.items():
            start = time.process_time()
            jax.block_until_ready(step())
            times[name].append(time.process_time() - start)
    return {name: harness.Timing(tuple(seconds[1:])) for name, seconds in times.items()}


def main() -> None:
    if "--one-core" in sys.argv:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
    print(harness.hardware("torch", "transformers", "timm"))
    print(f"torch has {torch.get_num_threads()} threads")
    for name in [name for name in MODELS if name in sys.argv] or MODELS:
        torch.manual_seed(0)
        module, batch = MODELS[name]()
        in_jax = {"converted": converted_step(module.train(), batch)}
        if name in BY_HAND:
            in_jax["by hand"] = BY_HAND[name](module, batch)
        steps: dict[str, Callable[[], object]] = {
            **in_jax,
            "eager": torch_step(module, batch, False),
            "products alone": products_alone(module, batch),
        }
        if "--no-compile" not in sys.argv:
            steps["torch.compile"] = torch_step(module, batch, True)
        if "--one-core" in sys.argv:
            timings = processor_times(steps, rounds=5)
        else:
            timings = harness.measure(steps, rounds=9, warmup=2, title=name)
        print(harness.report(name, timings, baseline="converted"), end="")
        print(
            ", ".join(f"{k}: {step.megabytes():.0f} MB" for k, step in in_jax.items()), end="\n\n"
        )


if __name__ == "__main__":
    main()
