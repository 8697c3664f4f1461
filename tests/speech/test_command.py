"""`foretree transcribe`."""

import json
import sys
from pathlib import Path

import pytest

from whispers import babble, sound_file

FIRST, SECOND = sound_file(babble(3)), sound_file(babble(1, 1), "flac", "flac")


@pytest.fixture
def transcribe(run, whisper_bundle, tmp_path, monkeypatch):
    (folder := tmp_path / "sounds").mkdir()
    monkeypatch.chdir(folder)
    for name, data in {"a.wav": FIRST, "b.flac": SECOND, "cut.wav": FIRST[:999]}.items():
        Path(name).write_bytes(data)
    return lambda *given, **more: run("transcribe", whisper_bundle, "--threads", 1, *given, **more)


def test_each_format_is_the_librarys(transcribe, listener):
    flags = "--language", "de", "--task", "translate", "--prompt", "the cat", "--condition-on-previous-text"
    options = {"language": "de", "task": "translate", "prompt": "the cat", "condition_on_previous_text": True}
    flags, options = (*flags, "--temperature", 1, "--seed", 2), options | {"temperature": 1, "seed": 2}
    expected = listener.transcribe(FIRST, logprobs=True, **options)
    assert transcribe("a.wav", *flags) == (0, expected.text + "\n", "")
    assert transcribe("-", *flags, "-f", "vtt", stdin=FIRST) == (0, expected.vtt, "")
    assert transcribe("a.wav", *flags, "-o", "talk.SRT") == (0, "", "")
    assert Path("talk.SRT").read_bytes().decode() == expected.srt
    assert Path("talk.SRT").stat().st_mode == Path("a.wav").stat().st_mode
    document = json.loads(transcribe("a.wav", *flags, "--format", "json")[1])
    assert document["segments"] == [vars(segment) for segment in expected.segments]
    assert [document[key] for key in ("file", "text", "language", "duration")] == ["a.wav", expected.text, "de", 3]


def test_a_bad_file_among_several_stops_no_other(transcribe, listener):
    status, _, errors = transcribe("a.wav", "cut.wav", "b.flac", "-o", "out/", "-f", "vtt")
    assert (
        status == 1 and "cut.wav is cut short" in errors and errors.endswith("1 of 3 files could not be transcribed\n")
    )
    written = {path.name: path.read_bytes().decode() for path in Path("out").iterdir()}
    assert written == {"a.vtt": listener.transcribe(FIRST).vtt, "b.vtt": listener.transcribe(SECOND).vtt}
    lines = transcribe("a.wav", "b.flac", "-f", "json")[1].split("\n")
    assert [json.loads(line)["file"] for line in lines[:-1]] == ["a.wav", "b.flac"]


def test_an_earlier_output_outlives_a_failure(transcribe, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("a.txt").write_text("earlier")
    before = set(Path().iterdir())
    assert transcribe("cut.wav", "-o", "a.txt")[0] == 1
    monkeypatch.setattr("foretree.cli.transcribe.flush", interrupt)
    assert transcribe("a.wav", "-o", "a.txt")[0] == 130
    assert Path("a.txt").read_text() == "earlier" and set(Path().iterdir()) == before


def test_a_terminal_gets_a_progress_bar(transcribe, monkeypatch):
    monkeypatch.setattr("foretree.cli.transcribe.is_terminal", lambda stream: stream is sys.stderr)
    status, _, errors = transcribe("a.wav", "--stats")
    assert status == 0 and "a.wav:   0%" in errors and "3 of 3 s" in errors and "[3.0 s of sound (" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.wav"], "there is no file absent.wav"),
        (["cut.wav"], "cut.wav is cut short"),
        (["-"], "is empty"),
        (["a.wav", "--max-seconds", 2], "limit of 2 seconds"),
        (["a.wav", "b.flac", "--language", "xx"], "language must be a code"),
        (["a.wav", "-o", "./a.wav"], "would replace the input a.wav"),
        (["a.wav", "./a.wav", "-o", "."], "would replace that of a.wav"),
        (["a.wav", "b.flac", "-o", "both.txt"], "need a folder"),
        (["a.wav", "b.flac", "-f", "srt"], "name a folder"),
        (["a.wav", "-o", "b.flac/a.txt"], "cannot write b.flac"),
    ],
    ids=str,
)
def test_a_slip_gets_one_line(transcribe, arguments, message):
    status, output, errors = transcribe(*arguments)
    assert (status, output, errors.count("\n")) == (1, "", 1) and message in errors


def test_each_command_needs_its_kind_of_model(run, whisper_bundle, bundle):
    for arguments in ["generate", whisper_bundle, "Hello"], ["chat", whisper_bundle]:
        assert run(*arguments) == (1, "", "foretree: this model takes sound and not a prompt: use `transcribe`\n")
    status, _, errors = run("bench", whisper_bundle)
    assert (status, errors.count("\n")) == (1, 1) and "transcribe --stats" in errors
    status, _, errors = run("transcribe", bundle, "-", stdin=FIRST)
    assert (status, errors.count("\n")) == (1, 1) and "takes a prompt and not sound" in errors
