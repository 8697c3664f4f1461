"""Which tokens Whisper may write next."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from foretree.kernels import Logits
from foretree.runtime.bundle.speech import Speech
from foretree.runtime.sampling.sampler import TokenRules, compute


class OneOf(TokenRules):
    """For a question whose answer is one token, such as the language."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = list(tokens)

    def apply(self, logits: Logits, output: Sequence[int]) -> None:
        kept = logits[self._tokens]
        logits[:] = -np.inf
        logits[self._tokens] = kept

    def permitted(self, output: Sequence[int], tokens: Collection[int]) -> Collection[int]:
        return [token for token in tokens if token in self._tokens]


class TranscriptRules(TokenRules):
    """Suppressed tokens, and the form of timestamps: one opens each segment, a later one closes it."""

    def __init__(self, speech: Speech, vocabulary: int, timestamps: bool) -> None:
        self._speech, self._vocabulary, self._timestamps = speech, vocabulary, timestamps
        always = {*speech.suppressed, *([speech.no_timestamps] if timestamps else [])}
        self._suppressed = always | set(speech.suppressed_first), always  # as the first token, and as a later one
        self._indices = [np.fromiter(tokens, np.intp) for tokens in self._suppressed]

    def apply(self, logits: Logits, output: Sequence[int]) -> None:
        logits[self._indices[bool(output)]] = -np.inf
        if not self._timestamps:
            return
        first, (words, times) = self._speech.first_timestamp, self._allowed(output)
        logits[: words.start] = logits[first : times.start] = logits[times.stop :] = -np.inf
        if words and times:
            # A pause's chance is spread over many neighbouring times, so it is their sum that competes with a word.
            own = logits[times.start : times.stop]
            if own.max() > -np.inf and compute().log_sum_exp(own) > logits[words.start : first].max():
                logits[:first] = -np.inf

    def permitted(self, output: Sequence[int], tokens: Collection[int]) -> Collection[int]:
        suppressed = self._suppressed[bool(output)]
        words, times = self._allowed(output) if self._timestamps else (range(self._vocabulary), range(0))
        return [token for token in tokens if (token in words or token in times) and token not in suppressed]

    def _allowed(self, output: Sequence[int]) -> tuple[range, range]:
        """The tokens that are no timestamps, and those that are."""
        speech, first, end = self._speech, self._speech.first_timestamp, self._vocabulary
        if not output:
            latest = end if speech.max_first_timestamp is None else first + speech.max_first_timestamp
            return range(first, first), range(first, min(latest + 1, end))
        if output[-1] < first:  # inside a segment, which must close later than it opened
            opened = next((token for token in reversed(output) if token >= first), first - 1)
            return range(first), range(opened + 1, end)
        if len(output) > 1 and output[-2] < first:  # it has closed: the next one opens, or the window ends
            return range(speech.end, first), range(output[-1], end)
        return range(first), range(end, end)
