"""The bytes that a token spells, which need not be whole characters."""

import re

import tokenizers

# Byte-level tokenizers write printable bytes as themselves, and the others as code points from 256 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_HIDDEN = [byte for byte in range(256) if byte not in _PRINTABLE]
ALPHABET = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_HIDDEN)}
BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


class Speller:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._byte_level = bool(tokenizer.decoder) and tokenizer.decoder.decode(["a", chr(256 + 32) + "b"]) == "a b"

    def __call__(self, token: int) -> bytes:
        text: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return text.encode()
        if self._byte_level and set(text) <= ALPHABET.keys():
            return bytes(map(ALPHABET.__getitem__, text))
        if BYTE_FALLBACK.fullmatch(text):
            return bytes.fromhex(text[3:5])
        return text.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
