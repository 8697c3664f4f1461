"""Tokenization: turns text, chat messages or ids into a prompt's token ids."""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from foretree.runtime.bundle.manifest import Text
from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.chat import repairs
from foretree.runtime.chat.forms import MARKUP
from foretree.runtime.chat.framing import Framing
from foretree.runtime.chat.messages import PICTURE, is_message, parse_messages
from foretree.runtime.chat.syntax import TAIL, Opening
from foretree.runtime.chat.template import ChatTemplates, Conversation
from foretree.runtime.checks import list_of, token_ids
from foretree.runtime.errors import ContextLengthError, ForetreeError
from foretree.runtime.pictures.parts import Part, Picture, read_picture
from foretree.runtime.pictures.placement import Placement
from foretree.runtime.request.source import NO_SOURCE, Source
from foretree.runtime.text import infill
from foretree.runtime.text.spelling import Speller
from foretree.runtime.text.stream import TextStream
from foretree.runtime.text.tidying import Tidier

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_CHARACTERS = 16 << 20
PIECE = 16384  # characters that take a few milliseconds to tokenize
TOKENS_PER_CUT = 128  # more than cutting a text can add to its count, even through a long special token
PLAIN = Framing()


class Encoded(NamedTuple):
    ids: list[int]
    opening: Opening | None  # of a chat
    source: Source = NO_SOURCE


class Tokenizer:
    def __init__(self, document: str, settings: Text, vocabulary: int, pictures: Pictures | None = None) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(document)
        self._placement = pictures and Placement(pictures, self._tokenizer.token_to_id)
        self.spelling = Speller(self._tokenizer)
        self._settings = settings
        self._vocabulary = vocabulary
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {index: token for index, token in added.items() if token.special}
        self._special_ids = {token.content: index for index, token in self._special.items()}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._markup = {text: index for text, index in self._special_ids.items() if len(text) > 2 and text in MARKUP}
        self._templates = ChatTemplates(settings, {token.content for token in added.values()})
        self._nonce = secrets.token_hex(16)
        self._literal: tuple[tokenizers.Tokenizer, dict[int | None, int]] | None = None  # made on first use

    def encode(
        self, prompt: object, framing: Framing = PLAIN, context: int | None = None, add_special_tokens: bool = True
    ) -> Encoded:
        """With a `context`, a prompt that is empty or too long is refused."""
        opening, source = None, NO_SOURCE
        if isinstance(prompt, str):
            ids = _encode_text(self._tokenizer, prompt, add_special_tokens, context) if prompt else []
        else:
            items = list_of("prompt", prompt, "chat messages or token ids, or else text")
            if items and is_message(items[0]):
                ids, opening, source = self._encode_chat(items, framing, context)
            else:
                require_fit(len(items), context)  # before each is checked
                ids = token_ids("the prompt", items, self._vocabulary)
        if not opening:
            framing.require_none()
        return Encoded(self._checked(ids, context), opening, source)

    def encode_infill(self, before: object, after: object, context: int) -> tuple[list[int], set[int]]:
        """The prompt for the text between these two, and the tokens that end it."""
        if not isinstance(before, str) or not isinstance(after, str):
            raise ForetreeError("suffix must be text, and goes with a prompt that is text")
        if (form := infill.infill_form(self._tokenizer.token_to_id)) is None:
            if after:
                raise ForetreeError("suffix needs a model with fill-in tokens, such as <|fim_middle|>: this has none")
            return self.encode(before, context=context).ids, set()
        ids, _ = self._encode_framed([before, after], lambda sides: form.write(*sides), True, context)
        ends = map(self._tokenizer.token_to_id, [*form, *infill.ENDS])
        return self._checked(ids, context), {token for token in ends if token is not None}

    def read_picture(self, part: Part) -> Picture:
        """For a later prompt. It is decoded now, so that an error comes at once and names its file."""
        cache, picture = self._require_placement().cache, read_picture(part)
        if isinstance(picture.content, bytes):
            cache.tiled(picture)
        return picture

    def forget_pictures(self) -> None:
        if self._placement:
            self._placement.cache.clear()

    def as_question(self, prompt: str | list[Any]) -> str | list[Any]:
        """Text becomes a user's message, if the model chats."""
        chats = self._settings.chat_template and isinstance(prompt, str)
        return [{"role": "user", "content": prompt}] if chats else prompt

    def document(self) -> tuple[str, int, int]:
        """The tokenizer as JSON, the count of its ids, and the model's."""
        return self._tokenizer.to_str(), max(self._tokenizer.get_vocab().values()) + 1, self._vocabulary

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def stream(
        self, lead: Sequence[int], stops: Collection[str], markup: bool = False, verbatim: bool = False
    ) -> TextStream:
        """A stream of the text that continues the tokens `lead`.

        With `markup`, it keeps a reply's tags. With `verbatim`, it keeps every space, as a grammar has seen them.
        """
        named = {text: self._special_ids[text] for stop in stops for text in self._special_text.findall(stop)}
        kept = named | self._markup if markup else named
        tidier = Tidier() if self._settings.tidies_spaces and not verbatim else None
        return TextStream(self._tokenizer.decode, self.spelling, self._is_silent, lead, stops, kept, tidier)

    def _is_silent(self, token: int) -> bool:
        return token in self._special or self._tokenizer.id_to_token(token) is None

    def _checked(self, ids: list[int], context: int | None) -> list[int]:
        require_fit(len(ids), context)
        if ids and max(ids) >= self._vocabulary:
            text = self._tokenizer.id_to_token(max(ids))
            raise ForetreeError(
                f"the prompt holds the token {text!r}, which the model's {self._vocabulary} do not include"
            )
        return ids

    def _require_placement(self) -> Placement:
        if not self._placement:
            raise ForetreeError("this model reads only text, and takes no pictures")
        return self._placement

    def _encode_chat(self, given: list[object], framing: Framing, context: int | None) -> Encoded:
        messages, parts = parse_messages(given)
        pictures = self._require_placement().read(parts, context) if parts else []
        uses_tools = framing.tools is not None or any("tool_calls" in message for message in messages)
        template = self._templates.choose(framing.template_arguments.get("chat_template"), uses_tools)
        conversation = Conversation(
            repairs.with_note(messages, framing.note),
            None if framing.tools is None else [tool.listing for tool in framing.tools],
            [tool.definition for tool in framing.tools or []],
            framing.template_arguments,
            framing.next_step,
        )
        render = template.render_unfinished if framing.continues else template.render

        def frame(fields: list[Any]) -> str:
            rendered = render(Conversation(*fields))
            return self._require_placement().expand(rendered, pictures) if pictures else rendered

        ids, text = self._encode_framed(list(conversation), frame, False, context)
        begun = messages[-1]["content"].replace(PICTURE, "") if framing.continues else None
        if begun and not text[-1:].isspace():  # the template has trimmed it
            begun = begun.rstrip()
        source = self._require_placement().locate(ids, pictures) if pictures else NO_SOURCE
        return Encoded(ids, Opening(template, text[-TAIL:], begun, messages), source)

    def _encode_framed(
        self, given: Any, frame: Callable[[Any], str], add_special_tokens: bool, context: int | None
    ) -> tuple[list[int], str]:
        """Special-token text in what is given stays text: it is hidden while the frame adds the real special tokens."""
        hidden: list[str] = []
        framed = frame(self._hide_special_text(given, hidden))
        if not hidden:
            return _encode_text(self._tokenizer, framed, add_special_tokens, context), framed
        literal, real_ids = self._literal = self._literal or self._literal_tokenizer()
        text = self._special_text.sub(lambda found: self._alias(self._special_ids[found[0]]), framed)
        text = re.sub(rf"{self._nonce}h(\d+)h", lambda found: hidden[int(found[1])], text)
        return [
            real_ids.get(token, token) for token in _encode_text(literal, text, add_special_tokens, context)
        ], framed

    def _hide_special_text(self, value: Any, hidden: list[str]) -> Any:
        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{self._nonce}h{len(hidden) - 1}h"

        def inner(item: Any) -> Any:
            return self._hide_special_text(item, hidden)

        if isinstance(value, str):
            return self._special_text.sub(hide, value)
        if isinstance(value, dict):
            return {inner(key): inner(item) for key, item in value.items()}
        return list(map(inner, value)) if isinstance(value, list) else value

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
