"""Log-probabilities in OpenAI's two shapes: an entry for each token, or the parallel lists of /v1/completions."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass

from foretree.runtime.request.results import Logprobs
from foretree.server.bodies import Json
from foretree.server.choices import Echo

LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class LogprobWriter:
    spell: Callable[[int], bytes]
    top: int

    def entries(self, tokens: list[int], logprobs: Logprobs) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._text(token), "logprob": max(LEAST_LOGPROB, logprob), "bytes": [*self.spell(token)]}

        return [
            entry(token, known[token]) | {"top_logprobs": [entry(*pair) for pair in self._likeliest(known)]}
            for token, known in zip(tokens, logprobs, strict=True)
        ]

    def lists(self, tokens: list[int], logprobs: Logprobs, offsets: list[int]) -> Json:
        """Nothing comes before a prompt's first token, so with an echo there is one token more than logprobs."""
        first = [None] * (len(tokens) - len(logprobs))
        chosen = [known[token] for token, known in zip(tokens[len(first) :], logprobs, strict=True)]
        # Where two tokens are spelled alike, the likelier must stay.
        tops = [
            {self._text(token): max(LEAST_LOGPROB, logprob) for token, logprob in self._likeliest(known)[::-1]}
            for known in logprobs
        ]
        return {
            "tokens": list(map(self._text, tokens)),
            "token_logprobs": [*first, *(max(LEAST_LOGPROB, logprob) for logprob in chosen)],
            "top_logprobs": [*first, *tops],
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        return self.spell(token).decode(errors="replace")

    def _likeliest(self, known: dict[int, float]) -> list[tuple[int, float]]:
        return sorted(known.items(), key=lambda pair: -pair[1])[: self.top]


class Offsets:
    """Where each token starts in a choice's text. Tokens that share a character all start at it."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell, self._length = spell, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_echo(self, echo: Echo) -> list[int]:
        text, offsets, begun = echo.text.encode(), [], False
        for spelling in map(self._spell, echo.tokens):
            if not begun:  # a tokenizer may put a start token, and then a space, before the text
                spelling = next(each for each in (spelling, spelling.removeprefix(b" "), b"") if text.startswith(each))
                begun = bool(spelling)
            offsets.append(min(self._advance(spelling), len(echo.text)))
        self._decoder.reset()
        self._length = len(echo.text)
        return offsets

    def of(self, tokens: list[int]) -> list[int]:
        return [self._advance(self._spell(token)) for token in tokens]

    def _advance(self, spelling: bytes) -> int:
        if not spelling:
            return self._length
        self._length += len(self._decoder.decode(spelling[:1]))
        is_unfinished = bool(self._decoder.getstate()[0])
        start = self._length if is_unfinished else self._length - 1
        self._length += len(self._decoder.decode(spelling[1:]))
        return start
