"""Any conversation reaches the model, in its template's own wording where there is one."""

import dataclasses
import enum
import json
import re

import pytest
from openai.types.chat import ChatCompletionMessage

import foretree
from foretree.runtime.bundle.manifest import Text
from foretree.runtime.chat.framing import Framing
from foretree.runtime.chat.template import describe_template
from foretree.runtime.text.tokenizer import Tokenizer
from steering import CALLS, PLAIN_TAGS, SPECIAL_TAGS, template_with
from support import TEMPLATE, tiny_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Weather", "parameters": CITY}}]
SYSTEM, USER, AGAIN = ({"role": role, "content": f"WORD{at}"} for at, role in enumerate(["system", "user", "user"]))
ANSWER = {"role": "assistant", "content": "WORD3"}
OURS = "You can call these functions", "returned:"


def calling(*numbers):
    calls = [
        {"id": f"call_{at}", "type": "function", "function": {"name": "sky", "arguments": f'{{"city": "WORD4{at}"}}'}}
        for at in numbers
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, "refusal": None}


def result(number):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": [{"type": "text", "text": f"WORD5{number}"}]}


CONVERSATIONS = [
    [SYSTEM, USER],
    [SYSTEM],
    [SYSTEM, ANSWER, USER, AGAIN],
    [SYSTEM, {"role": "developer", "content": "WORD6"}, USER, ANSWER, {"role": "system", "content": "WORD7"}, AGAIN],
    [SYSTEM, USER, calling(1, 2), result(2), result(1), ANSWER, AGAIN],
    [USER, calling(1), result(1), calling(2), result(2)],
    [USER, calling(1), result(1), AGAIN],
]


def refusing(condition, over="messages"):
    check = f"{{% for m in {over} %}}{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{{% endfor %}}"
    return template_with(CALLS["mistral"], check)


FUSSY = {
    "no system": refusing("m.role == 'system'"),
    "system first": refusing("m.role == 'system' and not loop.first"),
    "drops system": template_with(CALLS["mistral"]).replace("in messages", "in messages if message.role != 'system'"),
    "no role twice": refusing("m.role == loop.previtem.role", "messages[1:] and messages").replace(
        "m.role ==", "not loop.first and m.role =="
    ),
    "one call": refusing("m.tool_calls and m.tool_calls | length > 1"),
    "first call": template_with(CALLS["mistral"]).replace("message.tool_calls or []", "(message.tool_calls or [])[:1]"),
    "needs tools": refusing("false", "tools"),
    "plain ids": refusing("m.role == 'tool' and (m.tool_call_id | length != 9 or not m.name)"),
    "alternates": refusing(
        "(m.role == 'user') != (loop.index0 % 2 == 0)",
        "messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls",
    ),
    "needs thoughts": refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    "text arguments": template_with("{{ '[TOOL_CALLS]' + call.name + '[ARGS]' + call.arguments }}"),
}


@pytest.fixture(scope="module")
def theirs():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([*SPECIAL_TAGS[:2], "<|tool_call_start|>", "<|tool_call_end|>"], special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def render(theirs):
    def render(template, messages, named=None, **options):
        settings = Text(chat_template=template, named_templates=named or {})
        ours = Tokenizer(theirs.backend_tokenizer.to_str(), settings, len(theirs))
        ids = ours.encode(messages, Framing.parse(options)).ids
        return "".join(
            f"«{theirs.decode([at])}»" if at in theirs.added_tokens_decoder else theirs.decode([at]) for at in ids
        )

    return render


def plain(text):
    return re.sub("[«»]", "", text)


@pytest.mark.parametrize("name", FUSSY)
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
def test_a_fussy_template_keeps_its_wording_and_loses_nothing(render, name, tools):
    for messages in CONVERSATIONS:
        before, text = json.dumps(messages), render(FUSSY[name], messages, tools=tools)
        assert sorted(re.findall(r"WORD\d+", text)) == sorted(re.findall(r"WORD\d+", before)), messages
        assert text.count("«[TOOL_CALLS]»sky«[ARGS]»{") == before.count("WORD4")
        assert not any(words in text for words in OURS) and ("Weather" in text) == bool(tools)
        assert json.dumps(messages) == before


def test_each_result_follows_its_own_call_if_calls_must_come_singly(render):
    text = render(FUSSY["one call"], CONVERSATIONS[4], tools=TOOLS)
    assert re.findall(r"WORD[45]\d", text) == ["WORD41", "WORD51", "WORD42", "WORD52"]


@pytest.mark.parametrize("name", CALLS)
def test_a_willing_template_renders_as_in_transformers(render, theirs, name):
    call = calling(1, 2)
    parsed = [
        own | {"function": {"name": "sky", "arguments": json.loads(own["function"]["arguments"])}}
        for own in call["tool_calls"]
    ]
    results = [result(at) | {"content": "cold"} for at in (1, 2)]
    expected = theirs.apply_chat_template(
        [SYSTEM, USER, call | {"tool_calls": parsed}, *results],
        tools=TOOLS,
        chat_template=template_with(CALLS[name]),
        add_generation_prompt=True,
        tokenize=False,
    )
    for given in call, ChatCompletionMessage(**call):
        assert plain(render(template_with(CALLS[name]), [SYSTEM, USER, given, *results], tools=TOOLS)) == expected


ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
    "{% endif %}{% endfor %}" + TEMPLATE
)


@pytest.mark.parametrize("template", [TEMPLATE, ALTERNATING], ids=["any role", "two roles"])
def test_a_template_that_knows_no_tools_gets_our_words(render, template):
    for messages in CONVERSATIONS:
        text = render(template, messages, tools=TOOLS)
        assert sorted(re.findall(r"WORD\d+", text)) == sorted(re.findall(r"WORD\d+", json.dumps(messages)))
        assert json.dumps(TOOLS[0]["function"]) in text and "»tool" not in text
    assert '<tool_call>{"name": "sky", "arguments": {"city": "WORD41"}}</tool_call>' in text
    assert "The function sky returned: WORD51" in text
    assert "Weather" not in render(template, [USER], tools=TOOLS, tool_choice="none")


def test_calls_that_a_template_leaves_to_the_content_are_in_the_models_form(render):
    call = calling(1)
    call["tool_calls"][0]["function"]["arguments"] = {"city": "<|tool_call_end|>", "wet": True}
    text = render("{{ tools | tojson }}{# <|tool_call_start|> #}" + TEMPLATE, [USER, call, result(1)], tools=TOOLS)
    assert '«<|tool_call_start|>»[sky(city="<|tool_call_end|>", wet=True)]«<|tool_call_end|>»' in text
    assert "»tool\nWORD51" in text


def test_other_ways_to_take_tools(render):
    in_system = (
        "{% for m in messages %}{{ m.content }}{% if m.tools %}<tool>{{ m.tools + '</tool>' }}{% endif %}{% endfor %}"
    )
    listed = json.dumps([TOOLS[0]["function"]])
    assert render(in_system, [SYSTEM, USER], tools=TOOLS) == f"WORD0<tool>{listed}</tool>WORD1"
    assert render("{{ functions + messages[0].content }}", [USER], tools=TOOLS) == f"{listed}WORD1"
    own = render(TEMPLATE, CONVERSATIONS[5], named={"tool_use": FUSSY["needs tools"]})
    assert "«[TOOL_CALLS]»" in own


def test_tools_in_other_shapes_and_schemas_that_a_template_fails_on(render):
    wrapped = refusing("m.function.description + m.function.parameters.properties.city.type == ''", "tools or []")
    expected, bare = render(wrapped, [USER], tools=TOOLS), TOOLS[0]["function"]
    for shape in bare, bare | {"type": "function"}, {"name": "sky", "description": "Weather", "input_schema": CITY}:
        assert render(wrapped, [USER], tools=[shape]) == expected
    odd = bare | {"parameters": {"properties": {"town": True}}}
    assert json.dumps(odd) in render(wrapped, [USER], tools=[odd])


@pytest.mark.parametrize("begun", ["Well", "Well, ", "WORD1", "", "a\n\nb\n"])
@pytest.mark.parametrize("template", [TEMPLATE, template_with(CALLS["json"])], ids=["trims", "keeps"])
def test_a_final_message_is_continued_as_in_transformers(render, theirs, template, begun):
    messages = [USER, {"role": "assistant", "content": begun}]
    expected = theirs.apply_chat_template(messages, chat_template=template, continue_final_message=True, tokenize=False)
    assert plain(render(template, messages, continue_final_message=True)) == expected


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ([USER, calling(1)], {"continue_final_message": True}, "has tool_calls"),
        ([USER], {"continue_final_message": True, "chat_template_kwargs": {"add_generation_prompt": True}}, "exclude"),
        ("text", {"continue_final_message": True}, "go with chat messages"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}], {}, "tool_calls"),
        ([{"role": "assistant", "tool_calls": 3}], {}, "tool_calls"),
        ([{"role": "user"}], {}, "content must be text"),
    ],
)
def test_bad_conversations_are_named(render, messages, options, complaint):
    with pytest.raises(foretree.ForetreeError, match=complaint):
        render(TEMPLATE, messages, **options)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].file.write_text('x') }}",
        "{{ file.write_text('x') }}",
        "{{ tools[0].file.write_text('x') }}",
        "{{ record.file.write_text('x') }}",
        "{{ word.write() }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ dict.mro() }}",
        "{{ namespace(__html__=strftime_now) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
    ],
)
def test_a_template_can_call_nothing_of_the_applications(render, tmp_path, template):
    file = tmp_path / "file"

    class Word(enum.StrEnum):
        A = "a"

        def write(self):
            file.write_text("x")

    arguments = {"file": file, "word": Word.A, "record": dataclasses.make_dataclass("Record", ["file"])(file)}
    with pytest.raises(foretree.ForetreeError, match="template failed"):
        render(template, [USER | {"file": file}], tools=[TOOLS[0] | {"file": file}], chat_template_kwargs=arguments)
    assert not file.exists()


def test_what_the_sandbox_still_allows(render, theirs):
    template = "{% set n = namespace(self=1) %}{% set n.b = dict(a=2) %}{{ n.self }}{{ n.b }}{{ dict.fromkeys('a') }}"
    assert render(template, [USER]) == theirs.apply_chat_template([USER], chat_template=template, tokenize=False)


def test_a_template_is_described(theirs):
    def described(template):
        tokens = json.dumps({"added_tokens": [{"content": tag} for tag in PLAIN_TAGS]})
        return describe_template(Text(chat_template=template), tokens)

    assert described(None) is None
    assert described(TEMPLATE) == ("in Foretree's wording; calls as tagged JSON", "between <think> and </think>")
    assert described(template_with(CALLS["qwen"])).tools == "in the template's wording; calls as Qwen's XML"
    assert "not known" in described(template_with("@{{ call.name }} {{ call.arguments }}")).tools
