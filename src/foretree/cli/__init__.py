"""The `foretree` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from foretree.cli import bench, cache, chat, export, generate, inspect, serve, train, transcribe, upgrade
from foretree.cli.signals import interrupt_on_signals
from foretree.runtime.errors import ForetreeError
from foretree.version import __version__

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (export, generate, chat, transcribe, bench, inspect, serve, train, cache, upgrade)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


class _OneLine(logging.Formatter):
    """Tracebacks belong in a server's log only."""

    def formatException(self, ei: object) -> str:
        return ""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="foretree", description="Export a language model once, then decode faster with the same text."
    )
    parser.add_argument("--version", action="version", version=f"foretree {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(arguments)

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logger, handler = logging.getLogger("foretree"), logging.StreamHandler()
    handler.setFormatter(_OneLine("foretree: %(message)s") if args.command != "serve" else None)
    logger.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    interrupt_on_signals()
    try:
        COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the final flush complains again
        return 141
    except (ForetreeError, OSError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("out of memory", 1)
    finally:
        logger.removeHandler(handler)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"foretree: {message}", file=sys.stderr)
    return status
