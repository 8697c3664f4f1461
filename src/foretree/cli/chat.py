"""Talk with a model in the terminal."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from foretree.cli.answering import add_option_arguments, options_of, print_answer
from foretree.cli.loading import add_model_arguments, load_model
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model
from foretree.runtime.text.reading import decode_text

Message = dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_option_arguments(parser)


def run(args: argparse.Namespace) -> None:
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    options, interactive = options_of(args), sys.stdin.isatty()
    turns: list[Message] = []
    with load_model(args) as model:
        model.stream([*system, {"role": "user", "content": "."}], **options)  # fails now if every turn would
        for line in _typed_lines() if interactive else _piped_lines():
            if line == "/exit":
                break
            if line == "/clear":
                turns = []
            elif line:
                try:
                    asked = _fitting(model, system, [*turns, {"role": "user", "content": line}], args.max_tokens)
                    with closing(model.stream(system + asked, **options)) as chunks:
                        turns = [*asked, {"role": "assistant", "content": print_answer(chunks, args.stats)}]
                except (ForetreeError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    print(f"[{str(error) or 'interrupted'}]", file=sys.stderr)
        if args.save_drafter_state:
            model.save_drafter_state(args.save_drafter_state)


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_text(line, "standard input").strip()


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing and history
    print("/clear starts over, /exit or Ctrl-D ends, Ctrl-C stops an answer.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ").strip()


def _fitting(model: Model, system: list[Message], turns: list[Message], max_tokens: int | None) -> list[Message]:
    """Drops the oldest exchanges until there is room for an answer."""
    room = min(max_tokens or model.context, model.context // 4)
    start = 0
    while start + 1 < len(turns) and len(model.tokenize(system + turns[start:])) + room > model.context:
        start += 2
    if start:
        print(f"[the context is full: the oldest {start} messages are forgotten]", file=sys.stderr)
    return turns[start:]
