"""A trial run of a grammar, as a program of its own: llguidance can overflow its stack or compute for minutes.

Standard input is a line of JSON. Each line of standard output is a JSON list that names the stage that was reached.
The process is ended by its CPU timer if a stage takes too long. It imports nothing of Foretree, to start quickly.
"""

import faulthandler
import json
import os
import random
import signal
import sys
import threading
from typing import Any

import llguidance

# With free whitespace, a small model can go on writing it for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)
COMPILE_SECONDS, STEP_SECONDS = 3.0, 0.3  # of CPU time
STEPS = 24
MAX_BYTES = 2 << 30

if sys.platform == "win32":
    TIMED_OUT = 1  # the exit status

    def _limit_process() -> None:
        """Windows has no such limits."""

    def _limit_time(seconds: float) -> None:
        faulthandler.dump_traceback_later(3 * seconds, exit=True)  # on the clock, for lack of a CPU timer

else:
    import resource

    TIMED_OUT = -signal.SIGPROF

    def _limit_process() -> None:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
        os.nice(10)  # decoding comes first

    def _limit_time(seconds: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)


def translate(kind: Any, source: str) -> str:
    """Into llguidance's own notation."""
    if kind == "json_schema":
        return llguidance.LLMatcher.grammar_from_json_schema(source, defaults=JSON_LAYOUT)
    return llguidance.grammar_from(kind, source)


def compile_grammar(tokenizer: llguidance.LLTokenizer, text: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(tokenizer, text, log_level=0, limits=LIMITS)


def _report(*entry: str) -> None:
    print(json.dumps(entry), flush=True)


def _probe(kind: str, source: str, tokenizer: llguidance.LLTokenizer) -> None:
    _report("compiling")
    _limit_time(COMPILE_SECONDS)
    if kind == "each":  # of these JSON schemas: why it is refused, or nothing
        texts = [translate("json_schema", json.dumps(schema)) for schema in json.loads(source)]
        return _report("passed", *(compile_grammar(tokenizer, text).get_error() for text in texts))
    try:
        text = translate(kind, source)
    except (ValueError, RecursionError) as error:
        return _report("refused", f"is not valid: {error}")
    matcher = compile_grammar(tokenizer, text)
    if matcher.is_error():
        return _report("refused", f"cannot be used: {matcher.get_error()}")
    _report("matching")
    chooser = random.Random(0)
    for _ in range(STEPS):  # only the time counts: the model may never take a path on which the matcher gives up
        _limit_time(STEP_SECONDS)
        if forced := matcher.compute_ff_bytes():
            matcher.try_consume_tokens(tokenizer.greedy_tokenize(forced.decode(errors="ignore")))
        if not (allowed := [token for token, bias in enumerate(matcher.compute_logit_bias()[:4096]) if bias]):
            break
        matcher.consume_token(chooser.choice(allowed))
    del matcher  # dropping it recurses too
    _report("passed", text)


def main() -> None:
    given = json.loads(sys.stdin.readline())
    tokenizer = llguidance.LLTokenizer(*given["tokenizer"])
    _limit_process()
    threading.stack_size(given["stack"])
    threading.Thread(target=_probe, args=(given["kind"], given["source"], tokenizer)).start()


if __name__ == "__main__":
    main()
