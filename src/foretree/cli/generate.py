"""Continue a text, or answer one question."""

import argparse
import sys
from pathlib import Path

from foretree.cli.answering import add_option_arguments, options_of, print_answer
from foretree.cli.loading import add_model_arguments, load_model
from foretree.runtime.errors import ForetreeError
from foretree.runtime.text.reading import decode_text
from foretree.runtime.text.tokenizer import MAX_CHARACTERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", help="the text to continue; - reads it from standard input")
    parser.add_argument("--chat", action="store_true", help="answer the prompt, through the model's chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--save-prefix", type=Path, metavar="FILE", help="keep the prompt's cache, for --prefix")
    add_option_arguments(parser)


def run(args: argparse.Namespace) -> None:
    prompt = _read_standard_input() if args.prompt == "-" else args.prompt
    if not prompt:
        raise ForetreeError("the prompt is empty")
    if args.chat or args.system is not None:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        prompt = [*system, {"role": "user", "content": prompt}]
    with load_model(args) as model:
        chunks = model.stream(prompt, **options_of(args))
        if args.save_prefix:
            model.save_prefix(prompt, args.save_prefix)
        print_answer(chunks, args.stats)
        if args.save_drafter_state:
            model.save_drafter_state(args.save_drafter_state)


def _read_standard_input() -> str:
    if len(data := sys.stdin.buffer.read(MAX_CHARACTERS + 1)) > MAX_CHARACTERS:
        raise ForetreeError(f"standard input has more than the limit of {MAX_CHARACTERS} bytes")
    return decode_text(data, "standard input")
