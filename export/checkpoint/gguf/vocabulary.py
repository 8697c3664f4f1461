"""A tokenizer from a GGUF file's vocabulary. The file only names its pre-tokenizer, so the patterns are here."""

from collections import Counter
from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from foretree.export.checkpoint.gguf.file import GgufFile

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
PREFIX = "tokenizer.ggml."
KINDS = ("gemma4", "gpt2", "llama")
ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file keeps only one of a model's end tokens, so llama.cpp knows the others by their text.
ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"}
ENDS |= {"<end_of_turn>", "<eos>", "</s>", "<turn|>"}
CALL_END = "<|tool_response>"  # Gemma 4's, which the converter does not mark as a control token

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT4 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}"
GPT4O = rf"(?:{CASED}){CONTRACTION}?|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{BLANKS}"
QWEN2 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{BLANKS}"
QWEN35 = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"
TEKKEN = rf"{CASED}|\p{{N}}|{SIGNS}[\r\n/]*|{BLANKS}"


class Splitting(NamedTuple):
    patterns: list[str]  # applied one after another
    whole_words: bool = False  # a piece that is a token is not merged from its bytes
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # NFC


# By tokenizer.ggml.pre.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting([GPT2]),
        "olmo mpt": Splitting([GPT2], composes=True),
        "minicpm5": Splitting([r"\p{N}{1,3}", GPT4], whole_words=True),
        "smollm starcoder refact": Splitting([r"\p{N}", GPT2]),
        "llama-bpe llama3 llama-v3 lfm2": Splitting([GPT4], whole_words=True, adds_bos=True),
        "smaug-bpe": Splitting([GPT4], whole_words=True),
        "dbrx": Splitting([GPT4]),
        "gpt-4o": Splitting([GPT4O]),
        "qwen2 deepseek-r1-qwen": Splitting([QWEN2], composes=True),
        "qwen35": Splitting([QWEN35], composes=True),
        "tekken": Splitting([TEKKEN], whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._kind = file.get(PREFIX + "model", str)
        if self._kind not in KINDS:
            raise file.error(f"has a tokenizer of kind {self._kind!r}, which is not supported ({', '.join(KINDS)} are)")
        self._tokens = [token or f"[EMPTY_{at}]" for at, token in enumerate(file.get_list(PREFIX + "tokens", str))]
        if twice := next((token for token, count in Counter(self._tokens).items() if count > 1), None):
            raise file.error(f"has the token {twice!r} twice")
        self._types = list(file.get_list(PREFIX + "token_type", int, len(self._tokens)))
        ends = [token for name in ("eos", "eot", "eom") if (token := self._id(name)) is not None]
        for token in ends:
            self._types[token] = TokenType.CONTROL
        ends += [at for at, token in enumerate(self._tokens) if token in ENDS and self._types[at] == TokenType.CONTROL]
        ends += [self._tokens.index(CALL_END)] if self._kind == "gemma4" and CALL_END in self._tokens else []
        self.ends = list(dict.fromkeys(ends))

    def named_tokens(self) -> dict[str, str]:
        ids = {ours: self._id(name) for ours, name in NAMED.items()}
        return {ours: self._tokens[at] for ours, at in ids.items() if at is not None and self._types[at] in ADDED}

    def tokenizer(self) -> Tokenizer:
        # As in most checkpoints, padding is left out and the added tokens at the end are not the BPE model's.
        # A draft in another form is then found to have the same vocabulary.
        count = len(self._tokens)
        for kinds in [TokenType.UNUSED], ADDED:
            while count and self._types[count - 1] in kinds:
                count -= 1
        ids = {token: at for at, token in enumerate(self._tokens[:count])}
        tokenizer, adds_bos = self._byte_level(ids) if self._kind == "gpt2" else (self._sentencepiece(ids), True)
        strips = self._kind == "llama" and self._file.get("general.architecture", str) == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=kind != TokenType.USER_DEFINED,
                    normalized=False,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, kind in zip(self._tokens, self._types, strict=True)
                if kind in ADDED
            ]
        )
        before, after = self._added_to_text("bos", adds_bos), self._added_to_text("eos", False)
        if before or after:
            tokenizer.post_processor = processors.TemplateProcessing(
                single=[*(own["id"] for own in before), "$A", *(own["id"] for own in after)],
                special_tokens=before + after,
            )
        return tokenizer

    def _id(self, name: str) -> int | None:
        if (key := f"{PREFIX}{name}_token_id") not in self._file.metadata:
            return None
        if (token := self._file.get(key, int)) in (-1, (1 << 32) - 1):  # llama.cpp's "none"
            return None
        if not 0 <= token < len(self._tokens):
            raise self._file.error(f"has {key} = {token}, but only {len(self._tokens)} tokens")
        return token

    def _added_to_text(self, name: str, by_default: bool) -> list[dict[str, object]]:
        if not self._file.get(f"{PREFIX}add_{name}_token", bool, by_default):
            return []
        if (token := self._id(name)) is None:
            raise self._file.error(f"adds a token to each text, but has no {PREFIX}{name}_token_id")
        return [{"id": name, "ids": [token], "tokens": [self._tokens[token]]}]

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        if (name := self._file.get(PREFIX + "pre", str, "default")) not in SPLITTINGS:
            raise self._file.error(
                f"has the pre-tokenizer {name!r}, which is not supported (supported: {', '.join(SPLITTINGS)})"
            )
        splitting = SPLITTINGS[name]
        tokenizer = Tokenizer(models.BPE(ids, self._listed_merges(ids), ignore_merges=splitting.whole_words))
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        unknown = next((token for token, at in ids.items() if self._types[at] == TokenType.UNKNOWN), None)
        merges = self._merges_by_score(ids) if self._kind == "llama" else self._listed_merges(ids)
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        spaces, steps = normalizers.Replace(" ", SPACE), [decoders.Replace(SPACE, " "), decoders.ByteFallback()]
        if self._file.get(PREFIX + "add_space_prefix", bool, self._kind == "llama"):
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), spaces])
            tokenizer.decoder = decoders.Sequence([*steps, decoders.Fuse(), decoders.Strip(" ", 1)])
        else:
            tokenizer.normalizer, tokenizer.decoder = spaces, decoders.Sequence([*steps, decoders.Fuse()])
        return tokenizer

    def _listed_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges = []
        for merge in self._file.get_list(PREFIX + "merges", str):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise self._file.error(f"has the merge {merge!r}, which is not of two tokens into a third")
            merges.append((left, right))
        return merges

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token of the highest score, and in a tie the first."""
        scores = self._file.get_list(PREFIX + "scores", float, len(self._tokens))
        pieces = {token: scores[at] for token, at in ids.items() if self._types[at] == TokenType.NORMAL}
        if len(set(pieces.values())) == 1:  # converted from a tokenizer.json, whose ids are in the order of merging
            pieces = {token: -ids[token] for token in pieces}
        pairs = [
            (token[:cut], token[cut:])
            for token in pieces
            for cut in range(1, len(token))
            if token[:cut] in pieces and token[cut:] in pieces
        ]
        return sorted(pairs, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
