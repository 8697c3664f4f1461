"""`model.chat()`, and Python functions as tools."""

import datetime
import functools
import json
import threading
from typing import Literal

import pydantic
import pytest
from transformers.utils import get_json_schema

import foretree
from foretree.runtime.chat.tools import parse_tools
from steering import steer, tagged


def sky(city: str, days: int = 1, unit: Literal["C", "F"] = "C"):
    """Tells the weather.

    Args:
        city: Where.
        days: How far
            ahead.
        unit: Of degrees.
    """
    return {"city": city, "degrees": -days}


def weekday(day: datetime.date):
    return f"{day:%A} {10 // (day.day - 1)}"


def test_a_functions_schema_says_what_that_of_transformers_does():
    ours, theirs = parse_tools([sky])[0].listing, get_json_schema(sky)
    assert [own.pop("default", None) for own in ours["function"]["parameters"]["properties"].values()] == [None, 1, "C"]
    days = ours["function"]["parameters"]["properties"]["days"]
    days["description"] = days["description"].replace("\n", " ")
    assert ours == theirs


def test_other_callables_as_tools():
    class Order(pydantic.BaseModel):
        """Places an order."""

        count: int

        def cancel(self, why: str): ...

    tools = parse_tools([functools.partial(sky, unit="F"), Order, Order(count=1).cancel])
    assert [(tool.name, [*tool.properties]) for tool in tools] == [
        ("sky", ["city", "days"]),
        ("Order", ["count"]),
        ("cancel", ["why"]),
    ]

    assert [(tool.constrained, tool.function is None) for tool in tools] == [(True, False), (True, True), (True, False)]

    def locked(lock: threading.Event): ...

    def positional(a, /): ...

    for function, complaint in (locked, "tool locked have no JSON schema"), (positional, "by name"):
        with pytest.raises(foretree.ForetreeError, match=complaint):
            parse_tools([function])


def test_it_keeps_its_history_and_the_cache(tagged_model, monkeypatch):
    steer(monkeypatch, tagged_model, "One.", "<think>Hm.</think>Two.", "Two.")
    chat = tagged_model.chat("Be brief.", max_tokens=30)
    first = chat.send("Hi")
    chunks = list(chat.stream("More"))
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "One."},
        {"role": "user", "content": "More"},
        {"role": "assistant", "content": "Two.", "reasoning_content": "Hm."},
    ]
    assert chunks[-1].stats.reused_tokens >= first.stats.prompt_tokens + len(first.tokens) - 1
    chat.clear()
    assert chat.send("Hi", max_tokens=1).finish_reason == "length" and len(chat.messages) == 3


def test_functions_are_run_and_their_failures_told(tagged_model, monkeypatch, caplog):
    calls = tagged("sky", city="Oslo", days=3) + tagged("weekday", day="2027-03-03")
    steer(monkeypatch, tagged_model, *[f"Wait. {calls}", tagged("weekday", day="2027-03-01"), "Cold."] * 2)
    chat = tagged_model.chat(tools=[sky, weekday])
    result = chat.send("Well?")
    assert (result.content, result.tool_calls) == ("Cold.", [])
    told = [message for message in chat.messages if message["role"] == "tool"]
    assert [message["content"] for message in told[:2]] == ['{"city":"Oslo","degrees":-3}', "Wednesday 5"]
    assert told[2]["content"].startswith("Error: ZeroDivisionError") and "the tool weekday failed" in caplog.text
    ids = [call["id"] for message in chat.messages for call in message.get("tool_calls", [])]
    assert [message["tool_call_id"] for message in told] == ids and json.dumps(chat.messages)
    chunks = list(chat.stream("Again?"))
    assert "".join(chunk.content for chunk in chunks).split() == ["Wait.", "Cold."]
    assert [call.name for chunk in chunks for call in chunk.tool_calls] == ["sky", "weekday", "weekday"]
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_after_its_last_step_a_model_is_not_told_of_the_tools(tagged_model, monkeypatch):
    steer(monkeypatch, tagged_model, *[tagged("sky", city="Oslo")] * 2, "Cold.")
    chat = tagged_model.chat(tools=[sky], max_steps=2, tool_choice="required")
    result = chat.send("Well?")
    assert [message["role"] for message in chat.messages].count("tool") == 2
    assert (result.content, result.stats.prompt_tokens) == ("Cold.", len(tagged_model.tokenize(chat.messages[:-1])))


def test_the_caller_answers_calls_of_tools_that_are_no_functions(tagged_model, monkeypatch):
    steer(monkeypatch, tagged_model, tagged("ask"), "Done.")
    chat = tagged_model.chat(tools=[{"name": "ask"}])
    (call,) = chat.send("Well?").tool_calls
    assert chat.send({"role": "tool", "tool_call_id": call.id, "content": "yes"}).content == "Done."
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "assistant"]


def test_an_answer_that_fails_or_is_left_changes_nothing(tagged_model):
    chat, cancel = tagged_model.chat("Be brief.", ignore_eos=True), threading.Event()
    before, chunks = list(chat.messages), chat.stream("Hi")
    next(chunks), chunks.close(), cancel.set()
    assert chat.send("Hi", cancel=cancel).finish_reason == "cancelled"
    with pytest.raises(foretree.ContextLengthError):
        chat.stream("long " * 9999)
    for bad in 3, [3], [], {"content": "no role"}:
        with pytest.raises(foretree.ForetreeError, match="message"):
            chat.stream(bad)
    assert chat.messages == before


def test_bad_options_are_named_at_once(tagged_model):
    async def later(): ...

    for options, complaint in [
        ({"top_p": 7}, "top_p"),
        ({"tools": [later]}, "cannot await"),
        ({"system": 1}, "system"),
    ]:
        with pytest.raises(foretree.ForetreeError, match=complaint):
            tagged_model.chat(**options)


def test_trimming_is_rare_and_keeps_the_system_message_and_whole_exchanges(chatters, monkeypatch):
    with foretree.load(chatters(True), context=1500, threads=1) as model:
        steer(monkeypatch, model, *[tagged("sky", city="Oslo"), "Cold."] * 30)
        chat, trims = (
            model.chat("Be brief.", tools=[sky], max_tokens=80, chat_template_kwargs={"chat_template": "json"}),
            0,
        )
        for turn in range(30):
            count, stats = len(chat.forgotten), [chunk.stats for chunk in chat.stream(f"Day {turn}?")]
            assert stats[-1].prompt_tokens + 80 <= 1500
            assert [message["role"] for message in chat.messages[:3]] == ["system", "user", "assistant"]
            if len(chat.forgotten) > count:
                trims += 1
            elif turn:
                assert stats[0].prompt_tokens - stats[0].reused_tokens < 40
    asked = [message["content"] for message in chat.forgotten + chat.messages if message["role"] == "user"]
    assert asked == [f"Day {turn}?" for turn in range(30)] and 2 <= trims <= 8


def test_prefixes_take_what_tokenize_takes(tagged_model, tmp_path):
    system, options = [{"role": "system", "content": "Be brief."}], {"tools": [sky]}
    tagged_model.save_prefix(system, tmp_path / "prefix", **options)
    for keep in (
        lambda: tagged_model.load_prefix(tmp_path / "prefix"),
        lambda: tagged_model.pin_prefix(system, **options),
    ):
        tagged_model.reset(), keep()
        stats = tagged_model.chat("Be brief.", **options).send("Hi", max_tokens=1).stats
        assert stats.prompt_tokens - stats.reused_tokens < 20 < stats.reused_tokens
        tagged_model.unpin_prefix(system, **options)
    with pytest.raises(foretree.ForetreeError, match="'tool' is no option of a prompt"):
        tagged_model.pin_prefix(system, tool=[sky])


def test_a_suffix_is_framed_by_the_models_own_tokens(tagged_model, spelling_model, monkeypatch):
    framed = tagged_model.generate("<|fim_prefix|>the <|fim_suffix|> sat<|fim_middle|>", max_tokens=9)
    assert tagged_model.generate("the ", suffix=" sat", max_tokens=9).tokens == framed.tokens
    assert tagged_model.generate("<|fim_suffix|>", suffix="", max_tokens=0).stats.prompt_tokens > 9
    with pytest.raises(foretree.ForetreeError, match="fill-in tokens"):
        spelling_model.generate("the ", suffix=" sat")
    with pytest.raises(foretree.ForetreeError, match="prompt that is text"):
        tagged_model.generate([5], suffix=" sat")
    steer(monkeypatch, tagged_model, "cat<|fim_pad|>more")
    assert tagged_model.generate("the ", suffix=" sat").text == "cat"
