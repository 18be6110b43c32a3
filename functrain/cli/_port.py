"""Print the trainer that goes on with a PyTorch run, as Python to paste."""

import argparse
import ast
import sys
from typing import Any

from functrain import interop
from functrain.cli._terminal import progress
from functrain.interop.runs.questions import as_flags

# The keywords of `interop.trainer_source`. A file is asked about those that it does not prove.
_FLAGS = {
    "max_grad_norm": "the norm that gradients were clipped to, or None",
    "accumulate": "the batches in an update, or None",
    "dtype": "bfloat16, float16 or None",
    "autocast": "True if the loop uses torch.autocast, False if it casts the model",
    "schedule": "the first group's rate: a number, or Python for a schedule",
    "reduce": "mean, sum or sum_over_k",
    "microbatch_weight": "Python for a function that weighs a batch",
    "batches_per_epoch": "if each epoch closes its last window",
    "steps_per_epoch": "the updates in an epoch",
    "scheduler_every": "the updates between two steps of the scheduler",
    "step": "the updates so far",
    "rule": "such as adamw",
    "order": "a list of the optimizer's parameters",
    "frozen": "a glob, a list of them, or None",
    "ema_decay": "a number, Python for a schedule, or None",
    "loss_scale": "a number, Python for a scale, or None",
    "advance_on_skip": "True if the scheduler steps after a skipped update too",
    "ignore": "a list of the entries that may be left aside",
    "together": "True if several optimizers step on one loss",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a run's file or folder")
    for keyword, text in _FLAGS.items():
        flag = f"--{keyword.replace('_', '-')}"
        parser.add_argument(flag, type=_literal, default=..., metavar="VALUE", help=text)


def run(args: argparse.Namespace) -> int:
    answers = {keyword: getattr(args, keyword) for keyword in _FLAGS}
    if isinstance(answers["dtype"], str):
        answers["dtype"] = answers["dtype"].removeprefix("jnp.")
    try:
        with progress(f"reading {args.checkpoint}"):
            source = interop.trainer_source(args.checkpoint, **answers)
    except interop.MissingFacts as missing:
        print(f"functrain: error: {as_flags(missing)}", file=sys.stderr)
        return 1
    print(source, end="")
    return 0


def _literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("none", "true", "false") else text)
    except (ValueError, SyntaxError):
        return text
