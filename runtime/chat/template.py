"""Fits a conversation to a chat template.

What a template drops without a word is found once, by rendering small conversations. What it refuses is found by
trying. Either way its own wording is used wherever it has one, and ours only for the rest.
"""

import dataclasses
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import NamedTuple

from foretree.runtime.bundle.manifest import Text
from foretree.runtime.chat import repairs
from foretree.runtime.chat.forms import BARE_JSON, CALL_FORMS, TAGGED_JSON, THOUGHT_FORMS, CallForm, ThoughtForm
from foretree.runtime.chat.messages import Message, with_parts
from foretree.runtime.chat.tools import Json, parse_tools
from foretree.runtime.checks import choice
from foretree.runtime.errors import ForetreeError
from foretree.runtime.text.template import render_chat

Variables = Callable[[list[Message], list[Json]], Json]

# The ways in which templates take tools: transformers', the first SmolLM3's, FireFunction's and Phi-4's.
TOOL_VARIABLES: list[Variables] = [
    lambda messages, tools: {"tools": tools},
    lambda messages, tools: {"xml_tools": tools},
    lambda messages, tools: {"functions": _as_text(tools), "datetime": date.today().strftime("%b %d %Y")},
    lambda messages, tools: {"messages": _with_tools_in_system(messages, tools)},
]
# Tried in this order, each on top of those before, for as long as the template raises. The first changes nothing.
REPAIRS: list[Callable[[list[Message]], list[Message]]] = [
    list,
    repairs.with_plain_ids,
    repairs.with_alternating_roles,
    repairs.with_empty_thoughts,
    repairs.with_results_answered,
    repairs.with_results_joined,
]

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "zq_tool", "description": "A tool", "parameters": _CITY}}
_QUESTION = {"role": "user", "content": "zq_question"}


class Conversation(NamedTuple):
    """All in JSON's types."""

    messages: list[Message]
    tools: list[Json] | None  # as they were given
    definitions: list[Json]  # of the same tools, each with a name, a description and parameters
    arguments: Json  # of the template
    next_step: str  # what follows results that are put in our words


class CallStyle(NamedTuple):
    arguments_as_text: bool
    no_content: bool


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], added_tokens: Collection[str]) -> None:
        self._source, self._special_tokens, self._added_tokens = source, special_tokens, added_tokens

    def render(self, conversation: Conversation) -> str:
        first_error = None
        for variables in self._attempts(conversation):
            try:
                return self._render(conversation.arguments | variables, self._wants_parts)
            except ForetreeError as error:
                first_error = first_error or error
        assert first_error
        raise first_error

    def render_unfinished(self, conversation: Conversation) -> str:
        """Up to the end of the last message's content, so that the model goes on with it."""
        *earlier, last = conversation.messages
        if "tool_calls" in last:
            raise ForetreeError("continue_final_message cannot continue a message that has tool_calls")
        mark = f"zq{secrets.token_hex(16)}"
        marked = conversation._replace(
            messages=[*earlier, last | {"content": f"{last['content']}{mark} "}],
            arguments=conversation.arguments | {"add_generation_prompt": False},
        )
        text, found, rest = self.render(marked).rpartition(mark)
        if not found:
            raise ForetreeError("continue_final_message cannot work: the chat template leaves that message out")
        return text if rest.startswith(" ") else text.rstrip()  # as the template would have trimmed it

    def has_token(self, tag: str) -> bool:
        return tag in self._added_tokens

    @cached_property
    def thought_forms(self) -> list[ThoughtForm]:
        return [form for form in THOUGHT_FORMS if any(tag in self._source or self.has_token(tag) for tag in form)]

    @cached_property
    def lists_tools(self) -> Variables | None:
        return next((way for way in TOOL_VARIABLES if "zq_tool" in self._probe([_QUESTION], way)), None)

    @cached_property
    def call_form(self) -> CallForm | None:
        """The model's own, if its template shows or names one that we know."""
        if not self._call_style:
            known = [form for form in CALL_FORMS if form.open.startswith(("<", "["))] if self.lists_tools else []
            named = [form for form in known if form.open in self._source]
            return next(iter(named or [form for form in known if self.has_token(form.open)]), None)
        text = self._probe(_exchange(1, self._call_style)).rpartition(_QUESTION["content"])[2]
        tools = {tool.name: tool for tool in parse_tools([_TOOL])}
        for form in CALL_FORMS:
            for found in re.finditer(re.escape(form.open), text):
                with suppress(ValueError):
                    if form.notation.read(text, found.end(), tools)[0] == [("zq_tool", {"city": "zq_city0"})]:
                        return dataclasses.replace(form, leading=False) if form is BARE_JSON else form
        return None

    @cached_property
    def shows_parallel_calls(self) -> bool:
        text = self._probe(_exchange(2, self._call_style)) if self._call_style else ""
        return all(f"zq_city{at}" in text for at in range(2))

    @property
    def has_unknown_calls(self) -> bool:
        return bool(self.lists_tools and self._call_style and not self.call_form)

    def _render(self, variables: Json, as_parts: bool) -> str:
        messages = [with_parts(message, as_parts) for message in variables["messages"]]
        return render_chat(self._source, {**self._special_tokens, **variables, "messages": messages})

    def _attempts(self, conversation: Conversation) -> Iterator[Json]:
        """The template's variables, the least changed first."""
        tools, way = conversation.tools, self.lists_tools or TOOL_VARIABLES[0]
        if not self._answers:  # it needs arguments of its own, so nothing is known about it
            yield {"messages": conversation.messages} | ({} if tools is None else {"tools": tools})
            return
        usual = [{"type": "function", "function": each} for each in conversation.definitions]
        # Our words come last, for a template that fails on a tool's schema or on a call's arguments.
        for own_wording in True, False:
            messages = self._fit(conversation, own_wording)
            for repair in REPAIRS:
                messages, listed = repair(messages), (tools or []) if repair is list else usual
                if tools is None or not own_wording:
                    yield {"messages": messages}
                yield {"messages": messages} | way(messages, listed if own_wording and self.lists_tools else [])

    def _fit(self, conversation: Conversation, own_wording: bool) -> list[Message]:
        messages, definitions = conversation.messages, conversation.definitions
        has_calls = any("tool_calls" in message for message in messages)
        if any(message["role"] == "tool" for message in messages):
            is_kept = self._shows_results and (self._knows_results or not (has_calls or definitions))
            if not (own_wording and is_kept):
                messages = repairs.with_results_from_the_user(messages, conversation.next_step)
        if has_calls and own_wording and self._call_style:
            messages = messages if self.shows_parallel_calls else repairs.with_one_call_a_turn(messages)
            messages = repairs.with_calls_as(messages, *self._call_style)
        elif has_calls:
            messages = repairs.with_calls_in_content(messages, (own_wording and self._written_form) or TAGGED_JSON)
        if definitions and not (own_wording and self.lists_tools):
            messages = repairs.with_tools_described(messages, definitions)
        places = [at for at, message in enumerate(messages) if message["role"] == "system"]
        if places and not self._shows_system:
            return repairs.without_system(messages)
        return repairs.with_one_system(messages) if any(places) and not self._shows_any_system else messages

    @property
    def _written_form(self) -> CallForm | None:
        """Granite 3 opens a call as Phi-4 does, and never closes it."""
        if (form := self.call_form) and self.has_token(form.open) and not self.has_token(form.close):
            return dataclasses.replace(form, close="")
        return form

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates for pictures drop a content that is plain text."""
        for as_parts in False, True:
            with suppress(ForetreeError):
                if _QUESTION["content"] in self._render({"messages": [_QUESTION]}, as_parts):
                    return as_parts
        return False

    @cached_property
    def _answers(self) -> bool:
        return bool(self._probe([_QUESTION], None) or self.lists_tools)

    @cached_property
    def _shows_system(self) -> bool:
        return "zq_system" in self._probe([{"role": "system", "content": "zq_system"}, _QUESTION])

    @cached_property
    def _shows_any_system(self) -> bool:
        system = [{"role": "system", "content": f"zq_system{at}"} for at in range(3)]
        text = self._probe([*system[:2], _QUESTION, {"role": "assistant", "content": "Yes"}, system[2], _QUESTION])
        return all(message["content"] in text for message in system)

    @cached_property
    def _call_style(self) -> CallStyle | None:
        """How the template wants calls; None if it does not show them."""
        styles = [CallStyle(as_text, no_content) for no_content in (False, True) for as_text in (False, True)]
        return next((style for style in styles if "zq_city0" in self._probe(_exchange(1, style))), None)

    @cached_property
    def _shows_results(self) -> bool:
        return "zq_result0" in self._probe(_exchange(1, self._call_style or CallStyle(False, False)))

    @property
    def _knows_results(self) -> bool:
        """Many templates print any role's name, though the model has never seen one called "tool"."""
        return bool(self.lists_tools or self._call_style or re.search("['\"]tool['\"]", self._source))

    def _probe(self, messages: list[Message], way: Variables | bool | None = True) -> str:
        """The text, or none. By default a tool is listed if the template can."""
        way = self.lists_tools if way is True else way
        with suppress(ForetreeError):
            variables = {"messages": repairs.with_empty_thoughts(messages)} | (way(messages, [_TOOL]) if way else {})
            return self._render(variables, self._wants_parts)
        return ""


class ChatTemplates:
    """A model's, by name."""

    def __init__(self, settings: Text, added_tokens: Collection[str]) -> None:
        sources = settings.named_templates | ({"default": settings.chat_template} if settings.chat_template else {})
        self._named = {name: ChatTemplate(own, settings.special_tokens, added_tokens) for name, own in sources.items()}
        self._has_names = bool(settings.named_templates)

    def choose(self, wanted: object, uses_tools: bool) -> ChatTemplate:
        """As transformers does."""
        if self._has_names and wanted is not None:
            return self._named[choice("chat_template", wanted, self._named)]
        if found := (uses_tools and self._named.get("tool_use")) or self._named.get("default"):
            return found
        if self._named:
            raise ForetreeError(
                f"this model has no default chat template: set chat_template to one of {list(self._named)}"
            )
        raise ForetreeError("this model has no chat template: pass the prompt as text")


class Abilities(NamedTuple):
    tools: str
    reasoning: str


def describe_template(settings: Text, tokenizer_document: str) -> Abilities | None:
    """In words, for `foretree inspect`."""
    added = {token["content"] for token in json.loads(tokenizer_document).get("added_tokens", [])}
    try:
        template = ChatTemplates(settings, added).choose(None, uses_tools=True)
    except ForetreeError:
        return None
    if template.has_unknown_calls:
        tools = "in the template's wording; its own form of calls is not known, so only a required call is found"
    else:
        wording = "the template's" if template.lists_tools else "Foretree's"
        tools = f"in {wording} wording; calls as {(template.call_form or TAGGED_JSON).name}"
    marks = ", ".join(f"between {form.open} and {form.close}" for form in template.thought_forms)
    return Abilities(tools, marks or "none")


def _exchange(count: int, style: CallStyle) -> list[Message]:
    """A question, that many calls, and their results."""
    calls, results = [], []
    for at in range(count):
        function = {"name": "zq_tool", "arguments": {"city": f"zq_city{at}"}}
        calls.append({"id": f"12345678{at}", "type": "function", "function": function})
        results.append(
            {"role": "tool", "tool_call_id": f"12345678{at}", "name": "zq_tool", "content": f"zq_result{at}"}
        )
    return repairs.with_calls_as(
        [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results], *style
    )


def _as_text(tools: list[Json]) -> str:
    return json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)


def _with_tools_in_system(messages: list[Message], tools: list[Json]) -> list[Message]:
    system, *rest = repairs.with_system(messages)
    return [system | {"tools": _as_text(tools)}, *rest] if tools else messages
