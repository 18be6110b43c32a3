"""Does a deep model compile as fast as a shallow one, and does a large one fit in memory?

Times are processor time.
"""

import functools
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks import harness
from benchmarks.models import processor_times
from functrain import models, optim

SMALL = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "vocab_size": 4096,
}
EIGHT_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def llama(depth: int, sizes: dict[str, int]) -> models.Model:
    import transformers

    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=depth, **sizes)
        )
    module.gradient_checkpointing_enable()
    ids = torch.zeros((8, 128), dtype=torch.long)
    return models.from_torch(module, {"input_ids": ids, "labels": ids}, scan=True)


def lowered_step(model: models.Model, length: int, devices: int) -> Any:
    """With the batch split, and each weight along its last axis."""
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    optimizer = optim.adamw(1e-4)

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        is_split = leaf.ndim > 0 and leaf.shape[-1] % devices == 0
        spec = jax.P(*[None] * (leaf.ndim - 1), "data") if is_split else jax.P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    def step(params: Any, moments: Any, buffers: Any, ids: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            return model.apply(params, buffers, {"input_ids": ids, "labels": ids}, True)[0]["loss"]

        return optimizer.step(jax.grad(loss)(params), moments, params)

    state = (model.params, jax.eval_shape(optimizer.init, model.params), model.buffers)
    ids = jax.ShapeDtypeStruct(
        (8, length), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P("data"))
    )
    return jax.jit(step).lower(*jax.tree.map(placed, state), ids)


def compile_anew(model: models.Model) -> None:
    jax.clear_caches()
    lowered_step(model, 128, 1).compile()


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_enable_compilation_cache", False)
    print(harness.hardware("torch", "transformers"))

    by_depth = {f"{depth} layers": llama(depth, SMALL) for depth in (4, 32)}
    start = time.process_time()
    large = llama(32, EIGHT_BILLION)
    converted = time.process_time()
    lowered_step(large, 2048, 8)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{large}: converted in {converted - start:.0f} s, {len(large.source.splitlines())} lines"
    )
    print(f"lowered for 8 devices in {time.process_time() - converted:.1f} s; peak {peak:.1f} GB\n")

    compilers: dict[str, Callable[[], object]] = {
        name: functools.partial(compile_anew, model) for name, model in by_depth.items()
    }
    print(harness.report("compile", processor_times(compilers, rounds=2), baseline="4 layers"))


if __name__ == "__main__":
    main()
