"""Drafts from texts that the user gives, through a suffix array: eight bytes a token, however many there are."""

import bisect
import os
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from foretree.runtime.checks import list_of, path_of
from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.text.reading import read_text
from foretree.runtime.text.tokenizer import MAX_CHARACTERS
from foretree.runtime.tree import Node

MAX_TOKENS = 16 << 20
DEPTH = 16  # tokens that suffixes are sorted by
SHORTEST = 2
SAMPLES = 24  # occurrences that are counted
EVEN_ODDS_LENGTH = 5.0


def texts_of(corpus: object) -> Iterator[str]:
    for item in [corpus] if isinstance(corpus, str | os.PathLike) else list_of("corpus", corpus, "texts or Paths"):
        if not isinstance(item, str | os.PathLike):
            raise ForetreeError(f"corpus must hold texts or Paths, not {brief(item)}")
        yield item if isinstance(item, str) else read_text(path_of("corpus", item), MAX_CHARACTERS)


class CorpusDrafter(Drafter):
    name = "corpus"

    def __init__(self, documents: Iterable[list[int]]) -> None:
        parts, count = [np.zeros(1, np.uint32)], 0
        for document in documents:
            if (count := count + len(document)) > MAX_TOKENS:
                raise ForetreeError(f"the corpus has more than the limit of {MAX_TOKENS} tokens")
            parts.append(np.array([*document, -1]).astype(np.uint32) + np.uint32(1))  # 0 ends a document
        tokens = np.concatenate(parts)
        ranks = tokens.astype(np.int64)
        for doubling in range(DEPTH.bit_length() - 1):
            following = np.pad(ranks, (0, 1 << doubling))[1 << doubling :]
            ranks = np.unique(ranks << 31 | following, return_inverse=True)[1] + 1
        self._starts = (np.argsort(ranks).astype(np.uint32) * 4).data
        self._text = tokens.astype(">u4").tobytes()  # big-endian, so that bytes compare as tokens do

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        return [self._guess_after(node) for node in nodes]

    def _guess_after(self, node: Node) -> Guesses:
        ending = b"".join([(token + 1).to_bytes(4) for token in node.ending(DEPTH - 1)])
        found, least, most = (range(0), 0), SHORTEST, len(ending) // 4
        while least <= most:
            length = (least + most) // 2 if found[1] else least
            if places := self._continued(ending[-4 * length :]):
                found, least = (places, length), length + 1
            else:
                most = length - 1
        places, length = found
        ends = [self._starts[place] + 4 * length for place in places[:: len(places) // SAMPLES + 1]]
        counts = Counter([self._text[end : end + 4] for end in ends])
        confidence = length / (length + EVEN_ODDS_LENGTH)
        return [(int.from_bytes(token) - 1, confidence * count / len(ends)) for token, count in counts.most_common(2)]

    def _continued(self, pattern: bytes) -> range:
        """The places in the array where the pattern stands, with a token after it."""
        text, size = self._text, len(pattern) + 4

        def first_from(token: bytes, low: int) -> int:
            return bisect.bisect_left(self._starts, pattern + token, low, key=lambda start: text[start : start + size])

        low = first_from((1).to_bytes(4), 0)
        return range(low, first_from(b"\xff" * 4, low))
