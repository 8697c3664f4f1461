"""A checkpoint's tokenizer, chat template, end tokens and generation defaults."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from foretree.export.checkpoint import Checkpoint
from foretree.runtime.errors import ForetreeError
from foretree.runtime.manifest import Text
from foretree.runtime.options import Options

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if (document := checkpoint.read_text("tokenizer.json")) is None:
        raise ForetreeError(f"the checkpoint {checkpoint.source} has no tokenizer.json")
    added = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    named = _special_tokens(checkpoint).values()
    try:
        tokenizer = Tokenizer.from_str(document)
        # transformers adds the tokens that only tokenizer_config.json knows.
        for _, token in sorted(added.items(), key=lambda item: int(item[0])):
            flags = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
    except Exception as error:  # tokenizers raises plain Exception
        raise ForetreeError(f"the tokenizer of {checkpoint.source} is damaged: {error}") from error
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens(
        [text for text in named if text not in known and tokenizer.token_to_id(text) is not None]
    )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_text_settings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Text:
    generation = checkpoint.read_json("generation_config.json")
    special = _special_tokens(checkpoint)
    ends = generation.get("eos_token_id")
    if ends is None:
        ends = checkpoint.config.get("eos_token_id")
    if ends is None and "eos_token" in special:
        ends = tokenizer.token_to_id(special["eos_token"])
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if not all(type(token) is int and token >= 0 for token in ends):
        raise ForetreeError(f"eos_token_id of {checkpoint.source} must be token ids, not {ends}")
    return Text(
        chat_template=_chat_template(checkpoint),
        special_tokens=special,
        end_tokens=ends,
        defaults=_defaults(checkpoint, generation),
    )


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    stated = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in stated.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _chat_template(checkpoint: Checkpoint) -> str | None:
    template = checkpoint.read_text("chat_template.jinja")
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = template or checkpoint.read_json(name).get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    if template is not None and not isinstance(template, str):
        raise ForetreeError(f"the chat template of {checkpoint.source} must be text")
    return template


def _defaults(checkpoint: Checkpoint, generation: dict[str, Any]) -> dict[str, int | float]:
    """Only what the checkpoint states, and greedy unless it asks to sample."""
    names, defaults = ["repetition_penalty"], {}
    if generation.get("do_sample"):
        names, defaults = [*names, "temperature", "top_k", "top_p", "min_p"], {"temperature": 1.0}
    defaults |= {name: generation[name] for name in names if generation.get(name) is not None}
    try:
        Options.parse(defaults, vocabulary=1)
    except ForetreeError as error:
        raise ForetreeError(f"generation_config.json of {checkpoint.source}: {error}") from error
    return dict(defaults)
