"""Other projects' clients against `foretree serve`. Plain pytest collects none of this: .ci/clients runs it."""

import os
import socket

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_DATASETS_OFFLINE": "1",
}

import pytest
from server.scripted import scripted_bundle
from server.serving import KEY, serving


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client may swallow the error, so the attempt is what fails the test."""
    others, resolve = [], socket.getaddrinfo

    def guarded(host, *rest, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError(f"{host} is not the server under test")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert others == []


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    flags = "--backend", "cpu", "--threads", "1", "--any-model"
    with (
        serving(scripted_bundle(tmp_path_factory.mktemp("scripted")), *flags) as scripted,
        serving(os.environ["SMOLLM_BUNDLE"], *flags) as real,
    ):
        yield {"scripted": scripted, "real": real}


@pytest.fixture
def use(servers, monkeypatch):
    """Points every client at a server, as a user would."""

    def use(name):
        monkeypatch.setenv("OPENAI_BASE_URL", servers[name].url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)

    return use
