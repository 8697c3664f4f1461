"""Reads the prompts to race on: a line of text each, JSON Lines, a JSON list, or Spec-Bench's questions."""

import json
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.text.reading import read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
MAX_BYTES = 256 << 20


class Case(NamedTuple):
    task: str
    prompt: str | list[Any]  # text, or chat messages
    place: str  # for errors


def read_cases(path: Path) -> list[Case]:
    text = read_text(path, MAX_BYTES)
    # Not splitlines: a JSON string may hold other line separators.
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ForetreeError(f"{path} holds no prompts")
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not text.lstrip().startswith(('{"', '[{"')):
        return [Case("all", line.strip(), place) for place, line in lines]
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) != "Extra data":
            raise ForetreeError(f"{path} is not JSON: {error}") from error
        return [_case(_parsed(line, place), place) for place, line in lines]
    entries = whole if isinstance(whole, list) and whole and not _is_chat(whole) else [whole]
    return [_case(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]


def spread(cases: list[Case], limit: int | None) -> list[Case]:
    """At most `limit`, taken from each task in turn."""
    by_task = defaultdict(list)
    for case in cases:
        by_task[case.task].append(case)
    return [case for turn in zip_longest(*by_task.values()) for case in turn if case][:limit]


def _parsed(line: str, place: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ForetreeError(f"{place} is not JSON: {error}") from error


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _case(entry: Any, place: str) -> Case:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    turns = fields.get("turns")
    found = [fields.get(name) for name in ("prompt", "messages", "text")] + (
        turns[:1] if isinstance(turns, list) else []
    )
    for prompt in found:
        if (isinstance(prompt, str) and prompt) or _is_chat(prompt):
            return Case(str(fields.get("task") or fields.get("category") or "all"), prompt, place)  # type: ignore[arg-type]
    raise ForetreeError(f"{place} has no prompt, messages, text or turns: {brief(entry)}")
