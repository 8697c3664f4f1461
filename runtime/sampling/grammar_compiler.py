"""Compiles JSON schemas, regular expressions and grammars with llguidance, once a trial has shown that it is safe."""

import json
import logging
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llguidance

from foretree.runtime.errors import GrammarError
from foretree.runtime.request.options import CONSTRAINTS, Options
from foretree.runtime.sampling import grammar_probe
from foretree.runtime.sampling.grammar import MAX_MESSAGE, Grammar
from foretree.runtime.sampling.grammar_probe import COMPILE_SECONDS, STEP_SECONDS, TIMED_OUT, compile_grammar, translate
from foretree.runtime.system import stack_limit

REMEMBERED = 16  # grammars
PROBE_STACK = 4 << 20
PROBE_SECONDS = 30  # on the clock, for a machine that is too busy to give it its CPU time
POLL_SECONDS = 0.05

logger = logging.getLogger("foretree")


class _Known(NamedTuple):
    text: str
    scout: llguidance.LLMatcher


class GrammarCompiler:
    """Any thread may use it."""

    def __init__(self, tokenizer: str, known: int, vocabulary: int, end_tokens: list[int]) -> None:
        self._vocabulary = vocabulary
        self._known: dict[tuple[str, str], _Known] = {}  # least recently used first
        self._arguments = tokenizer, max(vocabulary, known), end_tokens or None
        try:
            self._tokenizer = llguidance.LLTokenizer(*self._arguments)
        except ValueError as error:
            raise GrammarError(f"structured output does not work with this tokenizer: {error}") from error

    def grammar_for(self, options: Options, cancel: threading.Event | None) -> Grammar | None:
        """None if the request is cancelled meanwhile.

        Copies of a matcher share its lexer, and that one's budget of states. So each request compiles its own, and
        only the scouts, which can cost time but no token, are copies.
        """
        kind = next(name for name in CONSTRAINTS if getattr(options, name) is not None)
        key = kind, getattr(options, kind)
        known = self._known.get(key)
        if (text := known.text if known else self._probe(*key, cancel)) is None:
            return None
        matcher = compile_grammar(self._tokenizer, text)
        if matcher.is_error():
            raise GrammarError(f"{kind} cannot be used: {matcher.get_error()[:MAX_MESSAGE]}")
        known = known or _Known(text, compile_grammar(self._tokenizer, text))
        others = [item for item in list(self._known.items()) if item[0] != key]
        self._known = dict([*others[1 - REMEMBERED :], (key, known)])
        return Grammar(kind, matcher, known.scout.deep_copy(), self._vocabulary, lambda: self._known.pop(key, None))

    def _probe(self, kind: str, source: str, cancel: threading.Event | None) -> str | None:
        """Returns the grammar in llguidance's notation."""
        names_tokens = kind == "grammar" and "<" in source  # other grammars need only bytes, which load at once
        given = {"tokenizer": self._arguments if names_tokens else ["byte"], "stack": _probe_stack()}
        status, output = _run_probe(json.dumps(given | {"kind": kind, "source": source}).encode(), cancel)
        if cancel and cancel.is_set():
            return None
        stage, *details = json.loads(output.split(b"\n")[-2]) if b"\n" in output else ["absent"]
        if stage == "passed":
            return str(details[0])
        if stage == "refused":
            raise GrammarError(f"{kind} {details[0][:MAX_MESSAGE]}")
        if status is None:
            raise GrammarError(f"{kind} did not compile within {PROBE_SECONDS} seconds")
        if status == TIMED_OUT:
            work = (
                f"{COMPILE_SECONDS:g} seconds to compile"
                if stage == "compiling"
                else f"{STEP_SECONDS:g} seconds a token"
            )
            raise GrammarError(f"{kind} is too complex: it takes more than {work}")
        if stage != "absent":
            raise GrammarError(f"{kind} is too complex: it is nested too deeply, or needs too much memory")
        logger.warning("%s compiles with no limit on its time or depth, since %r does not start", kind, sys.executable)
        try:
            return translate(kind, source)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"{kind} is not valid: {str(error)[:MAX_MESSAGE]}") from error


def _probe_stack() -> int:
    """Half of what this process's threads have, so that what fits there fits here."""
    sizes = [stack_limit(), threading.stack_size()]
    threading.stack_size(sizes[1])  # asking has reset it
    return min([PROBE_STACK, *(max(size // 2, 1 << 16) for size in sizes if size > 0)])


def _run_probe(request: bytes, cancel: threading.Event | None) -> tuple[int | None, bytes]:
    """Its exit status, or None if it was cut off; and its output."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0, b""  # that would start the application that embeds us
    packages = str(Path(llguidance.__file__).parents[1])
    start = f"import runpy, sys; sys.path.append({packages!r}); runpy.run_path(sys.argv[1], run_name='__main__')"
    command, deadline = [sys.executable, "-ISBc", start, grammar_probe.__file__], time.monotonic() + PROBE_SECONDS
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError:
        return 0, b""
    with process:
        try:
            assert process.stdin
            with suppress(BrokenPipeError):  # `communicate` does not go on writing after a timeout
                process.stdin.write(request + b"\n")
                process.stdin.flush()
            while time.monotonic() < deadline and not (cancel and cancel.is_set()):
                with suppress(subprocess.TimeoutExpired):
                    output = process.communicate(timeout=POLL_SECONDS)[0]
                    return process.returncode, output
            return None, b""
        finally:
            process.kill()
