"""Talk with a model in the terminal."""

import argparse
import os
import re
import shlex
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from foretree.cli.answering import add_option_arguments, options_of, print_answer
from foretree.cli.loading import add_model_arguments, load_model
from foretree.cli.pictures import add_detail_argument, question, read_picture
from foretree.cli.piped import is_typed, read_lines
from foretree.cli.screen import note
from foretree.cli.signals import Terminated
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model
from foretree.runtime.pictures.parts import Picture

COMMAND = re.compile(r"(/[\w?]*)( .*)?")
IMAGE = re.compile(r"/image(?: +(.*))?")
HELP = """\
/clear      start over, keeping the system message
/exit       end; so does Ctrl-D
/help       show this
/image FILE send this picture with the next message
Alt-Enter   start a new line; so does Esc, then Enter. A paste is one message
Ctrl-C      clear the line, or stop the answer and forget its question
Up, Ctrl-R  recall or search what you typed before
To send a message that looks like a command, put a space before it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--no-history", action="store_true", help="neither read nor add to the file of what was typed")
    add_detail_argument(parser)
    add_option_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options = options_of(args)
    with load_model(args) as model:
        session = _Session(model, args, options)
        if is_typed():
            _talk(session, keep_history=not args.no_history)
        else:
            _follow_script(session)
        if args.save_drafter_state:
            model.save_drafter_state(args.save_drafter_state)


class _Session:
    def __init__(self, model: Model, args: argparse.Namespace, options: dict[str, Any]) -> None:
        self._model, self._args, self._progress = model, args, options.get("progress")
        self._chat = model.chat(system=args.system, **options)
        self.pictures: list[Picture] = []  # for the next message

    def answer(self, text: str) -> None:
        pictures, self.pictures, before = self.pictures, [], len(self._chat.forgotten)
        with closing(self._chat.stream(question(text, pictures) if pictures else text)) as chunks:
            print_answer(chunks, self._args.stats, self._progress)
        if count := len(self._chat.forgotten) - before:
            note(f"the context is full: the oldest {count} messages are forgotten")

    def attach(self, typed: str | None) -> None:
        if not typed:
            raise ForetreeError("/image needs a picture's file")
        self.pictures.append(read_picture(self._model, _path(typed), self._args.detail))

    def clear(self) -> None:
        self._chat.clear()
        self.pictures.clear()


def _follow_script(session: _Session) -> None:
    """A message a line. An error ends it, since later lines may depend on the answer."""
    for line in read_lines():
        if line == "/exit":
            break
        if line == "/clear":
            session.clear()
        elif found := IMAGE.fullmatch(line):
            session.attach(found[1])
        elif line:
            session.answer(line)
    if session.pictures:
        raise ForetreeError("no message follows the last /image")


def _talk(session: _Session, keep_history: bool) -> None:
    from foretree.cli.editor import Editor

    editor, news = Editor(keep_history), "/help lists the commands and keys; Ctrl-D ends"
    while True:
        try:
            if news:  # in here, so that a second Ctrl-C does not end the chat
                news, shown = "", news
                note(shown)
            typed = editor.read().rstrip()
            match _command(typed):
                case _ if found := IMAGE.fullmatch(typed):
                    session.attach(found[1])
                    news = "the picture goes with your next message"
                case None if typed:
                    with editor.holding_keys():
                        session.answer(typed.lstrip("\n" if "\n" in typed else None))  # code keeps its indentation
                case "/exit":
                    return
                case "/clear":
                    session.clear()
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


def _path(typed: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not os.path.exists(typed):  # noqa: PTH110
        with suppress(ValueError):  # of a lone quote, or of several words
            (word,) = shlex.split(typed, posix=sys.platform != "win32")
            return Path(word.strip('"'))
    return Path(typed)
