"""`foretree serve` as a process on loopback, through the real openai client."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from server.serving import CHAT, serving

from foretree.export import export
from foretree.server.choices import Echo
from foretree.server.logprobs import Offsets
from support import PROMPT, save, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$")  # as the client calls /v1/completions

SAMPLING = {"max_tokens": 24, "temperature": 1.0, "seed": 3}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "required": ["n"],
    "additionalProperties": False,
}
SCHEMA |= {"$defs": {"n": {"enum": [1, 2]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("a", "b")]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A bundle whose context takes minutes to fill."""
    folder = tmp_path_factory.mktemp("endless")
    return export(
        save(tiny_model(max_position_embeddings=1 << 18), folder / "in"),
        folder / "out",
        context=1 << 18,
        progress=False,
    )


def test_chat_is_the_librarys_text(server, model):
    expected = model.generate(CHAT, logprobs=2, **SAMPLING)
    reply = server.chat(logprobs=True, top_logprobs=2, **SAMPLING)
    choice, entries = reply.choices[0], reply.choices[0].logprobs.content
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected.text,
        expected.finish_reason,
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(model.tokenize(CHAT)),
        len(expected.tokens),
    )
    assert [entry.logprob for entry in entries] == [
        known[token] for token, known in zip(expected.tokens, expected.logprobs, strict=True)
    ]
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    spelled = b"".join(bytes(entry.bytes) for entry in entries if not entry.token.startswith("<|"))
    assert spelled.decode(errors="replace") == expected.text


def test_streaming_with_several_choices_and_usage(server, model):
    with server.client.chat.completions.stream(
        model="tiny",
        messages=CHAT,
        n=3,
        stream_options={"include_usage": True},
        max_completion_tokens=9,
        temperature=1,
        seed=3,
    ) as stream:
        events = [event.chunk for event in stream if event.type == "chunk"]
        final = stream.current_completion_snapshot
    expected = [model.generate(CHAT, max_tokens=9, temperature=1, seed=seed) for seed in (3, 4, 5)]
    assert {choice.index: choice.message.content for choice in final.choices} == {
        at: one.text for at, one in enumerate(expected)
    }
    assert (events[-1].choices, events[-1].usage.completion_tokens) == ([], sum(len(one.tokens) for one in expected))


def test_completions(server, model):
    create, text = server.client.completions.create, model.generate(PROMPT, **SAMPLING).text
    reply = create(model="tiny", prompt=[PROMPT, "the"], logprobs=1, **SAMPLING)
    assert [choice.text for choice in reply.choices] == [text, model.generate("the", **SAMPLING).text]
    assert len(reply.choices[0].logprobs.token_logprobs) == len(reply.choices[0].logprobs.text_offset) > 0
    events = list(create(model="tiny", prompt=model.tokenize(PROMPT), stream=True, stop=text[6:9], **SAMPLING))
    assert "".join(event.choices[0].text for event in events) == text[: text.index(text[6:9])]
    assert events[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt(server, model, as_ids, max_tokens):
    text = "the cat è 日本 ü sat"
    ids, answer = model.tokenize(text), model.generate(text, max_tokens=max_tokens, ignore_eos=True)
    request = {"model": "tiny", "prompt": ids if as_ids else text, "echo": True, "max_tokens": max_tokens}
    request["extra_body"] = {"ignore_eos": True}
    assert server.client.completions.create(**request).choices[0].text == text + answer.text
    first, second = server.client.completions.create(**request, logprobs=1, n=2).choices
    whole = first.logprobs
    assert (first.text, whole) == (text + answer.text, second.logprobs)
    assert whole.token_logprobs[0] is None and whole.top_logprobs[0] is None
    assert whole.token_logprobs[1:] == pytest.approx(model.score(ids + answer.tokens), abs=1e-4)
    likeliest = [model.generate(ids[:at], max_tokens=1, logprobs=0).logprobs[0] for at in range(1, len(ids))]
    assert [[*top.values()] for top in whole.top_logprobs[1 : len(ids)]] == [
        pytest.approx([*known.values()], abs=1e-4) for known in likeliest
    ]
    offsets = [start for start, _ in tiny_tokenizer()(text, return_offsets_mapping=True)["offset_mapping"]]
    assert whole.text_offset[: len(ids) + 1] == offsets + [len(text)] * bool(max_tokens)

    parts = [event.choices[0] for event in server.client.completions.create(**request, logprobs=1, stream=True)]
    assert "".join(part.text for part in parts) == first.text
    for name, expected in whole:
        assert [item for part in parts if part.logprobs for item in getattr(part.logprobs, name)] == expected


def test_offsets_pass_over_a_start_token_and_a_space_that_the_text_lacks():
    spellings = [b"<s>", b" Hi", b" you", b"!"]
    offsets = Offsets(spellings.__getitem__)
    assert offsets.of_echo(Echo("Hi you", [0, 1, 2])) + offsets.of([3]) == [0, 0, 2, 6]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [({"suffix": "x"}, "fill-in"), ({"suffix": "x", "echo": True}, "echo cannot"), ({"best_of": 2}, "best_of")],
)
def test_what_completions_refuse(server, given, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        server.client.completions.create(model="tiny", prompt="a", **given)


def test_what_cannot_change_the_answer_is_accepted(server, model):
    labels = {"metadata": {"a": "b"}, "service_tier": "flex", "store": True, "user": "u", "safety_identifier": "s"}
    labels |= {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}}
    labels |= {"stream_options": {"include_obfuscation": True}, "temperature": 1.0, "extra_body": {"seed": 3}}
    text = model.generate(CHAT, **SAMPLING).text
    assert server.chat(max_tokens=24, **labels).choices[0].message.content == text
    assert server.respond(max_output_tokens=24, max_tool_calls=1, background=False, **labels).output_text == text


def test_tokenize(server, model):
    reference, text = tiny_tokenizer(), "the è <|end|>"
    ids = reference.encode(text)
    answer = server.ask("/tokenize", model="tiny", prompt=text, return_token_strs=True)
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), model.context)
    assert "".join(answer["token_strs"]) == text
    pieces = server.ask("/tokenize", content="aü", with_pieces=True)["tokens"]
    assert [piece["piece"] for piece in pieces] == ["a", [195], [188]]
    for flag in (False, True):
        expected = reference.apply_chat_template(CHAT, add_generation_prompt=flag)["input_ids"]
        assert server.ask("/tokenize", messages=CHAT, add_generation_prompt=flag)["tokens"] == expected
    assert server.ask("/tokenize", prompt="a" * 999)["count"] > model.context
    assert server.ask("/detokenize", tokens=ids) == {"prompt": text, "content": text}
    assert server.send("/tokenize", "{}", key="wrong").getresponse().status == 401


def test_a_begun_answer_is_continued(server, model):
    begun = [*CHAT, {"role": "assistant", "content": "the hat"}]
    ids = tiny_tokenizer().apply_chat_template(begun, continue_final_message=True)["input_ids"]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    reply = server.chat(messages=begun, extra_body=flags, **SAMPLING)
    assert server.ask("/tokenize", messages=begun, **flags)["tokens"] == ids
    assert reply.choices[0].message.content == model.generate(ids, **SAMPLING).text


def test_response_format(server):
    reply = server.chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}})
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)
    assert server.chat(response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content.startswith("{")


@pytest.mark.slow
def test_tools_round_trip(endless):
    with serving(endless) as server:
        (reply,) = server.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "b"}}).choices
        assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
        assert [call.function.name for call in reply.message.tool_calls] == ["b"]
        with server.client.chat.completions.stream(
            model="tiny",
            messages=CHAT,
            tools=[{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS],
            tool_choice="required",
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), SCHEMA)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
        sizes = [
            server.chat(messages=messages, tools=TOOLS, max_tokens=2).usage.prompt_tokens
            for messages in (CHAT, [*CHAT, message, result])
        ]
        assert (
            server.chat(tools=TOOLS, tool_choice="none", max_tokens=2).usage.prompt_tokens + 200
            < sizes[0]
            < sizes[1] - 60
        )


def test_models_health_and_the_key(server):
    assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert server.send("/health", key="").getresponse().status == 200
    assert server.send("/metrics", key="é").getresponse().status == 401
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="no model"):
        server.chat(model="other")


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"functions": [{"name": "a"}]}, "functions is not supported: use tools"),
        ({"modalities": ["audio"]}, "modalities.0: .* not 'audio'"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type: .* not 'custom'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "c"}}}, "not among the tools"),
        ({"prediction": {"type": "content", "content": [{"type": "text"}]}}, "prediction.content.0.text"),
        ({"extra_body": {"continue_final_message": True, "add_generation_prompt": True}}, "cannot be combined"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "function_call is not supported"),
        ({"temperature": -1, "stream": True}, "temperature"),
        ({"n": 0}, "n"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"messages": [{"role": "user", "content": "x" * 999}]}, "more than the context"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "only text"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"response_format": {"type": "json_schema"}}, "needs its json_schema"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_honoured_is_refused(server, given, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint) as caught:
        server.chat(**given)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff\xfe\x00", 400),
        ("/v1/completions", b"[" * 100000, 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "\\ud800": 1}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/completions", b'{"prompt": []}', 400),
        ("/v1/completions", b" " * 200001, 413),
        ("/v1/completions", None, 405),
        ("/v1/responses", b"{}", 400),
        ("/v1/responses", b'{"input": [3]}', 400),
        ("/v1/responses", b'{"input": [{"type": {"a": 1}}]}', 400),
        ("/v1/responses", b'{"input": "a", "tool_choice": {"type": []}}', 400),
        ("/v1/responses", b'{"input": "a", "metadata": {"a": ' + b"[" * 900 + b"]" * 900 + b"}}", 400),
        ("/v1/responses/resp_1", None, 404),
        ("/tokenize", b"{}", 400),
        ("/tokenize", b'{"prompt": "\\ud800"}', 400),
        ("/tokenize", b'{"prompt": "a", "tool_choice": "none"}', 400),
        ("/tokenize", b'{"prompt": "a", "model": "other"}', 404),
        ("/detokenize", b'{"tokens": [99999]}', 400),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_requests(server, path, body, status):
    response = server.send(path, body).getresponse()
    assert response.status == status and json.load(response)["error"]["message"]


def test_each_of_many_clients_gets_its_own_text(server, model):
    before = server.metric("foretree_generated_tokens_total")
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda seed: server.chat(**SAMPLING | {"seed": seed}), range(36)))
    assert [reply.choices[0].message.content for reply in replies] == [
        model.generate(CHAT, **SAMPLING | {"seed": seed}).text for seed in range(36)
    ]
    assert server.metric("foretree_generated_tokens_total") - before == sum(
        reply.usage.completion_tokens for reply in replies
    )


@pytest.mark.slow
def test_the_queue_is_bounded_and_leaving_stops_the_work(endless):
    with serving(endless, "--max-sequences", "1", "--max-queue", "1") as server:
        held = [
            server.send(
                "/v1/completions",
                json.dumps({"prompt": "a", "max_tokens": 1 << 18, "ignore_eos": True, "stream": stream}),
            )
            for stream in (False, True)
        ]
        server.wait_for(2)
        with pytest.raises(openai.InternalServerError, match="queue is full") as caught:
            server.chat(max_tokens=1)
        assert caught.value.status_code == 503
        for connection in held:
            connection.close()
        server.wait_for(0)
        assert server.chat(max_tokens=1, timeout=30).usage.completion_tokens == 1  # so the only cache is free


def test_clients_that_leave_a_costly_compile_hold_nobody_up(server):
    body = {"prompt": "a", "max_tokens": 1}
    held = [server.send("/v1/completions", json.dumps(body | {"regex": "a?" * (90000 + at)})) for at in range(10)]
    server.wait_for(10)
    assert server.chat(max_tokens=1).usage.completion_tokens == 1
    assert server.metric("foretree_sequences") == 10
    for connection in held:
        connection.close()
    server.wait_for(0)


def test_errors_carry_their_code(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(model="tiny", prompt="the cat " * 20000)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="nothing satisfies"):
        server.chat(extra_body={"grammar": 'start: "a" x\nx: x'})


@pytest.mark.slow
def test_shutting_down_ends_a_running_stream_with_an_error(endless):
    with serving(endless) as server:
        stream = server.chat(stream=True, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        server.process.wait(60)


def test_the_log_holds_nothing_that_a_client_wrote(bundle):
    with serving(bundle, "--any-model") as server:
        usage = server.chat(model="secret", messages=[{"role": "user", "content": "secret"}], max_tokens=2).usage
        server.ask("/v1/completions?secret", prompt="secret" * 999)
        server.ask("/v1/responses", input="a", secret=1)
        server.ask("/v1/models/secret")
        server.ask("/secret%0Aforged")
        server.send("/metrics", key="secret").getresponse()
    lines = [re.fullmatch(r"[-+:T\d]+ (.*) seconds=[\d.]+", line)[1] for line in server.log.splitlines()]
    counts = f"prompt_tokens={usage.prompt_tokens} cached_tokens=0 completion_tokens={usage.completion_tokens}"
    assert lines == [
        f"POST /v1/chat/completions 200 {counts}",
        "POST /v1/completions 400 code=context_length_exceeded",
        "POST /v1/responses 400 code=unsupported_parameter",
        "GET /v1/models/{name} 200",
        "GET - 404",
        "GET /metrics 401 code=invalid_api_key",
    ]


@pytest.mark.slow
def test_a_log_that_nobody_reads_holds_nothing_up(bundle):
    with serving(bundle) as server, contextlib.closing(server.send("/health")) as connection:
        for _ in range(2000):  # a pipe takes about 1,200 lines
            connection.getresponse().read()
            connection.request("GET", "/health")
        assert server.chat(max_tokens=1, timeout=30).usage.completion_tokens == 1
    assert 0 < server.log.count("\n") < 2000
    with serving(bundle, "--no-request-log") as server:
        server.chat(max_tokens=1)
    assert server.log == ""


def test_a_taken_port_is_one_line(server, bundle):
    done = subprocess.run(
        [sys.executable, "-m", "foretree", "serve", bundle, "--port", str(server.port)], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "cannot listen" in done.stderr
