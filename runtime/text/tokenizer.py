"""Tokenization: turns text, chat messages or ids into a prompt's token ids."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tokenizers

from foretree.runtime.bundle.manifest import Text
from foretree.runtime.checks import choice, list_of, token_ids
from foretree.runtime.errors import ContextLengthError, ForetreeError, brief
from foretree.runtime.text.spelling import Speller
from foretree.runtime.text.stream import TextStream
from foretree.runtime.text.template import render_chat

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_NESTING = 64
MAX_CHARACTERS = 16 << 20
PIECE = 16384  # characters that take a few milliseconds to tokenize
TOKENS_PER_CUT = 128  # more than cutting a text can add to its count, even through a long special token


class Tokenizer:
    def __init__(self, document: str, settings: Text, vocabulary: int) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(document)
        self.spelling = Speller(self._tokenizer)
        self._settings = settings
        self._vocabulary = vocabulary
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {index: token for index, token in added.items() if token.special}
        self._special_ids = {token.content: index for index, token in self._special.items()}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._nonce = secrets.token_hex(16)
        self._literal: tuple[tokenizers.Tokenizer, dict[int | None, int]] | None = None  # made on first use

    def encode(
        self, prompt: object, tools: object = None, template_arguments: object = None, context: int | None = None
    ) -> tuple[list[int], bool]:
        """The ids, and whether the prompt is a chat. With a `context`, one that is empty or too long is refused."""
        chat = False
        if isinstance(prompt, str):
            ids = _encode_text(self._tokenizer, prompt, True, context) if prompt else []
        else:
            items = list_of("prompt", prompt, "chat messages or token ids, or else text")
            if chat := bool(items) and isinstance(items[0], Mapping):
                ids = self._encode_chat(_chat_variables(items, tools, template_arguments), context)
            else:
                require_fit(len(items), context)  # before each is checked
                ids = token_ids("the prompt", items, self._vocabulary)
        require_fit(len(ids), context)
        if not chat and (tools or template_arguments):
            raise ForetreeError("tools and chat_template_kwargs go with chat messages, not with text or token ids")
        if ids and max(ids) >= self._vocabulary:
            text = self._tokenizer.id_to_token(max(ids))
            raise ForetreeError(
                f"the prompt holds the token {text!r}, which the model's {self._vocabulary} do not include"
            )
        return ids, chat

    def as_question(self, prompt: str | list[Any]) -> str | list[Any]:
        """Text becomes a user's message, if the model chats."""
        chats = self._settings.chat_template and isinstance(prompt, str)
        return [{"role": "user", "content": prompt}] if chats else prompt

    def document(self) -> tuple[str, int, int]:
        """The tokenizer as JSON, the count of its ids, and the model's."""
        return self._tokenizer.to_str(), max(self._tokenizer.get_vocab().values()) + 1, self._vocabulary

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def stream(self, lead: Sequence[int], stops: Collection[str]) -> TextStream:
        """A stream of the text that continues the tokens `lead`."""
        named = {text: self._special_ids[text] for stop in stops for text in self._special_text.findall(stop)}
        return TextStream(self._tokenizer.decode, self.spelling, self._is_silent, lead, stops, named)

    def _is_silent(self, token: int) -> bool:
        return token in self._special or self._tokenizer.id_to_token(token) is None

    def _template_for(self, given: dict[str, Any]) -> str:
        """As transformers chooses among named templates."""
        settings = self._settings
        named = settings.named_templates | ({"default": settings.chat_template} if settings.chat_template else {})
        if settings.named_templates and (wanted := given.get("chat_template")) is not None:
            return named[choice("chat_template", wanted, named)]
        if given.get("tools") is not None and "tool_use" in named:
            return named["tool_use"]
        if settings.chat_template is not None:
            return settings.chat_template
        if named:
            raise ForetreeError(f"this model has no default chat template: set chat_template to one of {list(named)}")
        raise ForetreeError("this model has no chat template: pass the prompt as text")

    def _encode_chat(self, given: dict[str, Any], context: int | None) -> list[int]:
        """Special-token text in a message stays text: it is hidden while the template adds the real special tokens."""
        hidden: list[str] = []
        variables = {**self._settings.special_tokens, **self._hide_special_text(given, hidden, 0)}
        text = render_chat(self._template_for(given), variables)
        if not hidden:
            return _encode_text(self._tokenizer, text, False, context)
        literal, real_ids = self._literal = self._literal or self._literal_tokenizer()
        text = self._special_text.sub(lambda found: self._alias(self._special_ids[found[0]]), text)
        text = re.sub(rf"{self._nonce}h(\d+)h", lambda found: hidden[int(found[1])], text)
        return [real_ids.get(token, token) for token in _encode_text(literal, text, False, context)]

    def _hide_special_text(self, value: Any, hidden: list[str], depth: int) -> Any:
        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{self._nonce}h{len(hidden) - 1}h"

        def inner(item: Any) -> Any:
            return self._hide_special_text(item, hidden, depth + 1)

        if depth > MAX_NESTING:
            raise ForetreeError(f"a chat message is nested more than {MAX_NESTING} deep")
        if isinstance(value, str):
            return self._special_text.sub(hide, value)
        if isinstance(value, Mapping):
            return {inner(key): inner(item) for key, item in value.items()}
        return [inner(item) for item in value] if isinstance(value, list | tuple) else value

    def _alias(self, token: int | None) -> str:
        return f"<{self._nonce}s{token}>"

    def _literal_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """One that knows special tokens only by unguessable aliases; and each alias's real id."""
        literal = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        literal.encode_special_tokens = True
        literal.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(index), lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized
                )
                for index, real in self._special.items()
            ]
        )
        return literal, {literal.token_to_id(self._alias(index)): index for index in self._special}


def require_fit(count: int, context: int | None) -> None:
    if context is not None and not count:
        raise ForetreeError("the prompt is empty")
    if context is not None and count > context:
        raise ContextLengthError(f"the prompt has {count} tokens, more than the context of {context}")


def _encode_text(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool, context: int | None
) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ForetreeError(f"the prompt is not valid Unicode, at character {error.start}") from error
    if len(text) <= PIECE:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
    if context is not None:
        _refuse_if_far_too_long(tokenizer, text, context)
    if len(text) > MAX_CHARACTERS:
        raise ForetreeError(f"the prompt has {len(text)} characters, more than the limit of {MAX_CHARACTERS}")
    # Only the batch form lets other threads run meanwhile.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _refuse_if_far_too_long(tokenizer: tokenizers.Tokenizer, text: str, context: int) -> None:
    """Counts a piece at a time, so that the work is bounded by the context and not by the text."""
    least = 0
    for start in range(0, min(len(text), MAX_CHARACTERS), PIECE):
        least += len(tokenizer.encode(text[start : start + PIECE], add_special_tokens=False)) - TOKENS_PER_CUT
        if least > context and start + PIECE < len(text):
            raise ContextLengthError(f"the prompt has over {least} tokens, more than the context of {context}")


def _chat_variables(messages: list[object], tools: object, arguments: object) -> dict[str, Any]:
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise ForetreeError(f"chat_template_kwargs must be a dict with names as keys, not {brief(arguments)}")
    variables = {**arguments, "messages": list(map(_checked_message, messages))}
    if tools is not None:
        variables["tools"] = list_of("tools", tools, "JSON schemas of functions")
        if not all(isinstance(tool, Mapping) for tool in variables["tools"]):
            raise ForetreeError(f"tools must be a list of JSON schemas of functions, not {brief(tools)}")
    return variables


def _checked_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ForetreeError(f"a chat message must be a dict with a role and content, not {brief(message)}")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ForetreeError(f"only text is supported in a message's content, not {brief(content)}")
        return {**message, "content": "".join(part["text"] for part in content)}
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ForetreeError(f"a chat message's content must be text, not {brief(content)}")
    return dict(message)
