"""Thoughts, words and calls are found in a reply, however it is cut into chunks."""

import json
import random
import re
import sys

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from foretree.runtime.chat.forms import CALL_FORMS
from foretree.runtime.model import internals_of
from foretree.runtime.request.results import result_of
from steering import tagged

PARAMETERS = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array"},
    "wet": {"type": "boolean"},
}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "parameters": {"type": "object", "properties": PARAMETERS}}},
    {"type": "function", "function": {"name": "sky.now-2"}},
]
OSLO, ROME, NOW = ("sky", {"city": "Oslo"}), ("sky", {"city": "Rome"}), ("sky.now-2", {})
FULL = ("sky", {"city": "12", "days": 3, "zip": "0150", "tags": ["a", {"b": None}], "wet": True})
A, B = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in (OSLO, ROME))
ARGUMENTS = json.dumps(FULL[1])


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=sky>\n{parameters}</function>\n</tool_call>"


def read(model, text, seed=0, ending="stop", **options):
    """Through a real request's stream and parser, with rounds of random lengths."""
    options = {"tools": TOOLS} | options
    request = internals_of(model).requests.build(options.pop("prompt", [{"role": "user", "content": "?"}]), options)
    sequence, chooser, tokens = request.sequence, random.Random(seed), model.tokenize(text)
    for at, token in enumerate([*tokens, 0] if ending == "stop" else tokens):
        sequence.append(token, None)
        if ending != "stop" and at == len(tokens) - 1:
            sequence.finish_reason = ending
        if sequence.ended or chooser.random() < [1, 0, 0.3, 0.1][seed % 4]:
            sequence.emit(0)
    return result_of([request.take() for _ in range(sequence.unread)])


def parts(result):
    return result.reasoning, result.content, [(call.name, call.arguments) for call in result.tool_calls]


CALLS = [
    (f"<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>", [OSLO, ROME]),
    (f"<tool_call>[{A}, {B}]</tool_call>", [OSLO, ROME]),
    (f"<tool_call>{A}", [OSLO]),
    (tagged("sky", city="</tool_call>"), [("sky", {"city": "</tool_call>"})]),
    ("<tool_call>{'arguments': {'city': 'Oslo'}, 'name': 'sky'}</tool_call>", [OSLO]),
    ('<tool_call>{"name": "sky", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>', [OSLO]),
    ('<tool_call>{"name": "sky.now-2"}</tool_call>', [NOW]),
    (xml(city=12, days=3, zip="0150", tags='["a", {"b": null}]', wet=True) + "\n" + xml(city="Rome"), [FULL, ROME]),
    (xml(city="  a\n<b>\n", zip=12), [("sky", {"city": "  a\n<b>\n", "zip": "12"})]),
    (xml(city="Oslo").removeprefix("<tool_call>\n"), [OSLO]),
    ("<tool_call>sky\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>", [OSLO]),
    ("<tool_call>sky.now-2</tool_call>", [NOW]),
    ('<|python_tag|>{"type": "function", "name": "sky", "parameters": {"city": "Oslo"}}; ' + B, [OSLO, ROME]),
    (f"<function=sky>{ARGUMENTS}</function><function=sky.now-2>{{}}</function>", [FULL, NOW]),
    (f'[TOOL_CALLS] [{A[:-1]}, "id": "abcdefghi"}}, {B}]', [OSLO, ROME]),
    (f"[TOOL_CALLS]sky[ARGS]{ARGUMENTS}[TOOL_CALLS]sky.now-2[CALL_ID]abcdefghi[ARGS]{{}}", [FULL, NOW]),
    ('[TOOL_CALLS]sky{"city": "Oslo"}', [OSLO]),
    (f"<|tool_call|>[{A}, {B}]<|/tool_call|>", [OSLO, ROME]),
    (f"functools[{A}]", [OSLO]),
    (
        '<|tool_call>call:sky{city:<|"|>12<|"|>,days:3,zip:<|"|>0150<|"|>,tags:[<|"|>a<|"|>,{b:null}],wet:true}'
        "<tool_call|><|tool_call>call:sky.now-2{}<tool_call|>",
        [FULL, NOW],
    ),
    ('<|tool_call>call:sky{city:<|"|>a, "b": {\\n<|"|>}<tool_call|>', [("sky", {"city": 'a, "b": {\\n'})]),
    ("<start_function_call>call:sky{city:<escape>Oslo<escape>}<end_function_call>", [OSLO]),
    ("```tool_code\nprint(sky(city='Oslo'))\n```", [OSLO]),
    (
        "<|tool_call_start|>[sky(\"12\", 3, zip='0150', tags=['a', {'b': None}], wet=True), sky.now-2()]"
        "<|tool_call_end|>",
        [FULL, NOW],
    ),
    (
        "<|tool_call_start|>[sky(city='it\\'s \\x41)]', zip=\"\")]<|tool_call_end|>",
        [("sky", {"city": "it's A)]", "zip": ""})],
    ),
    (
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>sky\n```json\n{"city": "Oslo"}\n```'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        [OSLO],
    ),
]
BARE = [
    (f" [{A}, {B}]", [OSLO, ROME]),
    (f"{A.replace('arguments', 'parameters')}\n{B}", [OSLO, ROME]),
    ('{"arguments": {"city": "Oslo"}, "name": "sky"}', [OSLO]),
    (f"```json\n{A}\n```", [OSLO]),
    ('[sky(city="Oslo"), sky(city="Rome")]', [OSLO, ROME]),
]


@pytest.mark.parametrize(("text", "calls"), CALLS + BARE, ids=range(len(CALLS + BARE)))
def test_every_form_of_call(either_model, text, calls):
    for seed in range(4):
        assert parts(read(either_model, text, seed)) == ("", "", calls)
        assert parts(read(either_model, f"<think>\nSo {text}?\n</think>\n\n{text}", seed))[1:] == ("", calls)
        assert parts(read(either_model, f"<think>{text}</think>No.", seed))[1:] == ("No.", [])


@pytest.mark.parametrize(("text", "calls"), CALLS, ids=range(len(CALLS)))
def test_words_before_and_between(either_model, text, calls):
    for seed in range(4):
        reasoning, content, found = parts(read(either_model, f"Let me look.\n{text} And {text}\n", seed))
        assert (reasoning, content.split(), found) == ("", ["Let", "me", "look.", "And"], calls * 2)


@pytest.mark.parametrize(("text", "calls"), CALLS, ids=range(len(CALLS)))
def test_a_cut_call_leaks_nothing(tagged_model, text, calls):
    tokens = tagged_model.tokenize(text)
    for end in range(3, len(tokens), 2):
        cut = tagged_model.detokenize(tokens[:end]).rstrip("\N{REPLACEMENT CHARACTER}")
        _, content, found = parts(read(tagged_model, f"Wait. {cut}", end, "length"))
        assert (content == "Wait." or re.fullmatch(r"Wait\. (.{0,2}|fun\w*|```\w*)", content)) and found == calls[
            : len(found)
        ], cut


@pytest.mark.parametrize(
    "text",
    [
        "1 < 2, and <tool is no tag <tool_",
        "Put it in a <tool_call> tag, or use functools.partial",
        '{"name": "other", "arguments": {}}',
        '{"name": "sky", "colour": "blue"}',
        f"It would be {A}",
        "[1, 2] is a list",
        "  [] is empty \n",
        '```json\n{"a": 1}\n```',
        "Write </think> at the end",
    ],
)
def test_what_is_no_call_is_left_as_it_is(either_model, text):
    for seed in range(4):
        assert parts(read(either_model, text, seed)) == ("", text, [])


@pytest.mark.parametrize(
    "body",
    ['{"name": "other", "arguments": {}}', '{"name": "sky", "arguments": {"days": NaN}}', '{"name": sky}', "{" * 999],
    ids=range(4),
)
def test_a_finished_call_that_is_wrong_is_shown_without_its_tags(either_model, body):
    for seed in range(4):
        result = read(either_model, f"<tool_call>{body}</tool_call><tool_call>{A}</tool_call>", seed)
        assert parts(result) == ("", body, [OSLO])


@pytest.mark.parametrize(
    ("text", "opening", "reasoning", "content"),
    [
        ("<think>\nHm, a < b.\n</think>\n\nYes <b>.", "", "Hm, a < b.", "Yes <b>."),
        ("Hm.\n</think>\n\nYes.", "<think>\n", "Hm.", "Yes."),
        ("Yes.", "<think>\n\n</think>\n\n", "", "Yes."),
        ("[THINK]Hm.[/THINK]Yes.", "", "Hm.", "Yes."),
        ("<|channel>thought\nHm.\n<channel|>Yes.", "", "Hm.", "Yes."),
        ("<think>Hm, and", "", "Hm, and", ""),
    ],
)
def test_thoughts(either_model, text, opening, reasoning, content):
    asked = {"tools": None, "chat_template_kwargs": {"chat_template": "json", "opening": opening}}
    counted = len(either_model.tokenize(text.removesuffix(content).rstrip())) + (not content) if reasoning else 0
    for seed in range(4):
        result, inline = (read(either_model, text, seed, inline_reasoning=own, **asked) for own in (False, True))
        assert (*parts(result), result.stats.reasoning_tokens) == (reasoning, content, [], counted)
        assert (inline.reasoning, inline.content, inline.text) == ("", result.text, result.text)


def test_a_number_past_the_largest_float_does_not_lose_its_call(spelling_model):
    (call,) = read(spelling_model, '<tool_call>{"name": "sky", "arguments": {"days": -1e999}}').tool_calls
    assert call.arguments == {"days": -sys.float_info.max}


def test_an_unfinished_line_of_html_is_read_in_linear_time():
    """Trying each of its brackets as the key's end would take hours."""
    notation = next(form.notation for form in CALL_FORMS if form.name == "Qwen's XML")
    with pytest.raises(ValueError, match="no end"):
        notation.read("<function=sky><parameter=city>" + "<b>" * 500_000, 0, {"sky": None})


def test_words_are_not_held_back(spelling_model):
    request = internals_of(spelling_model).requests.build([{"role": "user", "content": "?"}], {"tools": TOOLS})
    for token in spelling_model.tokenize('{"answer": [1, 2'):
        request.sequence.append(token, None)
    request.sequence.emit(0)
    assert request.take().content == '{"answer": [1, 2'


def test_only_what_was_asked_for_is_found(tagged_model):
    text = f"<tool_call>[{A}, {B}]</tool_call>"
    assert parts(read(tagged_model, text, parallel_tool_calls=False)) == ("", "", [OSLO])
    assert parts(read(tagged_model, text, tool_choice="none")) == ("", text, [])
    assert parts(read(tagged_model, "<think>a</think>b", prompt="text", tools=None)) == ("", "<think>a</think>b", [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", f"<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>"),
        ("qwen3_5", "<think>\nHm.\n</think>\n\nSure.\n\n" + xml(city=12, days=3, tags='["a"]', wet="true")),
        ("gemma4", "<|channel>thought\nHm.<channel|>" + CALLS[19][0].partition("<tool_call|>")[0] + "<tool_call|>"),
    ],
)
def test_it_agrees_with_the_parser_of_transformers(tagged_model, family, text):
    template = next(own for families, own in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in families)
    theirs = parse_response(text, template, prefix="", tools=TOOLS)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]]
    assert parts(read(tagged_model, text)) == (theirs["reasoning_content"], theirs.get("content", ""), calls)


def test_any_jumble_of_tags_reads_the_same_however_it_is_cut(either_model):
    pieces = [piece for text, _ in CALLS + BARE for piece in (text, text[:13], text[:25], text[-15:])]
    pieces += ["<think>", "</think>", " ", "\n", "word", "{", "[", "<"] * 9
    for seed in range(40):
        chooser = random.Random(seed)
        text, ending = "".join(chooser.choices(pieces, k=5)) + ".", chooser.choice(["stop", "length"])
        first, *others = (parts(read(either_model, text, cuts, ending)) for cuts in range(3))
        assert others == [first, first], text
