"""/v1/audio, through OpenAI's own client."""

import contextlib
import json

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose
from server.serving import serving

from whispers import babble, sound_file

SOUND = sound_file(babble(5), "flac", "flac")
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


@pytest.fixture(scope="module")
def server(whisper_bundle):
    limits = "--max-upload", "400000", "--max-seconds", "2000", "--max-sequences", "1", "--max-queue", "1"
    with serving(whisper_bundle, "--threads", "1", *limits) as running:
        running.transcribe = lambda **given: running.client.audio.transcriptions.create(
            **{"model": "tiny", "file": ("talk.flac", SOUND)} | given
        )
        yield running
    assert "POST /v1/audio/transcriptions 200 audio_seconds=5 " in running.log and "talk.flac" not in running.log


def form_of(sound, **fields):
    part = b'--edge\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
    parts = [part % (name.encode(), b"", value.encode()) for name, value in fields.items()]
    return b"".join([*parts, part % (b"file", b'; filename="a"', sound) if sound else b"", b"--edge--\r\n"])


def test_each_format_is_the_librarys(server, listener):
    options = {"language": "de", "prompt": "the cat", "temperature": 0.8}
    expected, rounds = (
        listener.transcribe(SOUND, seed=1, logprobs=True, **options),
        server.metric("foretree_rounds_total"),
    )
    options["extra_body"] = {"seed": 1, "drafter": ["model", "ngram"]}
    answer = server.transcribe(**options)
    assert (answer.text, answer.usage.seconds) == (expected.text, 5) and server.metric("foretree_rounds_total") > rounds
    for form, text in {"text": expected.text + "\n", "srt": expected.srt, "vtt": expected.vtt}.items():
        assert server.transcribe(response_format=form, **options) == text
    answer = server.transcribe(response_format="verbose_json", timestamp_granularities=["segment"], **options)
    TranscriptionVerbose.model_validate(answer.to_dict())
    assert (answer.text, answer.language, answer.duration) == (expected.text, "de", 5)
    fields = "start", "end", "text", "tokens", "avg_logprob", "no_speech_prob"
    for ours, theirs in zip(expected.segments, answer.segments, strict=True):
        assert [getattr(theirs, name) for name in fields] == [getattr(ours, name) for name in fields]


def test_translations(server, listener):
    answer = server.client.audio.translations.create(model="tiny", file=SOUND, response_format="verbose_json")
    TranslationVerbose.model_validate(answer.to_dict())
    assert answer.text == listener.transcribe(SOUND, task="translate").text != listener.transcribe(SOUND).text


def test_a_streams_pieces_add_up(server, listener):
    *deltas, done = server.transcribe(stream=True)
    assert len(deltas) > 2 and done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == listener.transcribe(SOUND).text


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        ({"timestamp_granularities": ["word"]}, 400, "timestamp_granularities=word is not supported"),
        ({"include": ["logprobs"]}, 400, "include is not supported"),
        ({"chunking_strategy": {"type": "server_vad"}}, 400, "chunking_strategy is not supported"),
        ({"extra_body": {"beam_size": 5}}, 400, "beam_size is not supported"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"response_format": "srt", "stream": True}, 400, "cannot be srt"),
        ({"temperature": "warm"}, 400, "temperature"),
        ({"language": "xx", "stream": True}, 400, "language must be a code"),
        ({"file": SOUND[:9999], "stream": True}, 400, "cut short"),
        ({"file": ("a.wav", b"")}, 400, "is empty"),
        ({"file": sound_file(np.zeros(2001_000), "flac", "flac", 1000)}, 400, "limit of 2000 seconds"),
        ({"file": bytes(400001)}, 413, "limit of 400000 bytes"),
        ({"model": "whisper-1"}, 404, "--any-model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_do_is_refused_by_name(server, given, status, message):
    count = server.metric("foretree_requests_total")
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        server.transcribe(**given)
    assert caught.value.status_code == status and server.metric("foretree_requests_total") == count + 1


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b"{}", {}, "must be multipart/form-data"),
        (b"no form at all", FORM, "the form cannot be read"),
        (form_of(None, language="en"), FORM, "file: Field required"),
        (form_of(None, file="talk.wav"), FORM, "opens no path"),
        (form_of(SOUND)[:-99], FORM, "file: Field required"),
        (form_of(None, seed="1")[:-10] + form_of(SOUND, seed="2"), FORM, "'seed' is given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form(server, body, headers, message):
    with contextlib.closing(server.send("/v1/audio/transcriptions", body, headers=headers)) as connection:
        response = connection.getresponse()
        assert response.status == 400 and message in json.load(response)["error"]["message"]


def test_the_routes_for_text_say_that_it_takes_sound(server):
    with pytest.raises(openai.BadRequestError, match="takes sound"):
        server.chat()


def test_the_queue_is_bounded_and_leaving_stops_the_work(server):
    long, rounds = sound_file(np.zeros(1999_000), "flac", "flac", 1000), server.metric("foretree_rounds_total")
    with contextlib.ExitStack() as stack:
        for count, stream in (1, "true"), (2, "false"):
            sent = server.send("/v1/audio/transcriptions", form_of(long, stream=stream), headers=FORM)
            stack.enter_context(contextlib.closing(sent))
            if count == 1:
                assert stack.enter_context(sent.getresponse()).readline().startswith(b"data: ")
            server.wait_for(count)
        with pytest.raises(openai.InternalServerError, match="queue is full"):
            server.transcribe()
    server.wait_for(0)
    assert server.metric("foretree_rounds_total") == rounds  # neither reached its end
    assert server.transcribe().text
