"""A call is constrained as it is written, in the model's own form and after its thought."""

import datetime
import enum
import json

import jsonschema
import pydantic
import pytest

import foretree
from steering import CALLS, steer, tagged
from support import Oracle, RandomTrees

QUESTION = [{"role": "user", "content": "?"}]
PROPERTIES = {
    "city": {"type": "string"},
    "unit": {"$ref": "#/$defs/unit"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "wet": {"type": ["boolean", "null"]},
    "other": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    "at": {"type": "object", "properties": {"x": {"enum": [1, "1", None]}}, "required": ["x"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["days"], "$defs": {"unit": {"enum": ["C", "1"]}}}
BOUNDED = SCHEMA | {"properties": PROPERTIES | {"city": {"type": "string", "maxLength": 4}}}
EITHER = {"anyOf": [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]}
REPORT = {"type": "object", "properties": {"name": {"enum": ["<think>", "<tool_call>{"]}}, "required": ["name"]}


def tool(name="sky", parameters=SCHEMA, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def form(name, **others):
    return {"chat_template_kwargs": {"chat_template": name, **others}}


def written(model, name, **arguments):
    """As that template writes the call."""
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": arguments}}]}
    text = model.detokenize(model.tokenize([*QUESTION, call], **form(name, add_generation_prompt=False)))
    return text.rpartition("assistant\n")[2].removesuffix("<|end|>")


def has_tags(model):
    return len(model.tokenize("<think>")) == 1


def calls_of(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize("name", [*CALLS, "default"])
def test_a_random_model_writes_valid_calls_in_each_form(either_model, name):
    schemas = {"sky": BOUNDED, "either": EITHER, "none": {"type": "object", "properties": {}}}
    options = {"tools": [tool(*pair) for pair in schemas.items()], "tool_choice": "required", "temperature": 2}
    options |= {"parallel_tool_calls": False, "max_tokens": 400, **form(name)}
    options["logit_bias"] = dict.fromkeys(
        either_model.tokenize("<think>[THINK]<|channel>") * has_tags(either_model), -99
    )
    for seed in range(4):
        plain = either_model.generate(QUESTION, seed=seed, drafter="off", **options)
        ((called, arguments),) = calls_of(plain)
        jsonschema.validate(arguments, schemas[called])
        assert (plain.finish_reason, plain.content) == ("stop", "") and arguments.keys() <= {*PROPERTIES, *"ab"}
        drafter = RandomTrees(plain.tokens, seed) if seed % 2 else Oracle(plain.tokens, wrong_at=3)
        assert (
            either_model.generate(QUESTION, seed=seed, drafter=drafter, tree=(2, 2, 1), **options).tokens
            == plain.tokens
        )


@pytest.mark.parametrize("name", CALLS)
def test_a_strict_call_is_left_alone_if_right_and_mended_if_wrong(either_model, name, monkeypatch):
    model, options = either_model, {"tools": [tool()], "max_tokens": 400, **form(name)}
    right, wrong = (written(model, name, city='a "b"', unit=unit) for unit in "CK")
    options["tools"] = [tool(parameters=SCHEMA | {"required": ["unit"], "properties": dict([*PROPERTIES.items()][:2])})]
    thought = f"<think>{wrong}?</think>\n" if has_tags(model) else ""
    steer(monkeypatch, model, f"{thought}Well. {right}\n{right} Done.", thought + wrong, "No call <is> needed.")
    result = model.generate(QUESTION, **options)
    assert calls_of(result) == [("sky", {"city": 'a "b"', "unit": "C"})] * 2
    assert result.content.split() == ["Well.", "Done."] and result.stats.reasoning_tokens == len(
        model.tokenize(thought[:-1])
    )
    mended = model.generate(QUESTION, **options)
    assert mended.tool_calls[0].arguments in [{"city": 'a "b"', "unit": unit} for unit in "C1"]
    assert model.detokenize(mended.tokens).startswith(thought + wrong.partition("K")[0])
    assert model.generate(QUESTION, **options).content == "No call <is> needed."


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", None),
        ("lfm", """<|tool_call_start|>[sky(a='São "x"', b=False, c=None, d='C')]<|tool_call_end|>"""),
        ("gemma", """<|tool_call>call:sky{a:<|"|>São "x"<|"|>,b:false,c:null,d:<|"|>C<|"|>}<tool_call|>"""),
        ("json", tagged("sky", a='São "x"', b=False, c=None, d="C")),
    ],
)
def test_values_may_be_written_as_the_model_was_taught(tagged_model, monkeypatch, name, text):
    optional = [{"type": "string"}, {"type": "boolean"}, {"type": "integer"}, {"$ref": "#/$defs/unit"}]
    properties = {
        key: {"anyOf": [own, {"type": "null"}], "default": None} for key, own in zip("abcd", optional, strict=True)
    }
    arguments = {"a": 'São "x"', "b": False, "c": None, "d": "C"}
    text = text or written(tagged_model, name, **arguments)
    steer(monkeypatch, tagged_model, text)
    strict = tool(parameters=SCHEMA | {"properties": properties, "required": []})
    result = tagged_model.generate(QUESTION, tools=[strict], **form(name))
    assert (calls_of(result), tagged_model.detokenize(result.tokens[:-1])) == ([("sky", arguments)], text)


@pytest.mark.parametrize(
    ("opening", "thought"),
    [
        ("", "<think>\nNot { JSON.\n</think>\n\n"),
        ("<think>\n", "Not { JSON.</think>"),
        ("", "[THINK]Not { JSON.[/THINK]"),
        ("", "<|channel>thought\nNot { JSON.<channel|>"),
    ],
)
def test_a_schema_or_a_required_call_binds_the_answer_and_not_the_thought(tagged_model, monkeypatch, opening, thought):
    steer(monkeypatch, tagged_model, *[f"{thought}Words."] * 2)
    options = form("json", opening=opening)
    result = tagged_model.generate(QUESTION, json_schema=REPORT, **options)
    jsonschema.validate(result.parsed, REPORT)
    assert (result.reasoning, json.loads(result.content)) == ("Not { JSON.", result.parsed)
    result = tagged_model.generate(QUESTION, tools=[tool(parameters=EITHER)], tool_choice="sky", **options)
    assert (result.reasoning, result.content, len(result.tool_calls)) == ("Not { JSON.", "", 1)


def test_a_thought_that_is_closed_or_unknown_cannot_be_opened(tagged_model, spelling_model, monkeypatch):
    for model, options in (tagged_model, form("json", opening="<think></think>")), (spelling_model, {}):
        steer(monkeypatch, model, "<think>a</think>")
        assert model.generate(QUESTION, json_schema=REPORT, **options).text.startswith('{"name": "<')
        monkeypatch.undo()


@pytest.mark.parametrize("name", ["json", "llama", "mistral", "default"])
def test_tools_with_a_schema(either_model, name, monkeypatch):
    model, options = either_model, {"tools": [tool(strict=False)], "json_schema": REPORT, **form(name)}
    steer(monkeypatch, model, written(model, name, days=2), '{"name": "<t')
    called, answered = (model.generate(QUESTION, **options) for _ in range(2))
    assert (calls_of(called), called.content, called.parsed) == ([("sky", {"days": 2})], "", None)
    assert answered.content and answered.tool_calls == [] and json.loads(answered.content) == answered.parsed, (
        answered.text
    )


def test_a_model_that_was_not_taught_tools_cannot_repeat_a_call_for_ever(spelling_model, monkeypatch):
    def steps(**options):
        steer(monkeypatch, spelling_model, *[tagged("sky", days=1)] * 4)
        messages, called = list(QUESTION), []
        for _ in range(3):
            result = spelling_model.generate(messages, **options)
            messages += [result.message, {"role": "tool", "content": "cold"}]
            called += [call.name for call in result.tool_calls]
        monkeypatch.undo()
        return called

    assert steps(tools=[tool()], json_schema=REPORT) == ["sky"] * 2
    assert steps(tools=[tool(), tool("end", EITHER)], tool_choice="required") == ["sky", "sky", "end"]
    assert steps(tools=[tool()], tool_choice="required") == ["sky"] * 3
    assert steps(tools=[tool()], json_schema=REPORT, **form("json")) == ["sky"] * 3


def test_how_many_calls_may_be_required(tagged_model, monkeypatch):
    steer(monkeypatch, tagged_model, *[tagged("sky", days=1) * 2] * 5)
    asked = [
        {"tool_choice": "required", **form("json")},
        {"tool_choice": "required", "parallel_tool_calls": True},
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False, **form("json")},
        {"tool_choice": {"type": "function", "function": {"name": "sky"}}, **form("json")},
    ]
    assert [len(tagged_model.generate(QUESTION, tools=[tool()], **each).tool_calls) for each in asked] == [
        2,
        2,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("field", "keyword"),
    [
        ({"type": "string", "pattern": r"^(?!\.$)\d$"}, "pattern"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "path"}, "format"),
        ({"$ref": "#/$defs/absent"}, r"\$ref"),
        ({"type": "str"}, "type"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ],
)
def test_only_a_strict_tools_schema_is_refused(spelling_model, monkeypatch, field, keyword):
    schema = {"type": "object", "properties": {"days": {"const": 7}, "x": field}, "required": ["days"]}
    with pytest.raises(foretree.GrammarError, match=f"strict tool sky cannot be used: {keyword} of the field x: "):
        spelling_model.stream(QUESTION, tools=[tool("other", strict=False), tool(parameters=schema)])
    steer(monkeypatch, spelling_model, tagged("sky", days=1))
    loose = [tool(parameters=schema, strict=False)]
    assert '"days": 7' in spelling_model.generate(QUESTION, tools=loose, tool_choice="sky", max_tokens=60).text


@pytest.mark.parametrize("name", ["json", "qwen"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"x": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["x"]},
        {"properties": ["x"], "required": "x", "allOf": 3},
        {"$ref": "#"},
    ],
    ids=range(3),
)
def test_a_loose_schema_may_be_nonsense(spelling_model, monkeypatch, schema, name):
    steer(monkeypatch, spelling_model, tagged("sky"))
    options = {"tools": [tool(parameters=schema, strict=False)], "tool_choice": "sky", **form(name)}
    assert calls_of(spelling_model.generate(QUESTION, max_tokens=60, **options)) == [("sky", {})]


class Unit(enum.Enum):
    CELSIUS = "C"


class Day(pydantic.BaseModel):
    date: datetime.date = pydantic.Field(description="of the\nforecast")
    unit: Unit


def test_a_model_is_told_what_a_grammar_cannot_convey(spelling_model, monkeypatch):
    def prompt(schema):
        return spelling_model.detokenize(spelling_model.tokenize(QUESTION, json_schema=schema))

    assert "?\n\nThe JSON's fields:\n- date: of the forecast; written as YYYY-MM-DD<|end|>" in prompt(Day)
    assert "- date: written as YYYY-MM-DD<|end|>" in prompt(Day.model_json_schema())
    assert prompt(REPORT | {"description": "a report"}) == prompt(None)
    steer(monkeypatch, spelling_model, '{"date": "2027-03-03", "unit": "C", "date": "3032-03-03"}')
    result = spelling_model.generate(QUESTION, json_schema=Day)
    assert result.parsed == Day(date=datetime.date(2027, 3, 3), unit=Unit.CELSIUS)
    assert result.stats.prompt_tokens == len(spelling_model.tokenize(QUESTION, json_schema=Day))


def test_a_begun_message_is_continued_under_its_grammar(tagged_model, monkeypatch):
    def continued(begun, **options):
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        return tagged_model.generate(messages, continue_final_message=True, **options, **form("json"))

    steer(monkeypatch, tagged_model, '03-03", "unit": "C"}', "2}}</tool_call>", " so.</think>Yes", " then")
    result = continued('{"date": "2027-', json_schema=Day)
    assert (result.content, result.parsed.date.year) == ('03-03", "unit": "C"}', 2027)
    assert calls_of(continued(tagged("sky", days=2).partition("2")[0], tools=[tool()])) == [("sky", {"days": 2})]
    result = continued("<think>It is")
    assert (result.reasoning, result.content, continued("<think></think>Well").content) == (" so.", "Yes", " then")
    with pytest.raises(foretree.GrammarError, match="does not start as json_schema demands"):
        continued("Sure: ", json_schema=Day)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": [tool()], "tool_choice": "any"}, "'any' asks for a function that is not among"),
        ({"tools": [tool()], "tool_choice": 3}, "tool_choice must be"),
        ({"tools": [tool()], "tool_choice": "sky", "regex": "a"}, "excludes regex"),
        ({"tools": [tool(), tool(parameters=EITHER)]}, "two tools are named 'sky'"),
        ({"tools": [{"function": {"parameters": {}}}]}, "needs a name"),
        ({"tools": [tool(parameters="none")]}, "must be a JSON schema"),
        ({"tools": tool()}, "must be a list"),
        ({"tools": ["sky"]}, "must be a list of functions"),
        ({"tools": [lambda: 1]}, "function with a name"),
        ({"tools": [tool()] * 1025}, "limit of 1024"),
        ({"parallel_tool_calls": 1}, "True or False"),
        ({"tool_choise": "auto"}, "did you mean 'tool_choice'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tools_are_named(spelling_model, options, complaint):
    with pytest.raises(foretree.ForetreeError, match=complaint):
        spelling_model.stream(QUESTION, **options)
