"""The notations in which models write a call, without the tags around it.

`heads` are what a call starts with, less whitespace. `read` returns the calls that start at a place and where they
end, and raises ValueError if they are malformed or not yet whole.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from foretree.runtime.chat.literals import read_items, read_value, skip_space
from foretree.runtime.chat.tools import Json, Tool

Tools = Mapping[str, Tool]
Calls = list[tuple[str, Json]]  # names and arguments

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


class Notation(ABC):
    @abstractmethod
    def heads(self, names: Iterable[str]) -> list[str]: ...

    @abstractmethod
    def read(self, text: str, at: int, tools: Tools) -> tuple[Calls, int]: ...

    def write(self, calls: Calls) -> list[str]:
        """Each piece goes between a pair of tags. Every form may hold JSON."""
        return [json.dumps([_as_json(call) for call in calls], ensure_ascii=False)]


@dataclass(frozen=True)
class JsonCalls(Notation):
    """{"name": "f", "arguments": {...}}, or a list of them."""

    listed: bool = False  # as the model writes them
    bare: bool = False  # with no tags, so only a tool's name tells it from other JSON
    name_last: bool = False

    def heads(self, names: Iterable[str]) -> list[str]:
        if not self.bare:
            return ["{", "[{"]
        if self.name_last:
            return [f'{lead}"{key}":{{' for key in ("arguments", "parameters") for lead in ("{", "[{")]
        starts = [f'{lead}"name":"{name}"' for name in names for lead in ("{", '{"type":"function",')]
        return [*starts, *(f"[{start}" for start in starts)]

    def read(self, text: str, at: int, tools: Tools) -> tuple[Calls, int]:
        value, end = read_value(text, at)
        return [self._call(entry) for entry in (value if isinstance(value, list) else [value])], end

    def write(self, calls: Calls) -> list[str]:
        return super().write(calls) if self.listed else [json.dumps(_as_json(c), ensure_ascii=False) for c in calls]

    def _call(self, entry: Any) -> tuple[str, Json]:
        if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
            entry = entry["function"]
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise ValueError("not a call")
        others = entry.keys() - {"name", "type", "id"}
        arguments = entry.get("arguments", entry.get("parameters", None if others or self.bare else {}))
        return entry["name"], _object(read_value(arguments, 0)[0] if isinstance(arguments, str) else arguments)


@dataclass(frozen=True)
class NamedJson(Notation):
    """f[ARGS]{...}: the name, and then the arguments in JSON."""

    start: str
    separator: str
    variants: str = ""  # a pattern for what else may stand in the separator's place

    def heads(self, names: Iterable[str]) -> list[str]:
        return [self.start + name for name in names]

    def read(self, text: str, at: int, tools: Tools) -> tuple[Calls, int]:
        name, at = _read_name(text, at, self.start, tools, self.variants or re.escape(self.separator))
        arguments, end = read_value(text, at)
        return [(name, _object(arguments))], end


@dataclass(frozen=True)
class GemmaCall(Notation):
    """call:f{city:<|"|>Oslo<|"|>,days:2}"""

    quote: str
    start = "call:"

    def heads(self, names: Iterable[str]) -> list[str]:
        return [self.start]

    def read(self, text: str, at: int, tools: Tools) -> tuple[Calls, int]:
        return NamedJson(self.start, "").read(text, at, tools)


@dataclass(frozen=True)
class PythonCalls(Notation):
    """[f(city="Oslo"), g()], or one call with no brackets."""

    bare: bool = False

    def heads(self, names: Iterable[str]) -> list[str]:
        return [f"{lead}{name}(" for name in names for lead in (["["] if self.bare else ["[", "", "print("])]

    def read(self, text: str, at: int, tools: Tools) -> tuple[Calls, int]:
        at = skip_space(text, at)
        opener = next((each for each in ("[", "print(") if text.startswith(each, at) and each[:-1] not in tools), "")
        calls, at = [], at + len(opener)
        while True:
            name, at = _read_name(text, at, "", tools, r"\(")
            items, at = read_items(text, at, ")", "=")
            keys = [*tools[name].properties][: len(items)] + [""] * len(items)  # for those given by position
            calls.append((name, {key or keys[place]: value for place, (key, value) in enumerate(items)}))
            if "" in calls[-1][1]:
                raise ValueError("too many arguments")
            if not opener:
                return calls, at
            if not (found := re.compile(r"\s*,?\s*([\])])|\s*,").match(text, at)):
                raise ValueError("no comma")
            at = found.end()
            if found[1]:
                return calls, at

    def write(self, calls: Calls) -> list[str]:
        def literal(value: object) -> str:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

        written = [f"{name}({', '.join(f'{k}={literal(v)}' for k, v in given.items())})" for name, given in calls]
        return [f"[{', '.join(written)}]"]


@dataclass(frozen=True)
class TaggedArguments(Notation):
    """<function=f><parameter=city>Oslo</parameter></function>. Text has no quotes, so the schema tells the types."""

    start: str
    name_end: str
    key_start: str
    key_end: tuple[str, ...]  # whitespace may stand between these
    value_end: str
    end: str
    own_lines: bool = False  # whether a value starts and ends with a line break that is no part of it

    def heads(self, names: Iterable[str]) -> list[str]:
        return [self.start] if self.start else list(names)

    def read(self, text: str, at: int, tools: Tools) -> tuple[Calls, int]:
        key_start, value_end, end = map(re.escape, (self.key_start, self.value_end, self.end))
        follows, pad = rf"(?=\s*(?:{key_start}|{end}))", r"\n?" if self.own_lines else ""
        key_end = r"\s*".join(map(re.escape, self.key_end))
        argument = re.compile(rf"\s*{key_start}(?>([^\n]*?){key_end}){pad}(.*?){pad}{value_end}{follows}", re.DOTALL)
        name, at = _read_name(text, at, self.start, tools, re.escape(self.name_end) + follows)
        arguments = {}
        while found := argument.match(text, at):
            arguments[found[1]], at = _typed(found[2], tools[name], found[1]), found.end()
        if not text.startswith(self.end, at := skip_space(text, at)):
            raise ValueError("no end")
        return [(name, arguments)], at + len(self.end)


def is_free_text(schema: object) -> bool:
    """Whether any string satisfies it, and nothing else."""
    return isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= {"type", *ANNOTATIONS}


def _typed(text: str, tool: Tool, key: str) -> Any:
    schema = tool.properties.get(key)
    if is_free_text(schema):
        return text
    options = list(_alternatives(schema, tool.parameters, 0))
    if any(text.strip() in (option.get("enum") or []) for option in options if isinstance(option.get("enum"), list)):
        return text.strip()
    with suppress(ValueError):
        value, end = read_value(text, 0)
        if not text[end:].strip() and (isinstance(value, str) or any(_admits(option, value) for option in options)):
            return value
    return text


def _alternatives(schema: object, root: Json, depth: int) -> Iterator[Json]:
    if not isinstance(schema, dict) or depth > 4:
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        section, _, name = reference.removeprefix("#/").partition("/")
        found = root.get(section)
        yield from _alternatives(found.get(name) if isinstance(found, dict) else None, root, depth + 1)
    elif isinstance(members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list):
        for member in members:
            yield from _alternatives(member, root, depth + 1)
    else:
        yield schema


def _admits(schema: Json, value: object) -> bool:
    """Whether a value that is no string has a type that the schema allows."""
    names = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
    stated = schema.get("type")
    if stated is None:
        return "enum" not in schema or (isinstance(schema["enum"], list) and value in schema["enum"])
    allowed, own = stated if isinstance(stated, list) else [stated], names[type(value)]
    return own in allowed or (own in ("integer", "number") and ("number" in allowed or "integer" in allowed))


def _read_name(text: str, at: int, start: str, tools: Tools, following: str) -> tuple[str, int]:
    names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
    if not (found := re.compile(rf"\s*{re.escape(start)}\s*({names})\s*(?:{following})").match(text, at)):
        raise ValueError("no tool's name")
    return found[1], found.end()


def _object(arguments: object) -> Json:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return arguments


def _as_json(call: tuple[str, Json]) -> Json:
    return {"name": call[0], "arguments": call[1]}
