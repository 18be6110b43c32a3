"""Print a schedule's values, or save its picture."""

import argparse
import ast
import inspect

import numpy as np

from functrain import plot
from functrain._core import checks
from functrain._core.extras import require
from functrain._core.typed_numbers import read_whole, refuse_thousands
from functrain._core.types import Schedule
from functrain._io.files import local_path
from functrain.interop.classes.expression import Expression
from functrain.plot.examples import SCHEDULES

_CHUNK = 2**16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = sorted(name for name, call in SCHEDULES.items() if _takes_only_values(call))
    parser.add_argument("name", metavar="NAME", choices=names, help=", ".join(names))
    parser.add_argument(
        "arguments", metavar="ARGUMENT", nargs="*", help="as in Python, such as 1e-3 or gamma=0.5"
    )
    parser.add_argument("--steps", required=True, help="how many updates to show")
    parser.add_argument("--every", default="1", metavar="N", help="print every Nth")
    parser.add_argument("--plot", metavar="FILE", help="save a picture instead")
    parser.add_argument("--log", action="store_true", help="draw the rate on a log scale")


def run(args: argparse.Namespace) -> None:
    factory = SCHEDULES[args.name].function
    positional, keywords = [], {}
    for argument in args.arguments:
        key, _, text = argument.rpartition("=")
        if key:
            keywords[key] = _value(text)
        else:
            positional.append(_value(text))
    try:
        bound = inspect.signature(factory).bind(*positional, **keywords)
    except TypeError as error:
        takes = ", ".join(inspect.signature(factory).parameters)
        raise TypeError(f"{args.name}({takes}): {error}") from None
    schedule: Schedule = factory(*bound.args, **bound.kwargs)
    count = checks.integer("--steps", read_whole("--steps", args.steps), at_least=1)
    every = checks.integer("--every", read_whole("--every", args.every), at_least=1)
    if args.plot:
        picture = local_path(args.plot)
        figure = require("matplotlib.figure", "plot").Figure((7, 3.6), layout="constrained")
        plot.schedules(schedule, count, log=args.log, ax=figure.subplots())
        picture.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(picture, dpi=120)
        return
    for start in range(0, count, every * _CHUNK):
        steps = np.arange(start, min(start + every * _CHUNK, count), every)
        rates = np.asarray(schedule(steps))
        print("\n".join(f"{step}\t{rate:.7g}" for step, rate in zip(steps, rates, strict=True)))


def _takes_only_values(example: Expression) -> bool:
    """Functions and other schedules cannot be typed on a command line."""
    for argument in [*example.arguments, *example.keywords.values()]:
        items = argument if isinstance(argument, list) else [argument]
        if any(isinstance(item, Expression) for item in items):
            return False
    return True


def _value(text: str) -> object:
    """A Python literal, or else the text itself, so that strings need no quotes."""
    if text in ("true", "false"):
        return text == "true"
    if not text.startswith(("[", "(")):  # Python reads 2,000 as the pair (2, 0)
        refuse_thousands("an argument", text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
