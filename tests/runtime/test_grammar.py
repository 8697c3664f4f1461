"""Structured output is valid, and is what plain decoding gives."""

import json
import re

import jsonschema
import pytest

import foretree
from support import PROMPT, Oracle, RandomTrees, on_every_backend, outcome

SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["cat", "日本語", None]}, "maxItems": 3},
    },
    "required": ["the name", "age", "tags"],
    "additionalProperties": False,
}
PATTERN = r"(the|a) [a-z]{2,5} sat on [0-9]{1,3} mats?\."  # Rust and Python know different digits as \d
CONSTRAINTS = {
    "schema": ({"json_schema": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "regex": ({"regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
    "lark": ({"grammar": 'start: "(" /[ab]{1,9}/ ")" | "none"'}, lambda text: re.fullmatch(r"\([ab]+\)|none", text)),
    "gbnf": ({"grammar": 'root ::= "yes" | "no" [0-9]?'}, lambda text: re.fullmatch(r"yes|no\d?", text)),
}


@on_every_backend
@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_valid_and_the_same_with_any_drafter(model, kind):
    constraint, is_valid = CONSTRAINTS[kind]
    for seed in range(6):
        options = constraint | {"temperature": seed % 3, "seed": seed, "logprobs": 1, "ignore_eos": seed == 5}
        plain = model.generate(PROMPT, drafter="off", **options)
        assert plain.finish_reason == "stop" and is_valid(plain.text)
        for drafting in (
            {},
            {"drafter": "model", "tree": (2, 2, 1)},
            {"drafter": RandomTrees(plain.tokens, seed), "tree": (3, 2, 2)},
            {"drafter": Oracle(plain.tokens, wrong_at=2), "tree": (1,) * 7},
            {"drafter": "lookahead"},
        ):
            assert outcome(model.generate(PROMPT, **drafting, **options)) == outcome(plain)
        assert is_valid(model.generate(PROMPT, verify="traversal", **options).text)


def test_forced_tokens_are_drafted(model):
    result = model.generate(
        PROMPT, regex="a fixed text of some length, which nothing else could guess", drafter="suffix", tree=(1,) * 15
    )
    assert result.stats.rounds <= 2 + len(result.tokens) // 16 < len(result.tokens) // 4


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": "a", "grammar": "b"}, "exclude each other"),
        ({"grammar": "start: missing"}, "grammar"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar"),
        ({"regex": "(" * 50000 + ")" * 50000}, "regex"),
        ({"regex": "\ud800"}, "regex"),
        ({"json_schema": "{"}, "json_schema is not valid"),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON"),
        ({"json_schema": 3}, "a dict or text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_constraints_are_named(model, options, complaint):
    with pytest.raises(foretree.ForetreeError if len(options) > 1 else foretree.GrammarError, match=complaint):
        model.stream(PROMPT, **options)


def test_a_dead_end_fails_its_own_request_alone(bundle):
    with foretree.load(bundle, max_sequences=2) as model:
        expected = model.generate(PROMPT, max_tokens=30, ignore_eos=True).tokens
        neighbour = model.stream(PROMPT, max_tokens=30, ignore_eos=True, drafter="off")
        first = next(neighbour).tokens
        with pytest.raises(foretree.GrammarError, match="cannot go on under its grammar"):
            model.generate(PROMPT, regex="xyz", logit_bias={model.tokenize("y")[0]: float("-inf")})
        assert first + [token for chunk in neighbour for token in chunk.tokens] == expected
