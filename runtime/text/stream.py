"""Turns tokens into text as they come, never splitting a character or leaking part of a stop string."""

from collections.abc import Callable, Collection, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
LEAD_TOKENS = 4


class TextStream:
    """Tokens are decoded behind a few earlier ones, because a tokenizer treats the first token's space specially."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        silent: Callable[[int], bool],
        lead: Sequence[int],
        stops: Collection[str],
    ) -> None:
        self._decode = decode
        self._silent = silent
        self._stops = stops
        self._window = [token for token in lead[-LEAD_TOKENS:] if not silent(token)]
        while self._window and INCOMPLETE in decode(self._window):
            del self._window[0]
        self._settled = len(self._window)  # tokens of the window whose text is known
        self._pending = ""  # decoded, and not yet taken
        self._ended = False

    def add(self, token: int) -> bool:
        """Returns whether a stop string has appeared."""
        if self._silent(token):
            return False
        self._window.append(token)
        if (text := self._new_text()).endswith(INCOMPLETE):
            return self._cut_at_stop(self._pending + text.rstrip(INCOMPLETE))
        if text:
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._pending += text
        return self._cut_at_stop(self._pending)

    def finish(self) -> bool:
        """Gives up waiting for the rest of a character. Returns whether that completes a stop string."""
        if self._ended:
            return False
        self._pending += self._new_text()
        self._ended = True
        return self._cut_at_stop(self._pending)

    def take(self) -> str:
        """The text so far, less any ending that may turn out to begin a stop string."""
        pending = self._pending
        held = 0 if self._ended else max((_overlap(pending, stop) for stop in self._stops), default=0)
        self._pending = pending[len(pending) - held :]
        return pending[: len(pending) - held]

    def _new_text(self) -> str:
        known, text = self._decode(self._window[: self._settled]), self._decode(self._window)
        # With byte fallback, one bad byte spoils the whole run of bytes, even those already shown.
        return text[len(known) :] if text.startswith(known) else self._decode(self._window[self._settled :])

    def _cut_at_stop(self, text: str) -> bool:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._pending, self._ended = text[: min(found)], True
        return bool(found)


def _overlap(text: str, stop: str) -> int:
    return next((size for size in range(min(len(stop) - 1, len(text)), 0, -1) if text.endswith(stop[:size])), 0)
