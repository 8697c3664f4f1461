"""A request's JSON schemas, of its answer and of its tools, and what becomes of a keyword that cannot be enforced."""

import copy
import json
from collections.abc import Callable
from typing import NamedTuple

from foretree.runtime.chat.syntax import ReplySyntax
from foretree.runtime.chat.tools import Tool
from foretree.runtime.errors import GrammarError
from foretree.runtime.sampling.grammar import MAX_MESSAGE
from foretree.runtime.sampling.schemas import Json, alone, closed, fields_of, read_schema

ANY_OBJECT = {"type": "object"}


class _Keyword(NamedTuple):
    tool: str | None  # None for the answer
    field: str
    schema: Json
    name: str
    trial: str  # a schema of it alone


class Schemas:
    def __init__(self, json_schema: str | None, syntax: ReplySyntax | None) -> None:
        tools = syntax.tools if syntax and syntax.grammar_forms else {}
        self.answer = None if json_schema is None else closed(read_schema(json_schema))
        self.arguments = {name: _arguments_of(tool) for name, tool in tools.items()}
        self._loose = [name for name, tool in tools.items() if not tool.strict]

    def drop_refused(self, refusals: Callable[[list[Json]], list[str]], complaint: str) -> bool:
        """From tools that are not strict; any other's raises. Returns whether there was one."""
        roots = [(None, self.answer or {}), *self.arguments.items()]
        keywords = [
            _Keyword(tool, field, schema, name, json.dumps(alone(schema, name, root)))
            for tool, root in roots
            for field, schema in fields_of(root)
            for name in schema
        ]
        trials = list(dict.fromkeys(keyword.trial for keyword in keywords))
        reasons = dict(zip(trials, refusals(list(map(json.loads, trials))), strict=True))
        refused = [(keyword, reasons[keyword.trial]) for keyword in keywords if reasons[keyword.trial]]
        if "oneOf" in complaint:  # which only its members can make wrong
            overlap = "its members may overlap; use anyOf"
            refused += [(keyword, overlap) for keyword in keywords if keyword.name == "oneOf"]
        for keyword, reason in refused:
            if keyword.tool not in self._loose:
                owner = "json_schema" if keyword.tool is None else f"the schema of the strict tool {keyword.tool}"
                place = f"the field {keyword.field}" if keyword.field else "its root"
                raise GrammarError(f"{owner} cannot be used: {keyword.name} of {place}: {reason[:MAX_MESSAGE]}")
            keyword.schema.pop(keyword.name, None)
        return bool(refused)

    def drop_loose(self) -> bool:
        """Tools that are not strict then take any object. Returns whether there are any."""
        self.arguments |= dict.fromkeys(self._loose, ANY_OBJECT)
        return bool(self._loose)


def _arguments_of(tool: Tool) -> Json:
    schema = copy.deepcopy(tool.parameters) | ANY_OBJECT
    if schema.get("properties") == {}:  # it takes none
        schema.setdefault("additionalProperties", False)
    if not tool.strict:
        for _, part in fields_of(schema):
            if "oneOf" in part:
                part.setdefault("anyOf", part.pop("oneOf"))
    return closed(schema)
