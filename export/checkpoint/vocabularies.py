"""Relates a draft model's vocabulary to the target's, by the bytes that each token spells."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from foretree.runtime.bundle.archives import write_archive
from foretree.runtime.drafters.neural.vocabulary import MAX_PIECES
from foretree.runtime.text.spelling import BYTE_FALLBACK, Speller


def share_a_vocabulary(target: Tokenizer, draft: Tokenizer) -> bool:
    """Either side may have extra added tokens: a draft that misreads one only guesses worse."""
    return bool(target.get_vocab(with_added_tokens=False) == draft.get_vocab(with_added_tokens=False))


def write_vocabulary_map(
    path: Path, target: Tokenizer, target_size: int, draft: Tokenizer, draft_size: int, end: int
) -> None:
    """A special token reads as a line break to the draft, and the draft's own stand for the target's `end`."""
    target_bytes, draft_bytes = _spellings(target, target_size), _spellings(draft, draft_size)
    target_ids, draft_ids = ({text: token for token, text in own.items()} for own in (target_bytes, draft_bytes))
    pieces, counts = np.zeros((target_size, MAX_PIECES), np.int32), np.ones(target_size, np.int32)
    for token in range(target_size):
        if found := _spell(target_bytes.get(token, b"\n"), draft_ids)[-MAX_PIECES:]:
            pieces[token, : len(found)], counts[token] = found, len(found)
    to_target = [(_spell(draft_bytes.get(token, b""), target_ids) or [end])[0] for token in range(draft_size)]
    arrays = {"to_target": np.array(to_target, np.int32), "pieces": pieces, "counts": counts}
    write_archive(path, "vocabulary bridge", "", arrays.items())
    path.chmod(0o644)


def write_reduced_vocabulary(path: Path, to_target: NDArray[np.int32]) -> None:
    write_archive(path, "vocabulary bridge", "", [("to_target", to_target)])
    path.chmod(0o644)


def _spell(text: bytes, ids: dict[bytes, int]) -> list[int]:
    """Longest match first. A byte that no token starts with is left out."""
    tokens = []
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in ids), 0)
        tokens += [ids[text[:size]]] if size else []
        text = text[size or 1 :]
    return tokens


def _spellings(tokenizer: Tokenizer, size: int) -> dict[int, bytes]:
    """Of the tokens that are not special. Where two spell the same, the one that is not a byte fallback comes last."""
    spell, added = Speller(tokenizer), tokenizer.get_added_tokens_decoder()
    tokens = [token for token in range(size) if spell(token) and not (token in added and added[token].special)]
    tokens.sort(key=lambda token: not BYTE_FALLBACK.fullmatch(tokenizer.id_to_token(token) or ""))
    return {token: spell(token) for token in tokens}
