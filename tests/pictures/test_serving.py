"""Pictures through the server, with OpenAI's client."""

import pytest

from vlms import data_url, noise, user

openai = pytest.importorskip("openai")
serving = pytest.importorskip("server.serving").serving

URL = data_url(noise())


@pytest.fixture(scope="module")
def server(vlm_bundle):
    with serving(vlm_bundle, "--threads", "1") as running:
        yield running


@pytest.mark.parametrize("detail", ["auto", "low"])
def test_each_route_answers_as_the_library_does(server, vlm, detail):
    messages = [user("the cat", {"type": "image_url", "image_url": {"url": URL, "detail": detail}}, "What?")]
    expected = vlm.generate(messages, max_tokens=12)
    reply = server.chat(messages=messages, max_tokens=12, n=2)
    assert [choice.message.content for choice in reply.choices] == [expected.content] * 2
    assert reply.usage.prompt_tokens == expected.stats.prompt_tokens
    chunks = server.chat(messages=messages, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.content
    first, last = ({"type": "input_text", "text": text} for text in ("the cat", "What?"))
    items = [user(first, {"type": "input_image", "image_url": URL, "detail": detail}, last)]
    assert server.respond(input=items, max_output_tokens=12, truncation="auto").output_text == expected.content
    assert server.ask("/tokenize", messages=messages)["tokens"] == vlm.tokenize(messages)


def test_no_file_is_read_and_nothing_is_fetched(server, tmp_path):
    noise().save(path := tmp_path / "private.png")
    for name in str(path), path.as_uri(), f"{server.url}/models":
        holders = [{key: name} for key in ("image", "image_url", "url", "path", "base64", "file_id")]
        holders += [{"image_url": {key: name}} for key in ("url", "path", "image_url")]
        holders += [{"image": {"path": name}}, {"image": [name]}, {"image_url": URL, "path": name}]
        for part in [{"type": kind} | each for kind in ("image", "image_url", "input_image") for each in holders]:
            for route, key in (
                ("/v1/chat/completions", "messages"),
                ("/tokenize", "messages"),
                ("/v1/responses", "input"),
            ):
                error = server.ask(route, **{key: [user(part)]})["error"]
                assert error["type"] == "invalid_request_error" and "cannot read" not in error["message"]


@pytest.mark.parametrize(
    ("urls", "role", "complaint"),
    [
        (["https://pictures.invalid/a.png"], "user", "data URLs: it neither fetches nor opens"),
        ([URL[:402]], "user", "cut short"),
        (["data:image/png;base64,"], "user", "is empty"),
        ([URL] * 12, "user", "maximum context length"),
        ([URL], "system", "in a user's message"),
    ],
)
def test_a_bad_picture_is_the_clients_fault(server, urls, role, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        server.chat(
            messages=[{"role": role, "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]
        )
    with pytest.raises(openai.BadRequestError, match=complaint):
        server.respond(input=[{"role": role, "content": [{"type": "input_image", "image_url": url} for url in urls]}])
