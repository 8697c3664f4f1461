"""`chat` and `generate` on a real pseudo-terminal."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time

import pytest

from foretree.cli import screen
from foretree.runtime.request.results import Chunk, Stats

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")

# The command itself, but it logs each message that it sends, and a slow answer takes its time.
LOGGED = """
import json, sys, time
from foretree.cli import main
from foretree.runtime.chat.session import Chat

def stream(chat, text, real=Chat.stream):
    with open("sent", "a") as file:
        print(json.dumps([len(chat.messages), text]), file=file)
    for chunk in real(chat, text):
        yield chunk
        if text == "slow":
            print("thinking", flush=True)
            for _ in range(600):
                time.sleep(0.05)

Chat.stream = stream
sys.exit(main())
"""
# Makes the terminal the controlling one, so that Ctrl-C becomes a signal. A background job starts with some ignored.
ATTACH = """
import os, signal, sys
os.login_tty(0)
for number in signal.SIGINT, signal.SIGHUP:
    signal.signal(number, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""
PROMPT = rb"\x1b\[\?2004h[^>]*?\x1b\[\?7l[^>]*>"


class Terminal:
    def __init__(self, command, folder, **variables):
        self.master, self.slave = pty.openpty()
        termios.tcsetwinsize(self.master, (24, 80))
        self.modes, self.folder, self.unread = termios.tcgetattr(self.master), folder, b""
        own = {"HOME": str(folder), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PATH": os.environ["PATH"]}
        start = [sys.executable, "-c", ATTACH, *map(str, command)]
        self.process = subprocess.Popen(start, stdin=self.slave, cwd=folder, env=own | variables)

    def expect(self, pattern):
        """Returns all that was shown up to it."""
        deadline = time.monotonic() + 60
        while not (found := re.search(pattern, self.unread, re.DOTALL)):
            assert time.monotonic() < deadline, self.unread
            if select.select([self.master], [], [], 0.1)[0]:
                self.unread += os.read(self.master, 1 << 16)
            else:
                assert self.process.poll() is None, self.unread
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode()

    def type(self, keys, until=PROMPT):
        os.write(self.master, keys.encode())
        return self.expect(until)

    def sent(self):
        return [tuple(json.loads(line)) for line in (self.folder / "sent").read_text().splitlines()]

    def status(self):
        status = self.process.wait(60)
        assert termios.tcgetattr(self.master) == self.modes
        return status


@pytest.fixture
def start(tmp_path):
    started = []
    yield lambda *command, **variables: started.append(Terminal(command, tmp_path, **variables)) or started[-1]
    for terminal in started:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.master)
        os.close(terminal.slave)


@pytest.fixture
def chat(start, bundle):
    def chat(*flags, **variables):
        terminal = start(sys.executable, "-c", LOGGED, "chat", bundle, "--threads", 1, *flags, **variables)
        terminal.opening = terminal.expect(PROMPT)
        return terminal

    return chat


def test_editing_commands_and_history(chat, tmp_path):
    terminal = chat("--regex", r"ok\x1b\[2J\x9b\x07")
    assert "ok␛[2J\ufffd␇\r\n" in terminal.type("\x1b[200~  a\r\n/exit\rb\x1b[201~\r")
    terminal.type("unwanted\x03")
    terminal.type("c\x1b\rd\r")
    assert "Alt-Enter" in terminal.type("/help\r")
    assert "'/claer' is no command" in terminal.type("/claer\r")
    assert "tokens" in terminal.type(f"\x1b[200~{'x' * 999}\x1b[201~\r")
    for line in "/clear", "", "/no/such/file?", "/usr is full", " /exit":
        terminal.type(f"{line}\r")
    os.write(terminal.master, b"\x04")
    assert terminal.status() == 0
    first = [(0, "  a\n/exit\nb"), (2, "c\nd"), (4, "x" * 999)]
    assert terminal.sent() == [*first, (0, "/no/such/file?"), (2, "/usr is full"), (4, "/exit")]

    (history,) = tmp_path.rglob("chat-history")
    assert history.stat().st_mode & 0o777 == 0o600
    terminal = chat("--max-tokens", 1)
    terminal.type("\x1b[A", until=b"/exit")
    terminal.type("\x1b[A\r")
    assert terminal.sent()[-1] == (0, "/usr is full")
    terminal.process.send_signal(signal.SIGHUP)
    assert terminal.status() == 130


def test_ctrl_c_stops_only_the_answer_and_sigterm_the_chat(chat, tmp_path):
    terminal = chat("--no-history", "--max-tokens", 40, "--ignore-eos", "--drafter", "off")
    terminal.type("slow\r", until=b"thinking")
    assert "[interrupted]" in terminal.type("\x03")
    terminal.type("slow\r", until=b"thinking")
    os.write(terminal.master, b"\x1b[200~a\rb\x1b[201~\r")  # ahead of the prompt
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect(PROMPT + b".*" + PROMPT)
    terminal.type("slow\r", until=b"thinking")
    terminal.process.terminate()
    assert terminal.status() == 130
    assert terminal.sent() == [(0, "slow"), (0, "slow"), (0, "a\nb"), (2, "slow")]
    assert not list(tmp_path.rglob("chat-history"))


def test_a_home_that_cannot_be_written(chat):
    terminal = chat("--regex", "fine", HOME=os.devnull)
    assert "not kept for later runs" in terminal.opening and "fine" in terminal.type("hi\r")
    os.write(terminal.master, b"/exit\r")
    assert terminal.status() == 0


def test_generate_waits_for_a_typed_pipeline_and_never_for_the_keyboard(start, bundle, model):
    impatient = "from foretree.cli import main, piped; piped.WAIT_SECONDS = 0; main()"
    command = f"'{sys.executable}' -c '{impatient}' generate '{bundle}' --max-tokens 1 --stats"
    terminal = start("sh", "-mc", f"{command}; (read line; echo $line) | {command} x; read line")
    terminal.expect(b"there is no prompt")
    time.sleep(1.5)
    count = len(model.tokenize("x\n\nmore\n"))
    assert f"[{count} prompt" in terminal.type("more\r", until=b"tokens")


def test_a_thought_is_dimmed_or_else_keeps_its_tags(monkeypatch):
    def painted():
        parts, painter = [("<think>a\x1b", "a\x1b", ""), ("</think>b", "", "b"), ("c", "", "c")], screen.Painter()
        chunks = [
            Chunk(text, [], None, None, Stats(), reasoning=thought, content=said) for text, thought, said in parts
        ]
        return "".join(map(painter.paint, chunks))

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert painted() == "\x1b[2ma␛\x1b[22m\n\nbc"
    monkeypatch.setenv("NO_COLOR", "1")
    assert painted() == "<think>a␛</think>bc"


def test_progress_shows_only_when_reading_is_slow_and_is_erased(run, bundle, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    command = "generate", bundle, "x" * 200, "--max-tokens", 1
    monkeypatch.setattr(screen, "NOTICEABLE_SECONDS", 60)
    assert run(*command)[::2] == (0, "")
    monkeypatch.setattr(screen, "NOTICEABLE_SECONDS", 0)
    *_, line, blank, end = run(*command)[2].split("\r")
    assert re.fullmatch(r"Reading the prompt: \d+ of 200 tokens", line) and (blank, end) == (" " * len(line), "")
