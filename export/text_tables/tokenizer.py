"""Reduces a BPE tokenizer to steps and sorted tables, and holds those to the tokenizer itself."""

import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from foretree.export.text_tables.steps import ANY, Step, Unsupported, digits, literal, normalizable, portable, words_of
from foretree.runtime.chat.forms import MARKUP
from foretree.runtime.text.spelling import ALPHABET, BYTE_FALLBACK

Json = dict[str, Any]
Tables = dict[str, NDArray[Any]]

SILENT, BYTE, TAG = 1, 2, 4  # a token's flags: it has no text in a stream; it is a byte of fallback; it marks a reply
BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
PROBES = [
    "Hello, world! It's 12345.67 o'clock; WE'LL see\r\n\n  if (x_1 >= y) {\n\treturn -1;\n}   ",
    "  déjà vu, de\u0301ja\u0300 ﬁn Ⅷ ½ ٣٤ ſ'ſ\u00a0a\u3000b\u2028c\u180ed\x1fe\x00f ▁g▁▁ ",
    "日本語のテキスト、한국어 \u1112\u1161\u11ab हिन्दी עברית Привет ǅ 👩\u200d👧 \U00031350\U0001e4f0 a\u1ac1\u0323",
]


def describe_tokenizer(tokenizer: Tokenizer) -> tuple[Json, Tables]:
    document = json.loads(tokenizer.to_str())
    model = document["model"]
    if model["type"] != "BPE":
        raise Unsupported(f"a {model['type']} tokenizer")
    for option in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(option):
            raise Unsupported(f"a tokenizer with {option}")
    cutters = list(_parts(document["pre_tokenizer"], "pretokenizers"))
    byte_level = bool(cutters) and cutters[-1]["type"] == "ByteLevel"
    if any(own["type"] == "ByteLevel" for own in cutters[:-1]) or (byte_level and model.get("byte_fallback")):
        raise Unsupported("a pre-tokenizer or byte fallback behind ByteLevel")
    normalizer = [_normalizing(own) for own in _parts(document["normalizer"], "normalizers")]
    pre_tokenizer = [step for own in cutters for step in _cutting(own)]
    spellings, flags, strips = _spellings(tokenizer, list(_parts(document["decoder"], "decoders")))
    _check_words(tokenizer, normalizer, pre_tokenizer, byte_level)
    _check_decoding(tokenizer, spellings, strips)

    framed, added = tokenizer.encode("a"), [_added(own, normalizer) for own in document["added_tokens"]]
    inner = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None] or [len(framed)]
    probes = [*PROBES, *(f"{own['content']} a \n{own['content']}b" for own in document["added_tokens"][:4])]
    description = {
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "added": added,
        "before": framed.ids[: inner[0]],
        "after": framed.ids[inner[-1] + 1 :],
        "byte_level": byte_level,
        "ignore_merges": bool(model.get("ignore_merges")),
        "unknown": model["vocab"].get(model.get("unk_token"), -1),
        "fuse_unknown": bool(model.get("fuse_unk")),
        "strips": strips,
        "checks": [[text, tokenizer.encode(text).ids] for text in probes],
    }
    tables = _strings("spellings", spellings) | {"flags": np.array(flags, np.uint8)}
    return description, tables | _model_tables(model, byte_level)


def _parts(component: Json | None, key: str) -> Iterator[Json]:
    if component and component["type"] == "Sequence":
        for own in component[key]:
            yield from _parts(own, key)
    elif component:
        yield component


def _pattern(component: Json) -> str:
    pattern = component["pattern"]
    return literal(pattern["String"]) if "String" in pattern else portable(pattern["Regex"])


def _normalizing(component: Json) -> Step:
    match component["type"]:
        case "NFC" | "NFKC" as form:
            return Step(form, normalizable(form) + "++")
        case "Replace":
            return Step("replace", _pattern(component), component["content"])
        case "Prepend":
            return Step("prepend", rf"\A{ANY}", component["prepend"])
    raise Unsupported(f"the normalizer {component['type']}")


def _cutting(component: Json) -> Iterator[Step]:
    match component:
        case {"type": "ByteLevel"}:
            yield from [Step("prepend", r"\A[^ ]", " ")] if component["add_prefix_space"] else []
            yield from [Step("split", portable(BYTE_LEVEL_WORDS))] if component["use_regex"] else []
        case {"type": "Digits"}:
            yield Step("split", digits() + ("" if component["individual_digits"] else "+"))
        case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
            yield Step("replace", " ", space)
            yield from [Step("prepend", rf"\A[^{literal(space)}]", space, scheme == "first")] * (scheme != "never")
            yield from [Step("split", f"{literal(space)}[^{literal(space)}]*")] * component["split"]
        case {"type": "Split", "behavior": "Isolated"}:
            yield Step("split", _pattern(component))
        case {"type": "Split", "behavior": "Removed", "invert": True}:
            yield Step("keep", _pattern(component))
        case {"type": "Split", "behavior": "MergedWithPrevious", "invert": False, "pattern": {"String": " "}}:
            yield Step("split", "[^ ]+ ?| ")
        case _:
            raise Unsupported(f"the pre-tokenizer {component['type']} {component.get('behavior', '')}".strip())


def _added(token: Json, normalizer: list[Step]) -> list[object]:
    if token["single_word"]:
        raise Unsupported(f"the added token {token['content']!r}, which is only for a whole word")
    text = "".join(words_of(token["content"], normalizer if token["normalized"] else []))
    return [text, *(token[name] for name in ("id", "special", "normalized", "lstrip", "rstrip"))]


def _raw(piece: str) -> bytes | None:
    return bytes(map(ALPHABET.__getitem__, piece)) if ALPHABET.keys() >= set(piece) else None


def _model_tables(model: Json, byte_level: bool) -> Tables:
    ids = model["vocab"]
    spelled = ((_raw(piece) if byte_level else piece.encode(), token) for piece, token in ids.items())
    pieces = sorted((piece, token) for piece, token in spelled if piece)
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = {(ids[left], ids[right]): (rank, ids[left + right]) for rank, (left, right) in enumerate(pairs)}
    fallback = [ids.get(f"<0x{byte:02X}>", -1) if model.get("byte_fallback") else -1 for byte in range(256)]
    return _strings("pieces", [piece for piece, _ in pieces]) | {
        "piece_tokens": np.array([token for _, token in pieces], np.int32),
        "merges": np.array([(*pair, *merge) for pair, merge in sorted(merges.items())], np.int32).reshape(-1, 4),
        "fallback": np.array(fallback, np.int32),
    }


def _strings(name: str, strings: list[bytes]) -> Tables:
    ends = np.cumsum([0, *map(len, strings)], dtype=np.int32)
    return {name: np.frombuffer(b"".join(strings), np.uint8), f"{name}_starts": ends}


def _spellings(tokenizer: Tokenizer, decoders: list[Json]) -> tuple[list[bytes], list[int], str]:
    """Each token's bytes and flags, and which spaces the decoder takes off a text's start."""
    kinds, space, strips = [own["type"] for own in decoders], " ", "nothing"
    match decoders:
        case [{"type": "ByteLevel"}]:
            pass
        case [{"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}]:
            strips = "nothing" if scheme == "never" else "first token's spaces"
        case [{"type": "Replace", "pattern": {"String": space}, "content": " "}, *rest] if kinds[1:] in (
            ["ByteFallback", "Fuse"],
            ["ByteFallback", "Fuse", "Strip"],
        ):
            strips = "one space" if rest[-1] == {"type": "Strip", "content": " ", "start": 1, "stop": 0} else "nothing"
        case _:
            raise Unsupported(f"a tokenizer that decodes by {', '.join(kinds) or 'joining with spaces'}")
    special = {token for token, own in tokenizer.get_added_tokens_decoder().items() if own.special}
    spellings, flags = [], []
    for token in range(max(tokenizer.get_vocab().values()) + 1):
        text = tokenizer.id_to_token(token) or ""
        is_byte = "ByteFallback" in kinds and bool(BYTE_FALLBACK.fullmatch(text))
        raw = bytes.fromhex(text[3:5]) if is_byte else _raw(text) if kinds == ["ByteLevel"] else None
        spellings.append(raw or text.replace(space, " ").encode())
        is_tag = token in special and len(text) > 2 and text in MARKUP
        flags.append(SILENT * (token in special or not text) + BYTE * is_byte + TAG * is_tag)
    return spellings, flags, strips


def _check_words(tokenizer: Tokenizer, normalizer: list[Step], pre_tokenizer: list[Step], byte_level: bool) -> None:
    for text in PROBES:
        normal = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        cut = tokenizer.pre_tokenizer.pre_tokenize_str(normal) if tokenizer.pre_tokenizer else [(normal, None)]
        theirs = [_raw(word) if byte_level else word.encode() for word, _ in cut]
        if [word.encode() for word in words_of(text, normalizer + pre_tokenizer)] != theirs:
            raise Unsupported(f"the way in which this tokenizer cuts {text!r}")


def _check_decoding(tokenizer: Tokenizer, spellings: list[bytes], strips: str) -> None:
    """On tokens that are whole characters. The bytes of the others are settled by their form."""
    chooser, known = random.Random(0), [token for token, own in enumerate(spellings) if own and own.isascii()]
    spaced = [token for token in known if spellings[token].strip() != spellings[token]] or known
    for _ in range(200 if known else 0):
        tokens = [chooser.choice(own) for own in chooser.choices([known, spaced], k=3)]
        first, *rest = (spellings[token].decode() for token in tokens)
        if strips != "nothing":
            first = first.removeprefix(" ") if strips == "one space" else first.replace(" ", "")
        if "".join([first, *rest]) != tokenizer.decode(tokens, skip_special_tokens=False):
            raise Unsupported(f"the way in which this tokenizer decodes the tokens {tokens}")
