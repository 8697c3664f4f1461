"""Tools as users give them: JSON schemas in the usual shapes, Python functions and Pydantic classes."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from foretree.runtime.checks import list_of
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.text.template import plain_data

Json = dict[str, Any]

MAX_TOOLS = 1024
PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's, MCP's


@dataclass(frozen=True)
class Tool:
    name: str  # empty for a template's built-in tool, such as {"type": "code_interpreter"}
    description: str
    parameters: Json
    listing: Json  # what the template is given
    strict: bool = False
    constrained: bool = False  # whether a call is always written under its schema
    function: Any = None

    @property
    def definition(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    @property
    def properties(self) -> Json:
        found = self.parameters.get("properties")
        return found if isinstance(found, dict) else {}


def parse_tools(given: object) -> list[Tool]:
    items = list_of("tools", given, "functions or their JSON schemas")
    if len(items) > MAX_TOOLS:
        raise ForetreeError(f"there are {len(items)} tools, more than the limit of {MAX_TOOLS}")
    tools = [item if isinstance(item, Tool) else _of_code(item) if callable(item) else _of_json(item) for item in items]
    seen: Json = {}
    for tool in tools:
        if tool.name and seen.setdefault(tool.name, tool.parameters) != tool.parameters:
            raise ForetreeError(f"two tools are named {brief(tool.name)}")
    return tools


def _of_json(given: object) -> Tool:
    listing = plain_data(given)
    stated = listing.get("function", listing) if isinstance(listing, dict) else None
    if not isinstance(stated, dict):
        raise ForetreeError(f"tools must be a list of functions or their JSON schemas, not of {brief(given)}")
    name = stated.get("name", "")
    if not isinstance(name, str) or not (name or listing.get("type", "function") != "function"):
        raise ForetreeError(f"each of the tools needs a name, and {brief(given)} has none")
    key = next((key for key in PARAMETER_KEYS if stated.get(key)), None)
    parameters = stated[key] if key else {"type": "object", "properties": {}}
    if not isinstance(parameters, dict):
        raise ForetreeError(f"the parameters of the tool {name} must be a JSON schema, not {brief(parameters)}")
    strict = stated.get("strict") is True
    tool = Tool(name, str(stated.get("description") or ""), parameters, listing, strict, constrained=strict)
    if key not in (None, "parameters"):  # no template knows the others
        listing.clear()
        listing.update(type="function", function=tool.definition)
    return tool


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats a field's name, and costs tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _of_code(code: Any) -> Tool:
    import docstring_parser

    named = code.func if isinstance(code, functools.partial) else code
    name = getattr(named, "__name__", "")
    if not name.isidentifier():
        raise ForetreeError(f"a tool must be a function with a name, not {brief(code)}")
    try:
        parameters = pydantic.TypeAdapter(code).json_schema(schema_generator=_WithoutTitles)
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition(". Set `")[0].partition("\n")[0]
        raise ForetreeError(f"the parameters of the tool {name} have no JSON schema: {cause}") from error
    if parameters.get("type") == "array":
        raise ForetreeError(f"the tool {name} must take all its parameters by name")
    docstring = docstring_parser.parse(inspect.cleandoc(named.__doc__ or ""))
    properties = parameters.get("properties", {})
    for bound in getattr(code, "keywords", ()):  # what the application has fixed is not the model's to choose
        properties.pop(bound, None)
    for parameter in docstring.params:
        if parameter.arg_name in properties and parameter.description:
            properties[parameter.arg_name].setdefault("description", parameter.description)
    noise = {"title": None, "description": None, "additionalProperties": False}
    parameters = {"type": "object"} | {
        key: value for key, value in parameters.items() if key not in noise or noise[key] not in (None, value)
    }
    definition = {"name": name, "description": (docstring.description or "").strip(), "parameters": parameters}
    listing = {"type": "function", "function": definition}
    function = None if isinstance(code, type) else code
    return Tool(name, definition["description"], parameters, listing, constrained=True, function=function)  # type: ignore[arg-type]


def chosen_tools(tools: list[Tool], choice: object) -> tuple[list[Tool], bool]:
    """The tools that `tool_choice` leaves, and whether a call is required."""
    if choice is None or choice == "auto":
        return tools, False
    if choice == "none":
        return [], False
    if isinstance(choice, Mapping):
        inner = choice.get("function", choice)
        name = inner.get("name") if isinstance(inner, Mapping) else None
    else:
        name = getattr(choice, "__name__", choice)
    if not isinstance(name, str):
        raise ForetreeError(f"tool_choice must be auto, none, required or one of the tools, not {brief(choice)}")
    left = [tool for tool in tools if tool.name and (choice == "required" or tool.name == name)]
    if not left:
        raise ForetreeError(f"tool_choice {brief(name)} asks for a function that is not among the tools")
    return left, True
