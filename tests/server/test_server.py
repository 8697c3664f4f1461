"""`foretree serve` as a process on loopback, through the real openai client."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from foretree.export import export
from support import PROMPT, save, tiny_model

KEY = "test-key"
CHAT = [{"role": "user", "content": PROMPT}]
SAMPLING = {"max_tokens": 24, "temperature": 1.0, "seed": 3}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "required": ["n"],
    "additionalProperties": False,
}
SCHEMA |= {"$defs": {"n": {"enum": [1, 2]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("a", "b")]


class Server:
    def __init__(self, process):
        self.process = process
        self.port = int(re.search(r"http://127.0.0.1:(\d+)/v1", process.stderr.readline())[1])
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.chat = lambda **given: self.client.chat.completions.create(**{"model": "tiny", "messages": CHAT} | given)

    def send(self, path, body=None, key=KEY, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(
            "GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"} | (headers or {})
        )
        return connection

    def metric(self, name):
        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_for(self, sequences):
        deadline = time.monotonic() + 60
        while self.metric("foretree_sequences") != sequences:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(bundle, *flags):
    command = [
        sys.executable,
        "-m",
        "foretree",
        "serve",
        bundle,
        "--port",
        "0",
        "--name",
        "tiny",
        "--api-key",
        KEY,
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
            process.terminate()
            assert (process.wait(60), "Traceback" in process.stderr.read()) == (0, False)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(bundles):
    with serving(bundles("int4"), "--max-body", "200000") as running:
        yield running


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
        ({"reasoning_effort": "low"}, "reasoning_effort is not supported"),
        ({"store": True}, "store"),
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


def test_a_taken_port_is_one_line(server, bundle):
    done = subprocess.run(
        [sys.executable, "-m", "foretree", "serve", bundle, "--port", str(server.port)], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "cannot listen" in done.stderr
