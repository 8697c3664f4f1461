"""The parameters of /v1/responses, and the chat that they start."""

import threading
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from foretree.runtime.chat.trimming import trim
from foretree.runtime.model import Model, internals_of
from foretree.server.bodies import FAIL_FAST, Body, Json
from foretree.server.choices import Choice
from foretree.server.errors import ApiError
from foretree.server.requests import (
    FEW_TOOLS,
    Effort,
    Function,
    Generation,
    JsonSchema,
    Logprobs,
    Verbosity,
    template_arguments,
    tool_options,
)
from foretree.server.responses.items import Item, Message, messages_of

STATELESS = "this server stores nothing, so send the whole conversation as input"


class Typed(Body):
    type: Literal["function"]


class FunctionTool(Function, Typed):  # in this order the type is checked first, and a hosted tool is refused by it
    allowed_callers: Annotated[list[Literal["direct"]], FAIL_FAST] = Field(["direct"])
    defer_loading: Literal[False] = False
    output_schema: Json | None = None  # of the result, for callers that are programs


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], FEW_TOOLS]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class Text(Body):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Verbosity | None = None

    def constraint(self) -> Json | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.content
        return {"type": "object"} if self.format.type == "json_object" else None


class Reasoning(Body):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    summary: str | None = None  # the thought always comes whole
    generate_summary: str | None = None


class ResponseRequest(Generation):
    refused: ClassVar[dict[str, str]] = {
        "previous_response_id": STATELESS,
        "conversation": STATELESS,
        "prompt": STATELESS,
        "background": "this server stores nothing, so a response cannot be fetched later",
        "context_management": 'set truncation to "auto"',
    }

    input: str | Annotated[list[Item], FAIL_FAST] = Field([])
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[list[FunctionTool], FEW_TOOLS] = Field([])
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[FunctionTool | AllowedChoice, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], FAIL_FAST] = Field([])
    top_logprobs: Logprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json | None = None
    # These are about hosted tools, drawing, storage and background runs, of which there are none.
    max_tool_calls: int | None = None
    access_programs: Json | None = None
    background_options: Json | None = None
    image: Json | None = None
    storage_routing: Json | None = None

    def messages(self) -> list[Json]:
        given = self.input
        items: list[Item] = [Message(type="message", role="user", content=given)] if isinstance(given, str) else given
        if self.instructions:
            items = [Message(type="message", role="system", content=self.instructions), *items]
        if not (messages := messages_of(items)):
            raise ApiError(400, "the request needs input or instructions", "input")
        if self.reasoning.context == "current_turn":
            turn = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
            for message in messages[:turn]:
                message.pop("reasoning_content", None)
        return messages

    def prompt_options(self) -> Json:
        functions: list[Function] = list(self.tools)
        if isinstance(choice := self.tool_choice, AllowedChoice):
            tools = tool_options(functions, choice.mode, list(choice.tools))
        elif isinstance(choice, FunctionTool):
            tools = tool_options(functions, "function", [choice])
        else:
            tools = tool_options(functions, choice)
        arguments = template_arguments(self.reasoning.effort, self.text.verbosity, self.chat_template_kwargs)
        return tools | {"chat_template_kwargs": arguments or None}

    def options(self, choice: int = 0) -> Json:
        options = super().options(choice) | self.prompt_options() | {"json_schema": self.text.constraint()}
        if self.max_output_tokens is not None:
            options["max_tokens"] = self.max_output_tokens
        if self.tools:
            options["parallel_tool_calls"] = self.parallel_tool_calls
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        return options


def response_choices(model: Model, request: ResponseRequest, cancel: threading.Event) -> list[Choice]:
    messages, options = request.messages(), request.options()
    if request.truncation == "auto":
        messages, _ = trim(messages, options, internals_of(model).tokenizer, model.context, share=1)
    return [Choice(model.astream(messages, cancel=cancel, **options))]
