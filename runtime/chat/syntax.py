"""What a reply may hold. Its parser and its grammar both go by this, so that they agree."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from foretree.runtime.chat.forms import BARE_JSON, CALL_FORMS, TAGGED_JSON, THOUGHT_FORMS, CallForm, ThoughtForm
from foretree.runtime.chat.framing import Framing
from foretree.runtime.chat.messages import Message
from foretree.runtime.chat.template import ChatTemplate
from foretree.runtime.chat.tools import Tool
from foretree.runtime.errors import ForetreeError
from foretree.runtime.request.options import Options

TAIL = 64  # characters of a prompt, in which its template may have opened or closed a thought


class Opening(NamedTuple):
    """Where a chat's prompt leaves off."""

    template: ChatTemplate
    tail: str
    begun: str | None  # the message that is continued
    messages: list[Message]


@dataclass(frozen=True)
class ReplySyntax:
    thoughts: list[ThoughtForm]  # the model's own, which it may open
    open_thought: ThoughtForm | None  # by the prompt
    tools: dict[str, Tool]
    own_form: CallForm | None
    grammar_forms: list[CallForm]  # those that a grammar admits; none if calls are not constrained
    must_call: bool
    several_calls: bool
    bound: bool  # after any thought there are only calls, or only what a schema allows
    begun: str

    @classmethod
    def of(cls, opening: Opening, framing: Framing, options: Options) -> "ReplySyntax":
        """A regex or a grammar of the user's binds all of the output, and so takes the place of ours."""
        is_users = bool(options.regex or options.grammar)
        if is_users and framing.must_call:
            raise ForetreeError("a tool_choice that requires a call excludes regex and grammar")
        template, tail = opening.template, "" if is_users or opening.begun else opening.tail.rstrip()
        tools, parallel = {tool.name: tool for tool in framing.tools or [] if tool.name}, options.parallel_tool_calls
        bound = bool(options.json_schema) or framing.must_call
        if bound and tools and not template.lists_tools:  # a model that was not taught tools gets stuck on one
            repeated = _repeated_tools(opening.messages)
            others = {name: tool for name, tool in tools.items() if name not in repeated}
            tools = others if others or not framing.must_call else tools
        is_constrained = bool(tools) and not is_users and (bound or any(tool.constrained for tool in tools.values()))
        if parallel is None:  # a model that was not taught when to stop would call for ever
            parallel = not (tools and bound) or (template.shows_parallel_calls and not framing.names_one)
        return cls(
            thoughts=[] if tail.endswith(tuple(form.close for form in THOUGHT_FORMS)) else template.thought_forms,
            open_thought=next((form for form in THOUGHT_FORMS if tail.endswith(form.open)), None),
            tools=tools,
            own_form=template.call_form if tools else None,
            grammar_forms=_likely_forms(template, bound, framing.must_call) if is_constrained else [],
            must_call=framing.must_call,
            several_calls=parallel,
            bound=bound,
            begun=opening.begun or "",
        )

    @property
    def forms(self) -> list[CallForm]:
        """Those in which calls are looked for."""
        if self.bound or (self.grammar_forms and any(tool.strict for tool in self.tools.values())):
            return self.grammar_forms
        return [*filter(None, [self.own_form]), *CALL_FORMS] if self.tools else []


def _repeated_tools(messages: list[Message]) -> set[str]:
    """Those that were called twice with the same arguments since the user last spoke."""
    turn = itertools.takewhile(lambda message: message["role"] != "user", reversed(messages))
    calls = [call["function"] for message in turn for call in message.get("tool_calls", [])]
    counts = Counter((call["name"], repr(call["arguments"])) for call in calls)
    return {name for (name, _), count in counts.items() if count > 1}


def _likely_forms(template: ChatTemplate, bound: bool, must_call: bool) -> list[CallForm]:
    """The model's own, and those whose tag is one of its tokens. Beside a schema, bare JSON is the answer."""
    own = template.call_form
    forms = [form for form in CALL_FORMS if template.has_token(form.open) and not (own and own.open == form.open)]
    if not (own and template.lists_tools and bound):
        forms.append(TAGGED_JSON)
    if not (own and not own.open) and (not bound or (must_call and not own)):
        forms.append(BARE_JSON)
    return list(dict.fromkeys([own, *forms] if own else forms))
