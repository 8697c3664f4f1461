import asyncio
import json
import random

import pytest

from foretree.runtime.request.results import Chunk, Stats
from foretree.server.choices import Delta, _calling
from foretree.server.requests import Function

CALL = '{"name": "f", "arguments": {"x": "</tool_call>"}}'


async def chunks_of(text, seed):
    cuts = sorted(random.Random(seed).choices(range(len(text) + 1), k=seed * 5))
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        yield Chunk(text[start:end], [0], None, "stop" if end is None else None, Stats())


def read(text, seed, parallel=True, redo=None):
    async def gather():
        whole = Delta()
        async for piece in _calling(chunks_of(text, seed), [Function(name="f")], parallel, redo):
            whole.extend(piece)
        return whole

    return asyncio.run(gather())


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", 1),
        (f"Let me look. <tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me look. ", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (f" [{CALL}]", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ("1 < 2, and <tool is no tag <tool_", None, 0),
        ('{"name": "other", "arguments": {}}', None, 0),
        ('<tool_call>{"name": "f", "argu', None, 0),
        ("[1, 2] is a list", None, 0),
        ("[] is empty", None, 0),
    ],
)
def test_calls_are_found_however_the_text_is_cut(text, content, calls):
    for seed in range(12):
        whole = read(text, seed)
        assert (whole.text, whole.finish_reason) == (
            text if content is None else content,
            "tool_calls" if calls else "stop",
        )
        assert [json.loads(call["function"]["arguments"]) for call in whole.calls] == [{"x": "</tool_call>"}] * calls


def test_one_call_if_not_parallel_and_a_strict_call_is_written_again():
    assert len(read(f"[{CALL}, {CALL}]", 1, parallel=False).calls) == 1
    (call,) = read(CALL, 1, redo=chunks_of('{"name": "f", "arguments": {}}', 2)).calls
    assert call["function"]["arguments"] == "{}"
