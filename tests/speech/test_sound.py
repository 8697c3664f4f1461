"""Files as people have them, and their spectrogram."""

import io
import itertools
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import transformers

from foretree import ForetreeError
from foretree.runtime.speech.sound import read_sound
from foretree.runtime.speech.spectrogram import spectrogram_of
from whispers import RATE, babble, features_of, sound_file

SECONDS = 3
SOUND = babble(SECONDS)
WAV = sound_file(SOUND)


def heard(audio, max_seconds=3600):
    return np.concatenate(list(read_sound(audio, max_seconds)))


def error_of(samples, expected=SOUND):
    """Relative to the sound's own size."""
    return np.linalg.norm(samples[: len(expected)] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(12))
def test_the_spectrogram_is_that_of_transformers_however_the_samples_arrive(seed):
    random, bins = np.random.default_rng(seed), [80, 128][seed % 2]
    count = [1, 199, 15999, 16000, 16001, 16160, 16199][seed] if seed < 7 else random.integers(16000, 90000)
    samples = babble(6, seed)[800:][:count] * np.linspace(1e-4, 1, count, dtype=np.float32) ** 4  # the peak comes last
    expected = features_of(samples, transformers.WhisperFeatureExtractor(bins, chunk_length=1))[0].numpy().T
    blocks = np.split(samples, np.sort([1, 150, *random.integers(0, count + 1, 20)]))
    with spectrogram_of(blocks, bins, 100) as spectrogram:
        assert (spectrogram.samples, spectrogram.frames) == (count, len(expected))
        for frame in 0, len(expected) // 3, len(expected) - 1:
            padded = np.pad(expected, [(0, 100), (0, 0)])[frame : frame + 100]
            np.testing.assert_allclose(spectrogram.window_at(frame), padded, atol=5e-4)


def test_a_long_recording_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr("foretree.runtime.speech.spectrogram.IN_MEMORY", 1 << 20)
    tracemalloc.start()
    try:
        with spectrogram_of(itertools.repeat(SOUND, 80), 128, 3000) as spectrogram:
            assert spectrogram.frames * 128 * 4 > 11 << 20
            assert spectrogram.window_at(300)[:300].tobytes() == spectrogram.window_at(21000)[:300].tobytes()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "layout", "tolerance"),
    [
        ("wav", "pcm_s16le", 16000, "mono", 1e-3),
        ("wav", "pcm_s24le", 96000, "stereo", 1e-3),
        ("wav", "pcm_f32le", 44100, "5.1", 1e-3),
        ("wav", "pcm_u8", 11025, "mono", 0.05),
        ("wav", "pcm_mulaw", 8000, "mono", 0.05),
        ("aiff", "pcm_s16be", 22050, "stereo", 1e-3),
        ("flac", "flac", 48000, "7.1", 1e-3),
        ("mp3", "libmp3lame", 44100, "stereo", 0.1),
        ("ipod", "aac", 32000, "stereo", 0.1),
        ("ipod", "alac", 44100, "mono", 1e-3),
        ("ogg", "libopus", 48000, "mono", 0.2),
        ("webm", "libopus", 48000, "stereo", 0.2),
    ],
)
def test_any_format_rate_and_layout_gives_the_mean_of_its_channels(kind, codec, rate, layout, tolerance):
    gains = {"mono": [1], "stereo": [1.25, 0.75], "5.1": [1.25, 0.75] * 3, "7.1": [0.75, 1.25] * 4}[layout]
    samples = heard(sound_file(np.outer(babble(SECONDS, rate=rate), gains), kind, codec, rate, layout))
    assert abs(len(samples) / RATE - SECONDS) < 0.04 and error_of(samples) < tolerance


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "alac"), ("matroska", "flac")])
def test_a_films_sound_keeps_its_place_in_time(kind, codec):
    samples = heard(sound_file(SOUND, kind, codec, film=9, delay=2))
    assert len(samples) == (2 + SECONDS) * RATE and not samples[: 2 * RATE].any()
    assert error_of(samples[2 * RATE :]) < 1e-3


def test_recordings_that_were_joined_may_differ_in_form():
    first = sound_file(babble(2, rate=44100), "adts", "aac", 44100)
    second = sound_file(np.outer(babble(3, rate=22050), [1, 1]), "adts", "aac", 22050, "stereo")
    assert len(heard(first + second)) / RATE == pytest.approx(5, abs=0.2)


def test_headers_and_tags_as_programs_write_them():
    unknown, at = b"\xff" * 4, WAV.index(b"data")
    piped = WAV[:4] + unknown + WAV[8 : at + 4] + unknown + WAV[at + 8 :]
    assert error_of(heard(piped)) < 1e-3
    assert b"Lavf" in WAV and error_of(heard(WAV.replace(b"Lavf", "Café".encode("latin-1")))) < 1e-3
    mp3 = sound_file(SOUND, "mp3", "libmp3lame")
    assert error_of(heard(mp3 + b"LYRICSBEGIN" + bytes(700))) < 0.1
    # With no header its length is guessed from the first frames, which are small here.
    quiet, loud = (sound_file(SOUND * gain, "mp3", "libmp3lame", write_xing="0", id3v2_version="0") for gain in (0, 1))
    assert len(heard(quiet + loud)) / RATE == pytest.approx(2 * SECONDS, abs=0.3)


def test_every_way_to_give_sound_gives_the_same(tmp_path):
    expected = heard(WAV)
    (path := tmp_path / "http: an odd %d name.mp3").write_bytes(WAV)
    reading, writing = os.pipe()

    def feed():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(WAV)

    threading.Thread(target=feed).start()
    (begun := io.BytesIO(b"junk" + WAV)).seek(4)
    with path.open("rb") as file, path.open("rb", buffering=0) as raw, os.fdopen(reading, "rb") as pipe:
        integers = (expected * 32768).astype(np.int16)
        for audio in path, str(path), file, raw, pipe, begun, memoryview(WAV), integers, expected.astype(np.float64):
            assert np.array_equal(heard(audio), expected)
        assert not file.closed


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("aiff", "pcm_s16be"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ipod", "aac"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
    ],
)
@pytest.mark.parametrize("share", [0.001, 0.5, 0.85])
def test_a_cut_file_is_refused(kind, codec, share):
    whole = sound_file(SOUND, kind, codec)
    with pytest.raises(ForetreeError, match="cut short"):
        heard(whole[: int(share * len(whole))])


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"", "is empty"),
        (WAV[:4] + bytes(4) + WAV[8 : WAV.index(b"data") + 4] + bytes(4), "is empty"),
        (np.zeros(0), "is empty"),
        (b"some notes\n" * 99, "no known format"),
        (sound_file(None, "mp4", film=1), "has no sound"),
        (sound_file(np.append(SOUND, np.nan), codec="pcm_f32le"), "NaN or infinite"),
        (np.array([0, 1e300]), "NaN or infinite"),
        (SOUND * 32768, "scale them"),
        (sound_file(SOUND[:99], rate=1), "1000 to 768000 Hz"),
        (WAV[:20] + b"\x34\x12" + WAV[22:], "codec"),
        (np.zeros((2, 99)), r"one channel.*\(2, 99\)"),
        (np.zeros(99, np.int64), "not of int64"),
        (io.StringIO("text"), "binary mode"),
        ([0.0, 0.5], "must be a path, bytes"),
        ("", "must be a path"),
        ("absent.wav", "cannot read absent.wav: No such file"),
        (".", "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_sound_gets_one_line(audio, message, capfd):
    with pytest.raises(ForetreeError, match=message):
        heard(audio)
    assert capfd.readouterr() == ("", "")


def test_the_limits(monkeypatch):
    for audio in WAV, SOUND:
        assert len(heard(audio, SECONDS)) == len(SOUND)
        with pytest.raises(ForetreeError, match=r"longer than the limit of 2\.5 seconds"):
            heard(audio, 2.5)
    monkeypatch.setattr("foretree.runtime.speech.sound.MAX_PIPED_BYTES", 999)
    (stream := io.BytesIO(b" " + WAV)).seek(1)
    with pytest.raises(ForetreeError, match="limit of 999 bytes"):
        heard(stream)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.wav\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.wav\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(WAV)
    (tmp_path / name).write_text(text)
    for audio in name, text.encode():
        with pytest.raises(ForetreeError, match="no known format"):
            heard(audio)
    with pytest.raises(ForetreeError, match="No such file"):
        heard("concat:other.wav|other.wav")


@pytest.mark.parametrize(
    ("kind", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("ipod", "aac"), ("webm", "libopus")]
)
def test_a_damaged_file_is_read_or_refused(kind, codec, capfd):
    whole, random, refused = np.frombuffer(sound_file(SOUND[:RATE], kind, codec), np.uint8), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = whole.copy()
        damaged[random.integers(-600, 100, 8)] = random.integers(0, 256, 8)  # where the headers are
        try:
            assert np.isfinite(heard(damaged.tobytes(), 60)).all()
        except ForetreeError:
            refused += 1
    assert refused and "Traceback" not in capfd.readouterr().err


def test_only_files_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "foretree.runtime.speech.containers", raising=False)
    assert np.array_equal(heard(SOUND), SOUND)
    with pytest.raises(ForetreeError, match=r"needs av: .*\[audio\]"):
        heard(WAV)
