"""The application in this process, where faults can be put into it."""

import json

import pytest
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
        monkeypatch.setattr("foretree.server.generation.usage_of", fail)
    with client_of(model) as client:
        response = client.post("/v1/completions", json=BODY | {"stream": stream, "drafter": "off"})
        last = json.loads(response.text.strip().rpartition("data: ")[2])
        assert (response.status_code, last["error"]["type"]) == (200 if stream else 500, "server_error")
        metrics = client.get("/metrics").text
    assert 'foretree_requests_total{status="500"} 1.0' in metrics and "foretree_sequences 0.0" in metrics
    assert "a request failed" in caplog.text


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
