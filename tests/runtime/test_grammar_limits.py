"""A grammar that is too costly or cannot be met is a GrammarError, for its own request alone."""

import itertools
import json
import re
import subprocess
import threading

import llguidance
import pytest

import foretree
from foretree.runtime.sampling import grammar, grammar_probe
from support import PROMPT, RandomTrees, outcome, together

OPTIONS = {"temperature": 1, "seed": 1}


def chain_of_references(count):
    links = {f"d{at}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


def chain_of_rules(name, count):
    return (
        f"start: {name}0\n"
        + "".join(f'{name}{at}: "a" {name}{at + 1}\n' for at in range(count))
        + f'{name}{count}: "b"'
    )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"json_schema": chain_of_references(5000)}, "nested too deeply"),
        ({"grammar": chain_of_rules("r", 30000)}, "nested too deeply|seconds to compile"),
        ({"grammar": chain_of_rules("R", 20000) + " <|turn|>"}, "nested too deeply|seconds to compile"),
        pytest.param({"regex": "a?" * 100000}, "too complex", marks=pytest.mark.slow),
        ({"regex": "[ab]c{100000000}"}, "too complex|cannot go on"),
    ],
    ids=range(5),
)
def test_what_would_crash_or_stall_the_process(model, options, complaint):
    with pytest.raises(foretree.GrammarError, match=complaint):
        model.generate(PROMPT, **options)


def test_deep_and_wide_schemas_as_people_write_them_work(model):
    wide = {"type": "object", "properties": {f"field {at}": {"type": "string"} for at in range(200)}}
    for schema in chain_of_references(100), wide:
        assert model.generate(PROMPT, json_schema=schema, max_tokens=1).text.startswith("{")


def test_a_grammar_may_name_a_special_token(model):
    result = model.generate(PROMPT, grammar='start: "a" <|turn|> "b"')
    assert (model.detokenize(result.tokens), result.finish_reason) == ("a<|turn|>b", "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"regex": r"[^\s\S]"},
        {"regex": r"ab[^\s\S]"},
        {"grammar": 'start: start "a"'},
        {"grammar": 'start: "a" start'},
        {"grammar": 'start: "a" x\nx: x'},
        {"json_schema": {"$ref": "#"}},
        {"json_schema": "false"},
        {"json_schema": {"type": "integer", "minimum": 5, "maximum": 4}},
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_nothing_satisfies_never_ends_as_stop(model, options):
    for drafting in {"drafter": "off"}, {"tree": (2, 1)}, {"verify": "block"}:
        with pytest.raises(foretree.GrammarError):
            model.generate(PROMPT, **OPTIONS, **options, **drafting)


def test_requests_do_not_spend_each_others_budget_and_guesses_spend_none(model, monkeypatch):
    monkeypatch.setattr(grammar_probe, "LIMITS", llguidance.LLParserLimits(max_lexer_states=150, verbose_errors=False))
    pattern, outcomes = r"[a-e]{0,200}e[a-e]{20}\.", []

    def ask(seed, count, **drafting):
        try:
            result = model.generate(PROMPT, regex=pattern, temperature=5, seed=seed, max_tokens=count, **drafting)
        except foretree.GrammarError as error:
            return str(error)
        assert result.finish_reason == "length" or re.fullmatch(pattern, result.text)
        return result.tokens

    first = ask(0, 20, drafter="off")
    for seed in range(1, 8):
        outcomes.append(ask(seed, 200, drafter="off"))
        assert ask(seed, 200, drafter=RandomTrees([], seed), tree=(3, 3)) == outcomes[-1]
    assert any("cannot go on" in str(each) for each in outcomes)
    assert len(first) == 20 and ask(0, 20, drafter="model", tree=(3, 3)) == first


def test_masks_that_take_too_long_end_their_own_request(bundle, monkeypatch):
    with foretree.load(bundle, max_sequences=2) as model:
        plain = {"max_tokens": 40, "ignore_eos": True}
        expected = outcome(model.generate(PROMPT, **plain))
        monkeypatch.setattr(grammar.time, "thread_time", itertools.count(0, 0.1).__next__)
        other, costly = together(model, (PROMPT, plain), (PROMPT, {"regex": "[a-z]{99}"}))
    assert outcome(other) == expected
    assert isinstance(costly, foretree.GrammarError) and "takes too long" in str(costly)


def test_cancelling_kills_a_compile(model, monkeypatch):
    cancel, started, start = threading.Event(), [], subprocess.Popen

    def start_and_cancel(*arguments, **options):
        started.append(start(*arguments, **options))
        threading.Timer(0.2, cancel.set).start()
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_cancel)
    result = model.generate(PROMPT, regex="a?" * 100000, cancel=cancel)
    assert (result.tokens, result.finish_reason, started[0].returncode) == ([], "cancelled", -9)


def test_a_grammar_is_tried_once(model, monkeypatch):
    first = model.generate(PROMPT, regex="[a-z]{9}").text
    monkeypatch.setattr(subprocess, "Popen", None)
    assert model.generate(PROMPT, regex="[a-z]{9}").text == first


def test_an_application_with_no_python_to_start_does_without_the_trial(model, monkeypatch, caplog):
    monkeypatch.setattr("sys.executable", "/opt/application")
    assert json.loads(model.generate(PROMPT, json_schema={"const": [1]}).text) == [1]
    assert "no limit on its time or depth" in caplog.text
