"""The bodies of requests. A parameter that is not listed here is refused; the runtime checks the values."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from foretree.server.errors import ApiError

MAX_CHOICES = 16
MAX_LOGPROBS = 20
MAX_STOPS = 64

Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
FAIL_FAST = Field(fail_fast=True)  # or each of a million bad items would get an error of its own
Ids = Annotated[list[int], FAIL_FAST]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = True  # it always is


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Sampling(Body):
    """These go to the runtime under their own names."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOPS, fail_fast=True)] | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    regex: str | None = None
    grammar: str | None = None
    drafter: str | Annotated[list[str], FAIL_FAST] = "auto"
    verify: str | None = None


class Generation(Sampling):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str | None = None  # a label, which asks for nothing

    def options(self, choice: int) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in Sampling.model_fields}
        options["seed"] = None if self.seed is None else (self.seed + choice) % (1 << 64)
        if self.response_format.type == "json_object":
            options["json_schema"] = {"type": "object"}
        elif self.response_format.type == "json_schema":
            if self.response_format.json_schema is None:
                raise ApiError(400, "response_format needs its json_schema", "response_format.json_schema")
            options["json_schema"] = self.response_format.json_schema.content
        return options


class CompletionRequest(Generation):
    prompt: str | Ids | Annotated[list[str], FAIL_FAST] | Annotated[list[Ids], FAIL_FAST]
    max_tokens: int | None = 16
    logprobs: Logprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class ChatRequest(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Logprobs | None = None
    tools: Annotated[list[Tool], FAIL_FAST] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    store: Literal[False] = False
    modalities: Annotated[list[Literal["text"]], FAIL_FAST] = ["text"]


T = TypeVar("T", bound=Body)


def parse(kind: type[T], data: bytes) -> T:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from error
    if not isinstance(document, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"the parameter {place} is not supported", place, "unsupported_parameter") from error
        raise ApiError(400, f"{place}: {first['msg']}", "".join(map(str, first["loc"][:1]))) from error
