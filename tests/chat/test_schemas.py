"""What `json_schema` takes, what it then allows, and what it gives back."""

import dataclasses
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import foretree
from foretree.runtime.request.results import result_of
from foretree.runtime.sampling.schemas import closed
from steering import steer

NUMBER = {"type": "integer", "minimum": 0, "maximum": 9}
A, B = ({"type": "object", "properties": {key: NUMBER}, "required": [key]} for key in "ab")
TREE = {"type": "object", "properties": {"a": NUMBER, "next": {"$ref": "#"}}}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool = True


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    next_door: "Home | None" = None


@dataclasses.dataclass
class Flag:
    raised: bool


@pytest.mark.parametrize(
    ("schema", "kept", "invented"),
    [
        (A, {"a": 1}, {"a": 1, "z": 1}),
        ({"items": A}, [{"a": 1}], [{"a": 1, "z": 1}]),
        (TREE, {"next": {"a": 1}}, {"next": {"z": 1}}),
        (A | {"required": ["a", "c"]}, {"a": 1, "c": "any"}, {"a": 1, "c": 1, "z": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
        (B | {"$ref": "#/$defs/a", "$defs": {"a": A}}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
        (A | {"anyOf": [B, {"required": ["c"]}]}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
        ({"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]}, {"x": {"a": 1, "b": 1}}, {"z": 1}),
        ({"properties": {"properties": A, "const": {"const": A}}}, {"const": A}, {"properties": {"a": 1, "z": 1}}),
        (A | {"additionalProperties": True}, {"a": 1, "z": 1}, None),
        (A | {"patternProperties": {"^z": {}}}, {"a": 1, "z": 1}, None),
        (
            {"allOf": [{"$ref": "#/$defs/a"}, {"additionalProperties": NUMBER}], "$defs": {"a": A}},
            {"a": 1, "z": 1},
            None,
        ),
        ({"type": "object", "properties": {}}, {"z": 1}, None),
    ],
)
def test_an_object_gets_no_invented_keys_and_keeps_its_own(spelling_model, schema, kept, invented):
    validator = jsonschema.Draft202012Validator(closed(schema))
    assert validator.is_valid(kept) and (invented is None or not validator.is_valid(invented))
    assert invented is None or jsonschema.Draft202012Validator(schema).is_valid(invented)
    assert spelling_model.generate("a", json_schema=schema, max_tokens=1).tokens


def test_closing_only_ever_narrows_a_schema():
    def schema_of(chooser, depth):
        keys = chooser.sample("abc", chooser.randint(0, 2))
        own = {"properties": {key: schema_of(chooser, depth - 1) if depth else {} for key in keys}}
        extras = [{}, {"required": keys[:1]}, {"additionalProperties": False}, {"$ref": "#/$defs/a"}]
        if depth:
            extras += [{word: [schema_of(chooser, depth - 1) for _ in "ab"]} for word in ("allOf", "anyOf")]
            extras += [{"not": schema_of(chooser, 0) | {"required": ["a"]}}]
        return own | chooser.choice(extras)

    def value_of(chooser, depth):
        return {
            key: value_of(chooser, depth - 1) if depth else 1 for key in chooser.sample("abcz", chooser.randint(0, 2))
        }

    valid = 0
    for seed in range(150):
        chooser = random.Random(seed)
        schema = schema_of(chooser, 2) | {"$defs": {"a": {"properties": {"a": {}}}}}
        wide, narrow = map(jsonschema.Draft202012Validator, (schema, closed(schema)))
        for value in filter(narrow.is_valid, (value_of(chooser, 1) for _ in range(12))):
            assert wide.is_valid(value), (schema, value)
            valid += 1
    assert valid > 300


@pytest.mark.parametrize("prompt", ["a", [{"role": "user", "content": "a"}]], ids=["text", "chat"])
def test_a_class_gives_an_instance(spelling_model, prompt):
    for seed in range(5):
        result = spelling_model.generate(prompt, json_schema=Home, temperature=2, seed=seed)
        assert result.parsed == Home.model_validate_json(result.text, extra="forbid")
    assert (
        result_of(list(spelling_model.stream(prompt, json_schema=Home, temperature=2, seed=4))).parsed == result.parsed
    )
    flags = spelling_model.generate(
        prompt, json_schema=Annotated[list[Flag], pydantic.Field(min_length=1, max_length=2)]
    )
    assert {type(flag) for flag in flags.parsed} == {Flag}
    for cut in {"max_tokens": 5}, {"stop": "kind"}, {"stop": "}}"}:
        result = spelling_model.generate(prompt, json_schema={"const": {"a": {"kind": 1}}}, **cut)
        assert result.parsed is None and result.text.startswith("{")


def test_an_answer_that_the_class_refuses_is_named(spelling_model, monkeypatch):
    class Odd(pydantic.BaseModel):
        number: Annotated[int, pydantic.AfterValidator(lambda number: int("odd" if number % 2 == 0 else number))]

    steer(monkeypatch, spelling_model, '{"number": 2}')
    with pytest.raises(foretree.GrammarError, match=r'Odd refuses number: .* It was .{"number": 2}'):
        spelling_model.generate("a", json_schema=Odd)


def test_openais_wrappers_are_unwrapped(spelling_model):
    wrapper, expected = {"name": "x", "schema": A, "strict": True}, spelling_model.generate("a", json_schema=A).parsed
    jsonschema.validate(expected, A)
    for given in (
        wrapper,
        json.dumps(wrapper),
        {"type": "json_schema", "json_schema": wrapper},
        wrapper | {"type": "json_schema"},
    ):
        assert spelling_model.generate("a", json_schema=given).parsed == expected
    own = {
        "properties": {"name": {"const": 1}, "schema": {"const": 2}},
        "required": ["name", "schema"],
        "type": "object",
    }
    assert spelling_model.generate("a", json_schema=own).parsed == {"name": 1, "schema": 2}


def test_a_refused_keyword_is_named_with_its_field(spelling_model):
    class Room(pydantic.BaseModel):
        colours: set[str]

    class House(pydantic.BaseModel):
        rooms: list[Room] | None

    with pytest.raises(foretree.GrammarError, match=r"uniqueItems of the field rooms\[\]\.colours"):
        spelling_model.stream("a", json_schema=House)
    with pytest.raises(foretree.GrammarError, match="has no JSON schema"):
        spelling_model.stream("a", json_schema=random.Random)
