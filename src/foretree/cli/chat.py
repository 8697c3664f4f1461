"""Talk with a model in the terminal."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from contextlib import closing

from foretree.cli.answering import add_option_arguments, options_of, print_answer
from foretree.cli.loading import add_model_arguments, load_model
from foretree.cli.piped import is_typed, read_lines
from foretree.cli.screen import note
from foretree.cli.signals import Terminated
from foretree.runtime.errors import ForetreeError

COMMAND = re.compile(r"(/[\w?]*)( .*)?")
HELP = """\
/clear      start over, keeping the system message
/exit       end; so does Ctrl-D
/help       show this
Alt-Enter   start a new line; so does Esc, then Enter. A paste is one message
Ctrl-C      clear the line, or stop the answer and forget its question
Up, Ctrl-R  recall or search what you typed before
To send a message that looks like a command, put a space before it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--no-history", action="store_true", help="neither read nor add to the file of what was typed")
    add_option_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options = options_of(args)
    with load_model(args) as model:
        chat = model.chat(system=args.system, **options)

        def answer(text: str) -> None:
            before = len(chat.forgotten)
            with closing(chat.stream(text)) as chunks:
                print_answer(chunks, args.stats, options.get("progress"))
            if count := len(chat.forgotten) - before:
                note(f"the context is full: the oldest {count} messages are forgotten")

        if is_typed():
            _talk(answer, chat.clear, keep_history=not args.no_history)
        else:
            _follow_script(answer, chat.clear)
        if args.save_drafter_state:
            model.save_drafter_state(args.save_drafter_state)


def _follow_script(answer: Callable[[str], None], clear: Callable[[], None]) -> None:
    """A message a line. An error ends it, since later lines may depend on the answer."""
    for line in read_lines():
        if line == "/exit":
            break
        if line == "/clear":
            clear()
        elif line:
            answer(line)


def _talk(answer: Callable[[str], None], clear: Callable[[], None], keep_history: bool) -> None:
    from foretree.cli.editor import Editor

    editor, news = Editor(keep_history), "/help lists the commands and keys; Ctrl-D ends"
    while True:
        try:
            if news:  # in here, so that a second Ctrl-C does not end the chat
                news, shown = "", news
                note(shown)
            typed = editor.read().rstrip()
            match _command(typed):
                case None if typed:
                    with editor.holding_keys():
                        answer(typed.lstrip("\n") if "\n" in typed else typed.lstrip())  # code keeps its indentation
                case "/exit":
                    return
                case "/clear":
                    clear()
                    news = "the conversation starts over"
                case "/help" | "/?":
                    print(HELP, file=sys.stderr)
                case str():
                    news = f"{typed!r} is no command: see /help, or put a space before it to send it"
        except EOFError:
            return
        except Terminated:
            raise
        except (ForetreeError, KeyboardInterrupt) as error:
            news = str(error) or "interrupted"


def _command(typed: str) -> str | None:
    """The line, unless it is a message. One may start with a path: "/etc/hosts is empty", "/tmp is full"."""
    found = COMMAND.fullmatch(typed)
    return typed if found and not (found[2] and os.path.exists(found[1])) else None  # noqa: PTH110
