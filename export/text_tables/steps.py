"""Steps that change or cut a text, with patterns that mean the same to Python's `re` and to PCRE2.

Every class of characters is spelled out as ranges, found by asking the `tokenizers` library. So the native
runtime cuts words where Python does, whichever version of Unicode its own libraries know.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from tokenizers import Regex, normalizers, pre_tokenizers

ANY = "[\\x00-\U0010ffff]"
END = f"(?!{ANY})"
# The other planes are unassigned or private throughout, so the ends of each stand for it.
ASKED = [range(0xD800), range(0xE000, 0x40001), range(0xDFFFF, 0xE1000), (0xEFFFF, 0xF0000, 0x10FFFD, 0x10FFFF)]
CLASS = r"\[\^?\]?(?:\\.|[^][\\])*\]|\\[pP]\{[^}]*\}|\\[sSdDwWhH]|\."
TOKEN = re.compile(rf"(?P<class>{CLASS})|(?P<foreign>\\(?![rntfA\W]).|\[|\}}\+|\(\?(?![:=!>]|i:|<[=!]))|\\.|.", re.S)
LINE_ENDS = {"^": r"(?<![^\n])", "$": r"(?![^\n])"}  # as Oniguruma reads them


class Unsupported(Exception):
    """Names what the native runtime lacks."""


class Step(NamedTuple):
    """What becomes of each match. "split" makes it a word of its own, and "keep" also drops the text between."""

    action: Literal["replace", "prepend", "split", "keep", "NFC", "NFKC"]
    pattern: str
    text: str = ""
    first_only: bool = False  # of a prompt's words

    def apply(self, word: str) -> Iterator[str]:
        if self.action not in ("split", "keep"):
            yield re.sub(self.pattern, self._changed, word)
            return
        done = 0
        for found in re.finditer(self.pattern, word):
            if found[0]:
                yield from ([word[done : found.start()]] if self.action == "split" else []) + [found[0]]
                done = found.end()
        yield word[done:] if self.action == "split" else ""

    def _changed(self, found: re.Match[str]) -> str:
        if self.action in ("NFC", "NFKC"):
            return unicodedata.normalize(self.action, found[0])
        return found[0] and (self.text + found[0] if self.action == "prepend" else self.text)


def words_of(text: str, steps: Iterable[Step]) -> list[str]:
    """As native/text/steps.h cuts them."""
    words = [text]
    for step in steps:
        changed = ([word] if at and step.first_only else step.apply(word) for at, word in enumerate(words))
        words = list(filter(None, itertools.chain.from_iterable(changed)))
    return words


def literal(text: str) -> str:
    return "".join(own if own.isalnum() or not own.isascii() else f"\\x{ord(own):02x}" for own in text)


def portable(pattern: str) -> str:
    """Of a pattern for Oniguruma, which `tokenizers` uses."""

    def translated(found: re.Match[str]) -> str:
        if found["foreign"]:
            raise Unsupported(f"the pattern {pattern!r}")
        return _matched_by(found[0]) if found["class"] else LINE_ENDS.get(found[0], found[0])

    try:
        return re.compile(TOKEN.sub(translated, pattern)).pattern
    except re.error as error:
        raise Unsupported(f"the pattern {pattern!r}") from error


@functools.cache
def digits() -> str:
    """Those of the pre-tokenizer Digits, which does not go by Oniguruma's tables."""
    runs = [run for run, _ in pre_tokenizers.Digits(individual_digits=False).pre_tokenize_str(_characters())]
    return class_of(set("".join(runs[1::2])).__contains__)


@functools.cache
def normalizable(form: Literal["NFC", "NFKC"]) -> str:
    """The characters that `tokenizers` may reorder, take apart or combine. It knows fewer than Unicode has by now."""
    decompose = (normalizers.NFD() if form == "NFC" else normalizers.NFKD()).normalize_str
    # U+0345 goes behind any other combining mark.
    asked, active = ["\u0345" + own for own in _characters()[1:]], set[str]()
    for given, found in zip(asked, decompose("\0".join(asked)).split("\0"), strict=True):
        if given != found:
            active.update(given, found)
    return class_of(active.__contains__)


def class_of(holds: Callable[[str], bool]) -> str:
    runs = (list(run) for is_held, run in itertools.groupby(_characters(), holds) if is_held)
    ranges = "".join(literal(run[0]) + (f"-{literal(run[-1])}" if run[1:] else "") for run in runs)
    return f"[{ranges}]" if ranges else "(?!)"


@functools.cache
def _matched_by(atom: str) -> str:
    others = set(normalizers.Replace(Regex(f"(?:{atom}){{1,1000}}"), "").normalize_str(_characters()))
    return class_of(lambda character: character not in others)


@functools.cache
def _characters() -> str:
    return "".join(map(chr, itertools.chain(*ASKED)))
