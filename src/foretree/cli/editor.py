"""The line editor of `chat`. Only a terminal needs it, and prompt_toolkit is slow to import."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.utils import is_dumb_terminal

from foretree.cli.screen import is_terminal, note


class Cleared(Exception):
    """Ctrl-C at the prompt."""


class Editor:
    def __init__(self, keep_history: bool) -> None:
        # When the terminal hangs up, asyncio would log the last, failed redraw with a traceback.
        logging.getLogger("asyncio").addHandler(logging.NullHandler())
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._output = create_output(always_prefer_tty=True)
        self._session: PromptSession[str] = PromptSession(
            "> ",
            history=_private_history() if keep_history else InMemoryHistory(),
            key_bindings=keys,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_suspend=True,
            interrupt_exception=Cleared,
            # Given an output, it would take a dumb terminal for an able one.
            output=None if is_terminal(sys.stdout) else self._output,
        )

    def read(self) -> str:
        """Raises EOFError for Ctrl-D."""
        while True:
            with suppress(Cleared):
                return self._session.prompt()

    @contextmanager
    def holding_keys(self) -> Iterator[None]:
        """What is typed or pasted meanwhile waits for the next prompt, unseen, and a paste stays in one piece."""
        if sys.platform == "win32":  # its console does so anyway
            yield
            return
        import termios
        import tty

        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            if not is_dumb_terminal():
                self._output.enable_bracketed_paste()
            self._output.flush()
            yield
        finally:
            with suppress(termios.error, OSError):  # the terminal may be gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
                if not is_dumb_terminal():
                    self._output.disable_bracketed_paste()
                self._output.flush()


class _ForgivingHistory(FileHistory):
    """A full disk must not end the chat."""

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        with suppress(OSError):
            super().store_string(string)


def _private_history() -> History:
    try:
        folder = platformdirs.user_state_path("foretree")
        if not folder.is_absolute():
            raise RuntimeError("there is no home folder")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(path := folder / "chat-history", os.O_CREAT | os.O_RDWR, 0o600))
    except (OSError, RuntimeError) as error:
        note(f"what you type is not kept for later runs: {error}")
        return InMemoryHistory()
    return _ForgivingHistory(path)
