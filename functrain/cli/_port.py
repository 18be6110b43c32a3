"""Print the trainer that goes on with a PyTorch run, as Python to paste."""

import argparse

from functrain import interop
from functrain.cli._terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a run's file or folder")
    parser.add_argument("--rule", metavar="NAME", help="such as adamw, if the file does not tell")
    parser.add_argument(
        "--steps-per-epoch",
        type=int,
        metavar="N",
        help="if the file counts epochs and does not tell",
    )


def run(args: argparse.Namespace) -> None:
    with progress(f"reading {args.checkpoint}"):
        source = interop.trainer_source(
            args.checkpoint, rule=args.rule, steps_per_epoch=args.steps_per_epoch
        )
    print(source, end="")
