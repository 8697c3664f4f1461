"""The options that shape a chat's prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from foretree.runtime.chat import wording
from foretree.runtime.chat.tools import Json, Tool, chosen_tools, parse_tools
from foretree.runtime.checks import flag
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.sampling.schemas import AnswerType, answer_type, read_schema
from foretree.runtime.text.template import plain_data


@dataclass(frozen=True)
class Framing:
    tools: list[Tool] | None = None  # those that the model is told of
    must_call: bool = False
    names_one: bool = False  # of the tools, as the one to call
    answer: AnswerType | None = None
    template_arguments: Json = field(default_factory=dict)
    continues: bool = False  # the last message

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> "Framing":
        given = {name: value for name, value in options.items() if value is not None}
        arguments, choice = given.get("chat_template_kwargs", {}), given.get("tool_choice")
        if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
            raise ForetreeError(f"chat_template_kwargs must be a dict with names as keys, not {brief(arguments)}")
        continues = flag("continue_final_message", given.get("continue_final_message", False))
        if continues and arguments.get("add_generation_prompt"):
            raise ForetreeError("continue_final_message and add_generation_prompt exclude each other")
        tools, must_call = chosen_tools(parse_tools(given.get("tools", [])), choice)
        return cls(
            tools=tools if "tools" in given and choice != "none" else None,
            must_call=must_call,
            names_one=must_call and choice != "required",
            answer=answer_type(given["json_schema"]) if "json_schema" in given else None,
            template_arguments=plain_data(arguments),
            continues=continues,
        )

    @property
    def note(self) -> str:
        """On the answer's fields. Whoever writes a schema by hand may have described them in the prompt already."""
        if self.answer is None:
            return ""
        return wording.of_fields(read_schema(self.answer.schema), self.answer.is_class or bool(self.tools))

    @property
    def next_step(self) -> str:
        return wording.of_next_step(self.must_call, self.answer is not None)

    def require_none(self) -> None:
        if self.tools or self.template_arguments or self.continues:
            raise ForetreeError(
                "tools, chat_template_kwargs and continue_final_message go with chat messages, not with text or ids"
            )
