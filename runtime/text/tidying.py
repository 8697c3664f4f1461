"""Takes out the spaces that T5 writes before punctuation, as transformers' `clean_up_tokenization_spaces` does."""

import re

SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
OPEN_ENDING = re.compile(r" [ 'nvr]{0,16}\Z")  # that may still become one of those


def tidy(text: str) -> str:
    for spaced in SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


class Tidier:
    """For text that comes in pieces."""

    def __init__(self) -> None:
        self._held = ""

    def add(self, text: str, is_last: bool = False) -> str:
        text = self._held + text
        cut = found.start() if not is_last and (found := OPEN_ENDING.search(text)) else len(text)
        self._held = text[cut:]
        return tidy(text[:cut])
