"""/v1/responses through the openai client, whose types judge every event."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from server.scripted import REPORT, THOUGHT, WEATHER, WORDS
from server.serving import CHAT

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", **WEATHER}]
ORDER = (
    r"created in_progress (output_item.added ("
    r"content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done |"
    r"content_part.added (output_text.delta )*output_text.done content_part.done |"
    r"function_call_arguments.delta function_call_arguments.done "
    r")output_item.done )+(completed|incomplete)"
)


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def outline(response):
    return [
        (item.type, item.status, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def respond(server, **request):
    """Asks both ways. The events must be in order, and add up to the whole response."""
    whole = Response.model_validate(server.respond(**request).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in server.respond(stream=True, **request)]
    assert re.fullmatch(ORDER, " ".join(event.type.removeprefix("response.") for event in events))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert (outline(final), final.status) == (outline(whole), whole.status)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for at, (item, (_, _, text)) in enumerate(zip(final.output, outline(final), strict=True)):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == at]
        assert "".join(event.delta for event in deltas) == text and {event.item_id for event in deltas} <= {item.id}
    return final


def test_it_is_the_librarys_text(server, model):
    messages = [{"role": "system", "content": "a"}, *CHAT]
    expected = model.generate(messages, max_tokens=20, temperature=1, seed=3, logprobs=2, ignore_eos=True)
    sampling = {"max_output_tokens": 20, "temperature": 1, "extra_body": {"seed": 3, "ignore_eos": True}}
    response = respond(server, instructions="a", top_logprobs=2, **sampling)
    assert outline(response) == [("message", "incomplete", expected.text)]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.stats.prompt_tokens, 20)
    assert [entry.logprob for entry in response.output[0].content[0].logprobs] == [
        known[token] for token, known in zip(expected.tokens, expected.logprobs, strict=True)
    ]


def test_reasoning(scripted):
    response = respond(
        scripted, reasoning={"effort": "low", "summary": "auto"}, include=["reasoning.encrypted_content"]
    )
    assert outline(response) == [("reasoning", "completed", THOUGHT), ("message", "completed", WORDS)]
    assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 4)
    assert outline(respond(scripted, reasoning={"effort": "none"})) == [("message", "completed", WORDS)]
    assert outline(respond(scripted, max_output_tokens=2)) == [("reasoning", "incomplete", "Let me")]
    assert outline(respond(scripted, max_output_tokens=0)) == [("message", "incomplete", "")]
    entries = respond(scripted, include=["message.output_text.logprobs"]).output[1].content[0].logprobs
    assert "".join(entry.token for entry in entries) == WORDS + "<|end|>"


def test_words_and_several_calls(scripted):
    response = respond(scripted, tools=TOOLS, extra_body={"chat_template_kwargs": {"script": "calls"}})
    calls = [("function_call", "completed", json.dumps({"city": city})) for city in ("Oslo", "Rome")]
    assert outline(response) == [("message", "completed", "Both."), *calls]


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
    ids=str,
)
def test_a_call_can_be_required(scripted, choice):
    tools = [{"type": "function", "name": "weather", "parameters": {"properties": {}, "additionalProperties": False}}]
    words = {"chat_template_kwargs": {"script": "plain"}}
    response = respond(scripted, tools=tools, tool_choice=choice, parallel_tool_calls=False, extra_body=words)
    assert (outline(response)[-1], response.to_dict()["tool_choice"]) == (("function_call", "completed", "{}"), choice)


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_helpers_run_a_tool_and_parse_the_answer(scripted, stream):
    def ask(items):
        request = {"model": "tiny", "input": items, "tools": [TOOLS[0] | {"strict": True}], "text_format": Report}
        if not stream:
            return scripted.client.responses.parse(**request)
        with scripted.client.responses.stream(**request) as events:
            return events.get_final_response()

    thought, call = ask(CHAT).output
    assert (call.name, call.parsed_arguments) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17"}
    assert ask([*CHAT, thought, call, result]).output_parsed == Report(**REPORT)


def test_items_make_the_prompt_that_their_chat_makes(server, scripted):
    def call(key):
        return {"id": key, "type": "function", "function": {"name": "weather", "arguments": '{"city": "x"}'}}

    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "b"}]},
        {"type": "message", "role": "user", "content": "c"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "status": "completed", "content": [{"type": "output_text", "text": "d"}]},
        *({"type": "function_call", "call_id": key, **call(key)["function"]} for key in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "e"},
        {"type": "function_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "f"}]},
        {"role": "user", "content": "g"},
    ]
    messages = [
        {"role": "system", "content": "a\n\nb"},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": "d", "reasoning_content": "hm", "tool_calls": [call("1"), call("2")]},
        {"role": "tool", "tool_call_id": "1", "content": "e"},
        {"role": "tool", "tool_call_id": "2", "content": "f"},
        {"role": "user", "content": "g"},
    ]
    # A random model's scores depend on every token, and only the other template shows a thought.
    scores = server.respond(instructions="a", input=items, max_output_tokens=1, top_logprobs=1).output[0].content[0]
    expected = server.chat(messages=messages, max_tokens=1, logprobs=True).choices[0].logprobs.content[0]
    assert scores.logprobs[0].logprob == expected.logprob
    count = scripted.ask("/tokenize", messages=messages)["count"]
    assert scripted.respond(instructions="a", input=items).usage.input_tokens == count
    forgetting = scripted.respond(instructions="a", input=items, reasoning={"context": "current_turn"})
    assert forgetting.usage.input_tokens == count - len(["<think>", "h", "m", "</think>"])


def test_truncation_drops_the_oldest_turns(server, model):
    turns = [{"role": role, "content": f"{at} " * 8} for at in range(10, 30) for role in ("user", "assistant")][:-1]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 300 tokens"):
        server.respond(input=turns, stream=True)
    counts = [len(model.tokenize([{"role": "system", "content": "a"}, *turns[at:]])) for at in range(0, len(turns), 2)]
    response = server.respond(instructions="a", input=turns, truncation="auto", max_output_tokens=50)
    assert response.usage.input_tokens == max(count for count in counts if count <= 250)
    assert server.respond(truncation="auto", max_output_tokens=1).usage.input_tokens == len(model.tokenize(CHAT))


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported: this server stores nothing"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"prompt": {"id": "p"}}, "prompt is not supported"),
        ({"moderation": {"model": "m"}}, "moderation is not supported"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: .* not 'web_search'"),
        ({"tools": [{"type": "function"}]}, "tools.0.name"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"tool_choice": {"type": "function", "name": "a"}}, "not among the tools"),
        ({"input": [{"id": "msg_1"}]}, "input.0: item_reference is not supported"),
        ({"input": [{"type": "web_search_call", "id": "w"}]}, "'web_search_call' are not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "content.0.type: .* not 'input_file'"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input.0.call_id"),
        ({"input": []}, "needs input"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_honoured_is_refused_by_name(scripted, given, complaint):
    with pytest.raises(openai.BadRequestError) as caught:
        scripted.respond(**given)
    assert re.search(complaint, caught.value.body["message"])
