"""Compiles JSON schemas, regular expressions and grammars with llguidance, once a trial has shown that it is safe."""

import functools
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

from foretree.runtime.chat.syntax import ReplySyntax
from foretree.runtime.errors import GrammarError, brief
from foretree.runtime.request.options import Options
from foretree.runtime.sampling import grammar_probe
from foretree.runtime.sampling.grammar import MAX_MESSAGE, Grammar
from foretree.runtime.sampling.grammar_probe import COMPILE_SECONDS, STEP_SECONDS, TIMED_OUT, compile_grammar, translate
from foretree.runtime.sampling.reply_grammar import reply_grammar
from foretree.runtime.sampling.request_schemas import Schemas
from foretree.runtime.sampling.schemas import Json
from foretree.runtime.system import stack_limit

REMEMBERED = 16  # grammars
PROBE_STACK = 4 << 20
PROBE_SECONDS = 30  # on the clock, for a machine that is too busy to give it its CPU time
POLL_SECONDS = 0.05

logger = logging.getLogger("foretree")


class _Known(NamedTuple):
    text: str
    scout: llguidance.LLMatcher


class _Refusal(GrammarError):
    """Of what llguidance cannot enforce, as against what costs too much."""


class _Source(NamedTuple):
    kind: str
    text: str
    trial: str  # the same with no tokens of the model's, so that the trial need not load its tokenizer


class GrammarCompiler:
    """Any thread may use it."""

    def __init__(self, tokenizer: str, known: int, vocabulary: int, end_tokens: list[int]) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._known: dict[_Source, _Known] = {}  # least recently used first
        self._arguments = tokenizer, max(vocabulary, known), end_tokens or None
        try:
            self._tokenizer = llguidance.LLTokenizer(*self._arguments)
        except ValueError as error:
            raise GrammarError(f"structured output does not work with this tokenizer: {error}") from error
        added = json.loads(tokenizer).get("added_tokens", [])
        self._special = {own["content"]: own["id"] for own in added if self._tokenizer.is_special_token(own["id"])}

    def grammar_for(
        self, options: Options, syntax: ReplySyntax | None, cancel: threading.Event | None
    ) -> Grammar | None:
        """None if the request is cancelled meanwhile.

        Copies of a matcher share its lexer, and that one's budget of states. So each request compiles its own, and
        only the scouts, which can cost time but no token, are copies.
        """
        if own := options.regex or options.grammar:
            name, schemas = "regex" if options.regex else "grammar", None
            key = _Source(name, own, own)
        else:
            name, schemas = "json_schema" if options.json_schema else "tools", Schemas(options.json_schema, syntax)
            key = self._source(schemas, syntax)
        known = self._known.get(key)
        try:
            text = known.text if known else self._translate(name, key, cancel)
        except GrammarError as error:
            if not schemas:
                raise
            text = self._translate_again(name, schemas, syntax, error, cancel)
        if text is None:
            return None
        matcher = compile_grammar(self._tokenizer, text)
        if matcher.is_error():
            raise GrammarError(f"{name} cannot be used: {matcher.get_error()[:MAX_MESSAGE]}")
        known = known or _Known(text, compile_grammar(self._tokenizer, text))
        others = [item for item in list(self._known.items()) if item[0] != key]
        self._known = dict([*others[1 - REMEMBERED :], (key, known)])
        scout = known.scout.deep_copy()
        if syntax and syntax.begun:
            begun = self._tokenizer.tokenize_str(syntax.begun, parse_special=True)
            if min(each.try_consume_tokens(begun) for each in (matcher, scout)) < len(begun):
                raise GrammarError(f"the message to continue does not start as {name} demands: {brief(syntax.begun)}")
        return Grammar(name, matcher, scout, self._vocabulary, lambda: self._known.pop(key, None))

    def _source(self, schemas: Schemas, syntax: ReplySyntax | None) -> _Source:
        try:
            if not (syntax and (syntax.grammar_forms or syntax.thoughts or syntax.open_thought)):
                text = json.dumps(schemas.answer)
                return _Source("json_schema", text, text)
            write = functools.partial(reply_grammar, syntax, schemas.answer, schemas.arguments)
            return _Source("lark", write(self._special, self._end_tokens), write({}, []))
        except RecursionError as error:
            raise GrammarError("json_schema is too complex: it is nested too deeply") from error

    def _translate_again(
        self,
        name: str,
        schemas: Schemas,
        syntax: ReplySyntax | None,
        error: GrammarError,
        cancel: threading.Event | None,
    ) -> str | None:
        """Names the field that is at fault. A tool that is not strict loses that keyword, or else its whole schema."""

        def refusals(tried: list[Json]) -> list[str]:
            stage, *details = self._run("each", json.dumps(tried), cancel)[1]
            return details if stage == "passed" else [""] * len(tried)

        if isinstance(error, _Refusal) and schemas.drop_refused(refusals, str(error)):
            try:
                return self._translate(name, self._source(schemas, syntax), cancel)
            except GrammarError as later:
                error = later
        if schemas.drop_loose():
            return self._translate(name, self._source(schemas, syntax), cancel)
        raise error

    def _translate(self, name: str, source: _Source, cancel: threading.Event | None) -> str | None:
        """Into llguidance's notation, once a trial has shown that this is safe."""
        status, (stage, *details) = self._run(source.kind, source.trial, cancel)
        if cancel and cancel.is_set():
            return None
        if stage == "passed":
            return details[0] if source.text == source.trial else translate(source.kind, source.text)
        if stage == "refused":
            raise _Refusal(f"{name} {details[0][:MAX_MESSAGE]}")
        if status is None:
            raise GrammarError(f"{name} did not compile within {PROBE_SECONDS} seconds")
        if status == TIMED_OUT:
            work = (
                f"{COMPILE_SECONDS:g} seconds to compile"
                if stage == "compiling"
                else f"{STEP_SECONDS:g} seconds a token"
            )
            raise GrammarError(f"{name} is too complex: it takes more than {work}")
        if stage != "absent":
            raise GrammarError(f"{name} is too complex: it is nested too deeply, or needs too much memory")
        logger.warning("%s compiles with no limit on its time or depth, since %r does not start", name, sys.executable)
        try:
            text = translate(source.kind, source.text)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"{name} is not valid: {str(error)[:MAX_MESSAGE]}") from error
        if problem := compile_grammar(self._tokenizer, text).get_error():
            raise _Refusal(f"{name} cannot be used: {problem[:MAX_MESSAGE]}")
        return text

    def _run(self, kind: str, source: str, cancel: threading.Event | None) -> tuple[int | None, list[str]]:
        """The trial's exit status, and the last stage that it reached, with any details."""
        names_tokens = kind == "grammar" and "<" in source  # other grammars need only bytes, which load at once
        given = {"tokenizer": self._arguments if names_tokens else ["byte"], "stack": _probe_stack()}
        status, output = _run_probe(json.dumps(given | {"kind": kind, "source": source}).encode(), cancel)
        return status, json.loads(output.split(b"\n")[-2]) if b"\n" in output else ["absent"]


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
