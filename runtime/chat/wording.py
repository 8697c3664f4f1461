"""Our own words to a model, for what its template has no words for. They were tried on SmolLM2 at 360M and 1.7B."""

import json

from foretree.runtime.chat.tools import Json
from foretree.runtime.sampling.schemas import fields_of

TOOLS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    'To call one, reply with <tool_call>{{"name": <its name>, "arguments": <a JSON object>}}</tool_call>. '
    "If none helps, answer in words."
)

# A model that is not told starts "3 March 2027", which the grammar turns into the year 3027.
FORMATS = {
    "date": "written as YYYY-MM-DD",
    "time": "written as HH:MM:SSZ",
    "date-time": "written as YYYY-MM-DDTHH:MM:SSZ",
    "duration": "written as in ISO 8601, such as P2DT3H",
}


def of_tools(definitions: list[Json]) -> str:
    return TOOLS.format("\n".join(json.dumps(each, ensure_ascii=False) for each in definitions))


def of_result(name: str | None, content: str) -> str:
    return f"The function {name} returned: {content}" if name else f"The function returned: {content}"


def of_next_step(must_call: bool, has_schema: bool) -> str:
    """After results. A model that was never taught tools would otherwise repeat its call."""
    if must_call:
        return "That is done. Now call a different function, with the answer."
    return "Now tell me the answer as a JSON object." if has_schema else "Now tell me the answer in a sentence."


def of_fields(schema: Json, with_descriptions: bool) -> str:
    """What a grammar cannot convey of an answer's fields; or nothing."""
    notes: dict[str, list[str]] = {}
    for field, part in fields_of(schema):
        described = part.get("description") if with_descriptions and field else None
        for note in filter(None, [described, FORMATS.get(str(part.get("format")))]):
            notes.setdefault(field or "the answer", []).append(" ".join(str(note).split()))
    lines = [f"- {field}: {'; '.join(own)}" for field, own in notes.items()]
    return "\n".join(["The JSON's fields:", *lines]) if lines else ""
