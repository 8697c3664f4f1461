"""The int8 KV cache, and sliding windows that give memory back."""

import itertools
import json
import random
import sys

import numpy as np
import pytest

import foretree
import support
from foretree.export import export
from foretree.runtime.cache import windows
from foretree.runtime.model import internals_of
from support import RandomTrees, logits_of, outcome, prefilled, random_tokens, tokens_of, watch_passes

OPTIONS = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 2, "logprobs": 1}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory, checkpoint, draft_checkpoint):
    folder = tmp_path_factory.mktemp("narrow")
    return export(checkpoint, folder, draft=draft_checkpoint, quant="none", kv_cache="int8", progress=False)


def test_an_int8_cache_is_close_to_transformers_and_small(narrow, bundles, reference):
    tokens = random_tokens(200)
    expected = reference(support.torch.tensor([tokens])).logits[0].numpy()
    with foretree.load(narrow) as model, foretree.load(bundles("int4")) as usual:
        assert 1e-4 < np.abs(logits_of(model, tokens) - expected).max() < 0.02 * np.abs(expected).max()
        assert internals_of(model).loop.kv_cache.bytes < 0.54 * internals_of(usual).loop.kv_cache.bytes
    manifest = json.loads((narrow / "manifest.json").read_text())
    assert (manifest["format"], manifest["requires"]) == (2, ["int8_cache"])


def test_an_int8_cache_gives_the_same_text_however_it_was_filled(narrow, tmp_path):
    prompt = random_tokens(75)
    with foretree.load(narrow, threads=1) as model:
        plain = model.generate(prompt, drafter="off", **OPTIONS)
        model.save_prefix(prompt[:45], tmp_path / "prefix")
        assert logits_of(model, prompt, chunk=1).tobytes() == logits_of(model, prompt).tobytes()
    with foretree.load(narrow, threads=3) as model:
        for drafter in RandomTrees(plain.tokens), "model":
            model.reset()
            model.load_prefix(tmp_path / "prefix")
            drafted = model.generate(prompt, drafter=drafter, tree=(3, 2, 1), **OPTIONS)
            assert outcome(drafted) == outcome(plain)
            assert drafted.stats.accepted > 5 and drafted.stats.reused_tokens == 45


def test_a_saved_int8_prefix_holds_nothing_of_an_earlier_request(narrow, tmp_path):
    with foretree.load(narrow) as model:
        model.save_prefix(random_tokens(9), tmp_path / "clean")
        model.generate(random_tokens(60, seed=1), **OPTIONS)
        model.save_prefix(random_tokens(9), tmp_path / "after")
    with np.load(tmp_path / "clean") as clean, np.load(tmp_path / "after") as after:
        assert all(np.array_equal(clean[name], after[name]) for name in clean)


@pytest.fixture
def sliding(families, monkeypatch):
    """Its first layer has a window of 33 tokens. A block of its cache is two pages."""
    monkeypatch.setattr(windows, "KEPT_START", 32)
    monkeypatch.setattr(windows, "KEPT_STRETCH", 20)
    return families("gemma3_text", "int4")[1]


def reused(model, prompt):
    return model.generate([*prompt, 5], max_tokens=1, drafter="off").stats.reused_tokens


@pytest.mark.skipif(sys.platform != "linux", reason="only there does memory that was given back read as zeros")
def test_only_a_windows_layer_gives_memory_back(sliding):
    with foretree.load(sliding, backend="cpu") as model:
        model.generate(random_tokens(250), **OPTIONS)
        windowed, whole = (tensor.host[0, :9] for tensor in internals_of(model).loop.kv_cache.tensors.values())
        assert [block.any() for block in windowed] == [True, *[False] * 6, True, True]
        assert all(block.any() for block in whole)


def test_a_prefix_is_reused_as_far_as_its_window_is_there(sliding):
    prompt = random_tokens(260)
    with foretree.load(sliding, backend="cpu") as model:
        for length, expected in (260, 260), (240, 240), (150, 32), (20, 20):
            model.reset()
            model.generate(prompt, max_tokens=1)
            assert reused(model, prompt[:length]) == expected


def test_a_pinned_prefix_stays_whole(sliding):
    prompt = random_tokens(280)
    with foretree.load(sliding, backend="cpu") as model:
        model.generate(prompt, max_tokens=1)
        model.pin_prefix(prompt[:130])
        model.generate(prompt, max_tokens=9)
        assert [reused(model, prompt[:length]) for length in (130, 100)] == [130, 100]


def test_a_preempted_stream_resumes_with_its_gaps(sliding):
    with foretree.load(sliding, backend="cpu") as model:
        expected = model.generate(random_tokens(220), drafter="off", **OPTIONS).tokens
        stream = model.stream(random_tokens(220), drafter="off", **OPTIONS)
        start = next(stream).tokens
        model.score(random_tokens(280, seed=1))
        passes = watch_passes(model)
        assert start + tokens_of(stream) == expected and prefilled(passes) == 0


@pytest.mark.parametrize("max_sequences", support.quick([1, 3], 3))
def test_no_order_of_calls_reads_what_a_window_gave_back(sliding, max_sequences):
    chooser, stems, streams = random.Random(max_sequences), [random_tokens(250, seed) for seed in range(2)], []
    with (
        foretree.load(sliding, backend="cpu") as whole,
        foretree.load(sliding, backend="cpu", max_sequences=max_sequences) as model,
    ):
        internals_of(whole).loop.kv_cache._windows = None
        for _ in range(100):
            prompt = chooser.choice(stems)[: chooser.randrange(1, 250)] + random_tokens(chooser.randrange(3), seed=9)
            match chooser.choice(["generate", "generate", "stream", "read", "read", "pin", "unpin"]):
                case "generate":
                    assert outcome(model.generate(prompt, **OPTIONS)) == outcome(whole.generate(prompt, **OPTIONS))
                case "stream":
                    streams.append((model.stream(prompt, **OPTIONS), whole.generate(prompt, **OPTIONS).tokens))
                case "read" if streams:
                    stream, left = chooser.choice(streams)
                    read = tokens_of(itertools.islice(stream, 9))
                    assert read == left[: len(read)]
                    del left[: len(read)]
                case "pin":
                    model.pin_prefix(prompt)
                case "unpin":
                    model.unpin_prefix()
