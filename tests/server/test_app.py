"""The application in this process, where faults can be put into it."""

import json
import re

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from foretree.runtime.drafters.lookup.suffix import SuffixDrafter
from foretree.runtime.model import internals_of
from foretree.server.app import ServerOptions, create_app
from support import fix_latency, watch_passes

BODY = {"prompt": "the cat", "max_tokens": 4, "ignore_eos": True}


def client_of(model, **changes):
    options = {"name": "tiny", "api_key": None, "capacity": 4, "max_body": 9999, "origins": []} | changes
    return TestClient(create_app(model, ServerOptions(**options)), "http://127.0.0.1:8000")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", ["graph", "loop", "server"])
def test_its_own_faults_are_500(model, monkeypatch, caplog, place, stream):
    def fail(*_, **__):
        raise ZeroDivisionError

    if place == "graph":
        for binding in internals_of(model).engine.bindings:
            binding.run = fail
    elif place == "loop":
        watch_passes(model, then=fail)
    else:
        monkeypatch.setattr("foretree.server.generation.Usage.of", fail)
    with client_of(model) as client:
        response = client.post("/v1/completions", json=BODY | {"stream": stream, "drafter": "off"})
        last = json.loads(response.text.strip().rpartition("data: ")[2])
        assert (response.status_code, last["error"]["type"]) == (200 if stream else 500, "server_error")
        metrics = client.get("/metrics").text
    assert 'foretree_requests_total{status="500"} 1.0' in metrics and "foretree_sequences 0.0" in metrics
    assert "a request failed" in caplog.text


def test_a_fault_ends_a_responses_stream_with_valid_events(model):
    watch_passes(model, then=lambda _: 1 / 0)
    with client_of(model) as client:
        lines = client.post("/v1/responses", json={"input": "a", "stream": True}).text.splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.type for event in events[2:]] == ["error", "response.failed"]
    assert events[2].error["type"] == events[3].response.error.code == "server_error"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/tokenize"])
def test_an_allowed_page_passes_the_preflight_and_can_read_errors(model, monkeypatch, path):
    page = {"origin": "https://page.example"}
    asking = {"access-control-request-method": "POST", "access-control-request-private-network": "true"}
    asking["access-control-request-headers"] = "authorization,content-type,x-stainless-os"
    client = client_of(model, api_key="k", origins=[page["origin"]])
    preflight = client.options(path, headers=page | asking)
    assert preflight.headers["access-control-allow-headers"] == asking["access-control-request-headers"]
    assert preflight.headers["access-control-allow-private-network"] == "true"
    answers = [preflight, client.post(path, headers=page)]
    client = TestClient(client.app, headers=page | {"authorization": "Bearer k"}, raise_server_exceptions=False)
    answers.append(client.post(path))
    monkeypatch.setattr("foretree.server.app.parse", lambda *_: 1 / 0)
    answers.append(client.post(path))
    assert [answer.status_code for answer in answers] == [200, 401, 400, 500]
    assert {answer.headers["access-control-allow-origin"] for answer in answers} == {page["origin"]}
    other = client.options(path, headers=asking | {"origin": "https://other.example"})
    assert "access-control-allow-origin" not in other.headers


def test_a_prediction_saves_rounds_and_leaves_the_text(model, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1)
    messages = [{"role": "user", "content": "Hi"}]
    options = {"regex": "[!-~]{60}", "temperature": 1.0, "seed": 7}  # text that is tokenized as it was written
    plain = model.generate(messages, **options)
    model.reset()
    parts = [{"type": "text", "text": text} for text in (plain.text[:9], plain.text[9:])]
    body = options | {"messages": messages, "prediction": {"type": "content", "content": parts}}
    with client_of(model) as client:
        assert client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == plain.text
        rounds = re.search(r"^foretree_rounds_total (.*)", client.get("/metrics").text, re.MULTILINE)[1]
    assert float(rounds) < plain.stats.rounds / 3


def test_a_large_body_is_read_and_no_more_than_the_limit_is_spelled_out(model):
    with client_of(model, max_body=1 << 20) as client:
        assert client.post("/tokenize", json={"content": "~" * 300000}).json()["count"] == 300000
        refusal = client.post("/tokenize", json={"content": "~" * 300000, "with_pieces": True})
        assert (refusal.status_code, "at most 262144" in refusal.text) == (400, True)
        assert client.post("/detokenize", json={"tokens": [5] * 300000}).json()["error"]["param"] == "tokens"


def test_a_drafters_failure_is_a_metric(model, monkeypatch, caplog):
    fix_latency(monkeypatch, lambda rows: 1)
    monkeypatch.setattr(SuffixDrafter, "guess", lambda *_: 1 / 0)
    with client_of(model) as client:
        assert client.post("/v1/completions", json=BODY).status_code == 200
        assert "foretree_drafter_failures_total 1.0" in client.get("/metrics").text
    caplog.clear()


@pytest.mark.parametrize(
    ("headers", "options", "status"),
    [
        ({}, {}, 200),
        ({"host": "localhost:8000"}, {}, 200),
        ({"host": "[::1]:8000"}, {}, 200),
        ({"host": "host.docker.internal:8000"}, {}, 200),
        ({"host": "api.example", "x-forwarded-for": "192.0.2.1"}, {}, 200),
        ({"host": "box.example"}, {"on_loopback": False}, 200),
        ({"origin": "app://editor"}, {}, 200),
        ({"origin": "http://page.example"}, {}, 403),
        ({"origin": "https://localhost.page.example"}, {}, 403),
        ({"origin": "http://127.0.0.1:3000"}, {}, 403),
        ({"origin": "null"}, {}, 403),
        ({"host": "page.example:8000"}, {}, 403),
        ({"host": "[bad"}, {}, 403),
        ({"host": "page.example", "origin": "http://page.example", "x-forwarded-for": "192.0.2.1"}, {}, 403),
        ({"host": "page.example", "origin": "http://page.example"}, {"on_loopback": False}, 403),
        ({"origin": "http://page.example"}, {"origins": ["http://page.example"]}, 200),
        ({"host": "api.example"}, {"origins": ["https://api.example"]}, 200),
        ({"origin": "http://page.example", "authorization": "Bearer k"}, {"api_key": "k"}, 200),
        ({"origin": "http://page.example"}, {"api_key": "k"}, 401),
    ],
    ids=str,
)
def test_web_pages_are_kept_out(model, headers, options, status):
    with client_of(model, **options) as client:
        response = client.post("/v1/completions", json=BODY, headers=headers)
        assert (response.status_code, client.get("/v1/models", headers=headers).status_code) == (status, status)
    assert ("access-control-allow-origin" in response.headers) == ("origins" in options and "origin" in headers)
