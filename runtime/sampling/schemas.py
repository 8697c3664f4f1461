"""JSON schemas on their way to llguidance: unwrapped, closed against invented keys, and taken apart by field."""

import json
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import pydantic

from foretree.runtime.errors import GrammarError, brief
from foretree.runtime.request.options import constraint_text

Json = dict[str, Any]

# Keywords whose value is a schema, a list of schemas, or schemas by name.
ONE = ("items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else")
LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
CONDITIONS = ("not", "if")  # narrowing these would widen the whole
OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
OF_KEYS = {"properties", "required", *OF_OTHER_KEYS}
OF_DOCUMENT = ("$defs", "definitions", "$schema", "$id", "x-guidance")
WRAPPER_KEYS = {"type", "name", "description", "schema", "strict"}
MAX_MERGES = 1000


class AnswerType(NamedTuple):
    schema: str  # as JSON
    parse: Callable[[str], Any]
    is_class: bool


def answer_type(given: Any) -> AnswerType:
    """`json_schema` may be a type that Pydantic knows."""
    if not (isinstance(given, type | pydantic.TypeAdapter) or typing.get_origin(given)):
        return AnswerType(constraint_text("json_schema", given), json.loads, False)
    try:
        adapter: pydantic.TypeAdapter[Any] = (
            given if isinstance(given, pydantic.TypeAdapter) else pydantic.TypeAdapter(given)
        )
        schema = adapter.json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise GrammarError(f"{brief(given)} has no JSON schema: {str(error).partition(chr(10))[0]}") from error

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the whole"
            cause = f"{error.title} refuses {place}: {first['msg']}"
            raise GrammarError(f"the answer fits the schema, but {cause}. It was {brief(text, 999)}") from error

    return AnswerType(constraint_text("json_schema", schema), parse, True)


def read_schema(text: str) -> Json:
    """Out of any wrapper of OpenAI's. None of their keys but "type" means anything in a schema."""
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"json_schema is not valid: {error}") from error
    if isinstance(schema, dict) and schema.get("type") == "json_schema" and "json_schema" in schema:
        schema = schema["json_schema"]
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= WRAPPER_KEYS:
        schema = schema["schema"]
    if not isinstance(schema, dict | bool):
        raise GrammarError(f"json_schema is not valid: it must be an object, not {brief(schema)}")
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    return schema if isinstance(schema, dict) else {"allOf": [schema]}


def closed(root: Json) -> Json:
    """A copy in which an object that lists properties, and says nothing of others, has no others.

    Where several schemas list the keys of one object (allOf, or anyOf beside properties), they are merged first.
    """
    merges = 0

    def close(schema: Any) -> Any:
        nonlocal merges
        if not isinstance(schema, dict):
            return schema
        parts = list(_conjuncts(schema, root, ()))
        shaping = [part for part in parts if OF_KEYS & part.keys()]
        forks = [(part, key) for part in parts for key in ("anyOf", "oneOf") if isinstance(part.get(key), list)]
        if shaping and (len(shaping) > 1 or forks):
            if (merges := merges + 1) > MAX_MERGES:
                raise RecursionError
            document = _map_children({key: schema[key] for key in OF_DOCUMENT if key in schema}, close)
            parts = [{key: value for key, value in part.items() if key not in OF_DOCUMENT} for part in parts]
            if not forks:
                return document | _merged(parts, close)
            fork, key = forks[0]
            rest = [{k: v for k, v in part.items() if v is not fork[key]} for part in parts]
            return document | {key: [close({"allOf": [*rest, branch]}) for branch in fork[key]]}
        schema = _map_children(schema, close) | {key: schema[key] for key in CONDITIONS if key in schema}
        if "discriminator" in schema and "oneOf" in schema:  # the tag keeps them apart, which llguidance cannot see
            schema["anyOf"] = schema.pop("oneOf")
        properties, required = schema.get("properties"), schema.get("required")
        if properties and isinstance(properties, dict) and not OF_OTHER_KEYS & schema.keys():
            unlisted = [key for key in required if key not in properties] if _are_names(required) else []
            schema |= {"properties": properties | dict.fromkeys(unlisted, True), "additionalProperties": False}
        return schema

    try:
        return typing.cast(Json, close(root))
    except RecursionError:  # merging has no end
        return root


def fields_of(root: Json) -> Iterator[tuple[str, Json]]:
    """Every schema that the root reaches, once, with the field that it describes."""
    waiting, seen = [("", root)], set[int]()
    while waiting:
        field, schema = waiting.pop(0)
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield field, schema
        waiting.append((field, resolve(schema.get("$ref"), root)))
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                waiting += [(f"{field}.{name}" if field else name, child) for name, child in value.items()]
            elif key in ("items", "prefixItems"):
                waiting += [(f"{field}[]", child) for child in (value if isinstance(value, list) else [value])]
            elif key not in OF_DOCUMENT:
                _map_children({key: value}, lambda child: waiting.append((field, child)))  # noqa: B023


def alone(schema: Json, keyword: str, root: Json) -> Json:
    """A schema that llguidance refuses only if this keyword is at fault, and not one below it."""
    if keyword in OF_DOCUMENT or (keyword == "$ref" and resolve(schema[keyword], root) is not None):
        return {}
    return _map_children({"anyOf" if keyword == "oneOf" else keyword: schema[keyword]}, lambda child: True)


def resolve(reference: object, root: Json) -> Any:
    """What a reference within the document points to; or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _conjuncts(schema: Any, root: Json, trail: tuple[int, ...]) -> Iterator[Json]:
    """The schemas that one value must all satisfy."""
    if id(schema) in trail or not isinstance(schema, dict):
        yield {"allOf": [schema]}
        return
    members, target = schema.get("allOf"), resolve(schema.get("$ref"), root)
    inner = {"allOf": members if isinstance(members, list) else None, "$ref": None if target is None else [target]}
    yield {key: value for key, value in schema.items() if inner.get(key) is None}
    for member in [*(inner["$ref"] or []), *(inner["allOf"] or [])]:
        yield from _conjuncts(member, root, (*trail, id(schema)))


def _merged(parts: list[Json], close: Callable[[Any], Any]) -> Json:
    is_simple = all(
        isinstance(part.get("properties", {}), dict) and _are_names(part.get("required", [])) for part in parts
    )
    if not is_simple or any(OF_OTHER_KEYS & part.keys() for part in parts):
        return {"allOf": parts}
    properties: dict[str, list[Any]] = {}
    for part in parts:
        for name, schema in part.get("properties", {}).items():
            properties.setdefault(name, []).append(schema)
    keys = {
        "properties": {name: own[0] if len(own) == 1 else {"allOf": own} for name, own in properties.items()},
        "required": list(dict.fromkeys(name for part in parts for name in part.get("required", []))),
    }
    return {"allOf": [close(keys), *({k: v for k, v in part.items() if k not in keys} for part in parts)]}


def _are_names(value: object) -> typing.TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _map_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    def changed(key: str, value: Any) -> Any:
        if key in NAMED and isinstance(value, Mapping):
            return {name: change(child) for name, child in value.items()}
        if key in (*LISTS, "items") and isinstance(value, list):
            return list(map(change, value))
        return change(value) if key in ONE and isinstance(value, dict) else value

    return {key: changed(key, value) for key, value in schema.items()}
