"""Arguments, errors and exit status, for every command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from functrain.cli import _compare, _convert, _inspect, _port, _schedule
from functrain.cli._terminal import report

# A command is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its help.
# `run` may return an exit status, and the module may name another than 1 as its `FAILURE`.
_COMMANDS = {
    "inspect": _inspect,
    "convert": _convert,
    "port": _port,
    "compare": _compare,
    "schedule": _schedule,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        report("error", f"{message}. See {self.prog} --help.")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 if it failed, 2 for bad arguments.

    Args:
        argv: The arguments after the program's name. The default is those of the process.

    >>> main(["inspect", "no-such-file.pt"])
    1
    """
    parser = _Parser(prog="functrain", description="PyTorch's training behaviour for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, failure=getattr(module, "FAILURE", 1))
        module.add_arguments(command)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report("warning", str(message))
            status = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        report("error", "interrupted")
        return 130
    except (OSError, ValueError, TypeError, ImportError, MemoryError) as error:
        report("error", _reason(error))
        return int(args.failure)
    return int(status or 0)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    # The readers name their argument, which is a flag here.
    message = str(error).replace("raise max_memory", "raise --max-memory")
    return message or type(error).__name__
