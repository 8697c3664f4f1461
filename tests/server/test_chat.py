"""Thoughts and calls on /v1/chat/completions, from a model that follows a script."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server.scripted import REPORT, THOUGHT, WEATHER, WORDS
from server.serving import CHAT, serving

import foretree

TOOLS = [{"type": "function", "function": WEATHER}]


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def answer(server, stream, **request):
    """The choice, as the client puts it together. All that was sent must be valid under the client's types."""
    if not stream:
        return ChatCompletion.model_validate(server.chat(**request).to_dict()).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **request):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.current_completion_snapshot.choices[0]


def cities(choice):
    return [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls or []]


@pytest.mark.parametrize("stream", [False, True])
def test_the_thought_comes_apart_from_the_answer(scripted, stream):
    choice = answer(scripted, stream)
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (THOUGHT, WORDS, "stop")
    assert scripted.chat().usage.completion_tokens_details.reasoning_tokens == 4


def test_a_flag_leaves_the_thought_inline(script_bundle):
    with serving(script_bundle, "--inline-reasoning") as server:
        for stream in (False, True):
            message = answer(server, stream).message
            assert message.content == f"<think>{THOUGHT}</think>{WORDS}" and not hasattr(message, "reasoning_content")
            assert cities(answer(server, stream, tools=TOOLS)) == ["Oslo"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("drafter", ["off", "auto"])
def test_calls_are_numbered_across_chunks(scripted, stream, drafter):
    request = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": {"script": "calls"}, "drafter": drafter}}
    choice = answer(scripted, stream, **request)
    assert (choice.message.content, cities(choice), choice.finish_reason) == ("Both.", ["Oslo", "Rome"], "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert cities(answer(scripted, stream, parallel_tool_calls=False, **request)) == ["Oslo"]
    cut = answer(scripted, stream, max_tokens=2, **request)
    assert (cities(cut), cut.finish_reason) == (["Oslo"], "length")


def test_tools_go_with_a_response_format(scripted):
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    request = {"model": "tiny", "tools": strict, "response_format": Report}
    first = scripted.client.chat.completions.parse(messages=CHAT, **request).choices[0]
    assert (first.message.content, cities(first), first.message.reasoning_content) == (None, ["Oslo"], THOUGHT)
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "17"}
    second = scripted.client.chat.completions.parse(messages=[*CHAT, first.message, result], **request).choices[0]
    assert (second.message.parsed, second.message.reasoning_content) == (Report(**REPORT), THOUGHT)


def test_effort_verbosity_and_allowed_tools_reach_the_template(scripted):
    def prompt(**request):
        ids = scripted.ask("/tokenize", messages=CHAT, **request)["tokens"]
        assert scripted.chat(extra_body=request, max_tokens=1).usage.prompt_tokens == len(ids)
        return scripted.ask("/detokenize", tokens=ids)["prompt"]

    assert prompt(reasoning_effort="high", verbosity="low").startswith("effort highverbosity low")
    assert prompt(reasoning_effort="none").endswith("<|plain|>")
    assert prompt(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}).endswith("<|words|>")
    tools = [*TOOLS, {"type": "function", "function": {"name": "clock"}}]
    text = prompt(tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}})
    assert "weather" in text and "clock" not in text and "clock" in prompt(tools=tools)


def test_a_suffix_goes_between_the_fill_in_tokens(scripted, script_bundle):
    usage = scripted.ask("/v1/completions", prompt="a(", suffix=")b", max_tokens=1)["usage"]
    with foretree.load(script_bundle, threads=1) as model:
        assert usage["prompt_tokens"] == len(model.tokenize("<|fim_prefix|>a(<|fim_suffix|>)b<|fim_middle|>"))


def test_tokenize_adds_the_start_token_as_each_dialect_does(scripted):
    counts = [
        scripted.ask("/tokenize", **body)["count"]
        for body in (
            {"prompt": "a"},
            {"prompt": "a", "add_special_tokens": False},
            {"content": "a"},
            {"content": "a", "add_special": True},
        )
    ]
    assert counts == [2, 1, 1, 2]
