"""A checkpoint's tokenizer, as transformers would load it."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from foretree.export.checkpoint.files import Checkpoint
from foretree.runtime.errors import ForetreeError

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# For these, transformers takes no notice of a tokenizer_class that names Llama's.
OWN_TOKENIZER = ("ministral", "mistral", "phi3", "qwen2")


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if (document := checkpoint.read_text("tokenizer.json")) is None:
        raise ForetreeError(f"the checkpoint {checkpoint.source} has no tokenizer.json")
    config, older = tokenizer_config(checkpoint), checkpoint.read_json("added_tokens.json")
    try:
        tokenizer = Tokenizer.from_str(document)
        if _llama_class(checkpoint, config) and getattr(tokenizer.model, "byte_fallback", False):
            _use_metaspace(tokenizer, config, is_code=_llama_class(checkpoint, config) == "CodeLlamaTokenizer")
        _add_tokens(tokenizer, config, older)
    except Exception as error:  # tokenizers raises plain Exception
        raise ForetreeError(f"the tokenizer of {checkpoint.source} is damaged: {error}") from error
    if config.get("split_special_tokens"):
        raise ForetreeError(f"the tokenizer of {checkpoint.source} sets split_special_tokens, which is not supported")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokenizer_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """special_tokens_map.json is the older form. It has the last word only where the config lists no added tokens."""
    config, older = checkpoint.read_json("tokenizer_config.json"), checkpoint.read_json("special_tokens_map.json")
    config = config if "added_tokens_decoder" in config else config | older
    return (LLAMA_TOKENS if _llama_class(checkpoint, config) else {}) | config


def special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Those with a name, such as bos_token."""
    extra = config.get("extra_special_tokens")
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: _text_of(value) for name, value in (named | (extra if isinstance(extra, dict) else {})).items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _text_of(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _llama_class(checkpoint: Checkpoint, config: dict[str, Any]) -> str | None:
    name = str(config.get("tokenizer_class") or checkpoint.config.get("tokenizer_class")).removesuffix("Fast")
    heeded = checkpoint.config.get("model_type") not in OWN_TOKENIZER
    return name if heeded and name in ("LlamaTokenizer", "CodeLlamaTokenizer") else None


def _use_metaspace(tokenizer: Tokenizer, config: dict[str, Any], is_code: bool) -> None:
    """Older files put a space before every span of text, also after a special token. The config says where one goes."""
    prefix_space = config.get("add_prefix_space") is not False
    scheme = "always" if config.get("legacy") and not is_code else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme if prefix_space else "never", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if prefix_space or is_code else steps)


def _add_tokens(tokenizer: Tokenizer, config: dict[str, Any], older: dict[str, Any]) -> None:
    """The tokens that only the other files know. `older` is added_tokens.json."""
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = [*special_tokens(config).values(), *map(_text_of, listed if isinstance(listed, list) else [])]
    added = config.get("added_tokens_decoder")
    if added is None:
        known = tokenizer.get_added_tokens_decoder()
        added = {
            index: {"content": text, "special": text in special} for text, index in older.items() if index not in known
        }
    for _, token in sorted(added.items(), key=lambda item: int(item[0])):
        tokenizer.add_tokens(
            [AddedToken(token["content"], **{flag: token[flag] for flag in TOKEN_FLAGS if flag in token})]
        )
    contents = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in special if text not in contents])
