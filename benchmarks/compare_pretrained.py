"""`compare_models` on a pretrained model: its verdicts, its time and its memory.

python -m benchmarks.compare_pretrained distilgpt2
python -m benchmarks.compare_pretrained resnet18
"""

import argparse
import functools
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import timm
import torch
import transformers
from flax import nnx

from benchmarks import harness
from examples import gpt2
from functrain import interop, parity


class Case(NamedTuple):
    label: str
    arguments: tuple[Any, tuple[Any, ...], Callable[..., Any], tuple[Any, ...]]
    float64: bool = False
    gradients: bool = True


class ExactMLP(gpt2.MLP):
    """GPT-2 was trained with the tanh approximation."""

    def __init__(self, mlp: gpt2.MLP) -> None:
        self.c_fc, self.c_proj = mlp.c_fc, mlp.c_proj

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=False))


def distilgpt2() -> Iterator[Case]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    text = "Most porting mistakes are in the model, and people print activations for days. " * 20
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    tokens = torch.tensor(tokens[:128]).reshape(2, 64)
    graph, like = nnx.split(nnx.eval_shape(lambda: gpt2.GPT2(50257, 1024, 768, 12, 6, nnx.Rngs(0))))
    weights = interop.import_weights(model.state_dict(), like, gpt2.MAPPING)

    def case(label: str, port: gpt2.GPT2, **options: bool) -> Case:
        return Case(label, (model, (tokens,), port, (tokens.numpy(),)), **options)

    yield case("correct, forward only", nnx.merge(graph, weights), gradients=False)
    port = nnx.merge(graph, weights)
    port.h[3].mlp = ExactMLP(port.h[3].mlp)
    yield case("exact GELU in block 3", port)
    port = nnx.merge(graph, weights)
    port.h[4].attn.heads = 6
    yield case("6 heads for 12 in block 4", port)
    yield case("correct", nnx.merge(graph, weights))
    port = nnx.merge(graph, weights)
    port.h[5].ln_2.epsilon = 1e-6
    yield case("eps 1e-6 in the last block", port, gradients=False)
    yield case("eps 1e-6 in the last block, float64", port, float64=True)
    yield case("correct, float64", nnx.merge(graph, weights), float64=True, gradients=False)


def resnet_port(w: dict[str, jax.Array], x: jax.Array, mistake: str = "") -> jax.Array:
    def conv(name: str, x: jax.Array, stride: int) -> jax.Array:
        kernel = w[f"{name}.weight"]
        padding = "SAME" if mistake == name else [(kernel.shape[-1] // 2,) * 2] * 2
        layouts = ("NHWC", "OIHW", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, None, None, layouts
        )

    def norm(name: str, x: jax.Array) -> jax.Array:
        eps = 1e-3 if mistake == name else 1e-5
        scale = w[f"{name}.weight"] * jax.lax.rsqrt(w[f"{name}.running_var"] + eps)
        return (x - w[f"{name}.running_mean"]) * scale + w[f"{name}.bias"]

    x = jax.nn.relu(norm("bn1", conv("conv1", x, 2)))
    x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    for name in (f"layer{stage}.{block}" for stage in "1234" for block in "01"):
        shrinks = f"{name}.downsample.0.weight" in w
        y = jax.nn.relu(norm(f"{name}.bn1", conv(f"{name}.conv1", x, 1 + shrinks)))
        y = norm(f"{name}.bn2", conv(f"{name}.conv2", y, 1))
        if shrinks:
            x = norm(f"{name}.downsample.1", conv(f"{name}.downsample.0", x, 2))
        x = jax.nn.relu(x + (jax.lax.stop_gradient(y) if mistake == name else y))
    return x.mean((1, 2)) @ w["fc.weight"].T + w["fc.bias"]


def resnet18() -> Iterator[Case]:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    weights = {name: jnp.asarray(own.numpy()) for name, own in model.state_dict().items()}
    images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), np.float32)
    theirs = (torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(),)

    def case(label: str, mistake: str = "", **options: bool) -> Case:
        port = functools.partial(resnet_port, mistake=mistake)
        return Case(label, (model, theirs, port, (weights, images)), **options)

    yield case("correct, forward only", gradients=False)
    yield case("SAME padding in layer3.0.conv1", "layer3.0.conv1")
    yield case("eps 1e-3 in layer2.1.bn2", "layer2.1.bn2")
    yield case("correct")
    yield case("stop_gradient in layer3.1", "layer3.1")


def peak_gib() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}"


def main() -> None:
    models = {"distilgpt2": distilgpt2, "resnet18": resnet18}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--pictures", type=Path, help="a folder for each report's plot")
    options = parser.parse_args()

    rows: list[tuple[str, ...]] = []
    for case in models[options.model]():
        if not rows:
            torch_model, torch_inputs, jax_model, jax_inputs = case.arguments
            start = time.process_time()
            torch_model(*torch_inputs)
            jax.block_until_ready(jax_model(*jax_inputs))
            seconds = f"{time.process_time() - start:.1f}"
            rows.append(("one forward pass of each model", "", seconds, peak_gib()))
        start = time.process_time()
        report = parity.compare_models(
            *case.arguments, float64=case.float64, gradients=case.gradients
        )
        verdict = "agree" if report else str(report.name)
        rows.append((case.label, verdict, f"{time.process_time() - start:.1f}", peak_gib()))
        print(f"{case.label}\n{report}\n", flush=True)
        if options.pictures is not None:
            options.pictures.mkdir(parents=True, exist_ok=True)
            report.plot().figure.savefig(options.pictures / f"{options.model}-{len(rows) - 1}.png")
    print(harness.hardware("torch"))
    print(harness.table(("port", "verdict", "CPU seconds", "peak GiB so far"), rows))


if __name__ == "__main__":
    main()
