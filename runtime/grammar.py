"""Structured output: which tokens a JSON schema, a regular expression or a grammar allows, through llguidance."""

import functools
from collections.abc import Collection, Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from foretree.runtime.errors import ForetreeError
from foretree.runtime.options import Options

# With free whitespace, a small model can go on writing it for ever.
JSON_LAYOUT: "llguidance._lib.JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammar:
    """For one request. A `path` is tokens that might follow those emitted so far."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        # Guesses get a matcher of their own, so that nothing they cause can reach the output.
        self._scout = matcher.deep_copy()
        self._scouted: list[int] = []

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise ForetreeError(f"the output cannot go on under its grammar: {self._matcher.get_error()[:300]}")
        if self._scouted[:1] != [token]:
            self._scout_to([token])
        del self._scouted[:1]

    def allowed(self, path: Sequence[int] = ()) -> NDArray[np.bool_]:
        matcher = self._matcher
        if path:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(list(path))
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._vocabulary].astype(np.bool_)

    def forced_after(self, path: list[int]) -> list[int]:
        return self._scout.compute_ff_tokens() if self._scout_to(path) else []

    def permitted(self, path: list[int], tokens: Collection[int]) -> Collection[int]:
        """Those of the tokens that may follow. It can err on the side of keeping one."""
        if not self._scout_to(path):
            return tokens if self._scout.is_error() else []
        if forced := self._scout.compute_ff_tokens():
            return [token for token in tokens if token == forced[0]]
        return [token for token in tokens if self._scout.validate_tokens([token])]

    def _scout_to(self, path: list[int]) -> bool:
        """Returns whether the grammar goes on from there."""
        scouted = self._scouted
        shared = next(
            (at for at, pair in enumerate(zip(scouted, path, strict=False)) if pair[0] != pair[1]),
            min(len(scouted), len(path)),
        )
        if shared < len(scouted):
            self._scout.rollback(len(scouted) - shared)
        count = self._scout.try_consume_tokens(path[shared:]) if shared < len(path) else 0
        self._scouted = path[: shared + count]
        return len(self._scouted) == len(path) and not self._scout.is_stopped()


class GrammarCompiler:
    def __init__(self, tokenizer: str, known: int, vocabulary: int, end_tokens: list[int]) -> None:
        self._vocabulary = vocabulary
        self._compiled = functools.lru_cache(16)(self._compile)
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer, max(vocabulary, known), end_tokens or None)
        except ValueError as error:
            raise ForetreeError(f"structured output does not work with this tokenizer: {error}") from error

    def grammar_for(self, options: Options) -> Grammar:
        name = next(name for name in ("json_schema", "regex", "grammar") if getattr(options, name) is not None)
        return Grammar(self._compiled(name, getattr(options, name)).deep_copy(), self._vocabulary)

    def _compile(self, name: str, source: str) -> llguidance.LLMatcher:
        try:
            if name == "json_schema":
                text = llguidance.LLMatcher.grammar_from_json_schema(source, defaults=JSON_LAYOUT)
            else:
                text = llguidance.grammar_from("regex" if name == "regex" else "grammar", source)
            matcher = llguidance.LLMatcher(self._tokenizer, text, log_level=0, limits=LIMITS)
        except (ValueError, RecursionError) as error:
            raise ForetreeError(f"{name} is not valid: {str(error)[:300]}") from error
        if matcher.is_error():
            raise ForetreeError(f"{name} cannot be used: {matcher.get_error()[:300]}")
        return matcher
