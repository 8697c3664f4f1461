"""What a request can learn of its prompt while that is read, and drafting from a prediction."""

import asyncio
import threading

import numpy as np
import pytest
import torch

import foretree
from support import CONTEXT, PROMPT, on_every_backend, outcome, random_tokens, together

LONG = random_tokens(290)


def test_prompt_logprobs_equal_those_of_transformers(bundles, reference):
    expected = torch.log_softmax(reference(torch.tensor([LONG])).logits[0].detach(), -1)
    with foretree.load(bundles("none")) as model:
        plain = model.generate(LONG, max_tokens=5)  # which leaves the prompt in the cache
        result = model.generate(LONG, max_tokens=5, prompt_logprobs=2)
    assert result.tokens == plain.tokens and plain.prompt_logprobs is None
    for row, token, entry in zip(expected[:-1], LONG[1:], result.prompt_logprobs, strict=True):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        np.testing.assert_allclose(list(entry.values()), row[list(entry)], atol=1e-3)


@on_every_backend
def test_a_prompt_is_scored_beside_other_requests(bundle, backend):
    other = {"max_tokens": 30, "ignore_eos": True, "drafter": "model", "tree": (3, 2, 2), "logprobs": 0}
    with foretree.load(bundle, backend=backend, max_sequences=3) as model:
        full, expected = random_tokens(CONTEXT), model.generate(PROMPT, **other)
        calls = [(ids, {"prompt_logprobs": 0, "max_tokens": count}) for ids, count in [(LONG, 0), (full, 9), ([5], 0)]]
        neighbour, *scored = together(model, (PROMPT, other), *calls)
        assert outcome(neighbour) == outcome(expected)
        for (ids, _), result in zip(calls, scored, strict=True):
            scores = [entry[token] for token, entry in zip(ids[1:], result.prompt_logprobs, strict=True)]
            np.testing.assert_allclose(scores, model.score(ids), atol=0 if backend == "cpu" else 1e-3)
            assert (result.tokens, result.finish_reason) == ([], "length")


def test_a_hybrids_prompt_is_scored(families):
    with foretree.load(families("lfm2", "none")[1], backend="cpu") as model:
        expected = model.score(LONG), model.generate(LONG, max_tokens=3).tokens
        result = model.generate(LONG, max_tokens=3, prompt_logprobs=0)
    assert ([next(iter(entry.values())) for entry in result.prompt_logprobs], result.tokens) == expected


@pytest.mark.parametrize("way", ["generate", "stream", "astream"])
def test_progress_is_told_on_the_readers_thread(model, way):
    told = []

    def progress(read, total):
        model.score([5, 6]) if way != "astream" and not told else None  # it holds no lock
        told.append((read, total, threading.get_ident()))

    async def read_all(chunks):
        return [chunk async for chunk in chunks]

    started = getattr(model, way)(LONG, max_tokens=3, progress=progress)
    {"generate": bool, "stream": list, "astream": lambda chunks: asyncio.run(read_all(chunks))}[way](started)
    counts = [read for read, _, _ in told]
    assert counts == sorted(set(counts)) and counts[-1] == len(LONG) and (len(counts) > 2 or way == "astream")
    assert {each[1:] for each in told} == {(len(LONG), threading.get_ident())}


def test_a_failing_progress_function_ends_its_own_request(model):
    with pytest.raises(ZeroDivisionError):
        model.generate(LONG, progress=lambda read, total: 1 / 0)
    with pytest.raises(foretree.ForetreeError, match="progress must be a function"):
        model.generate(LONG, progress=True)
    assert len(model.generate(LONG, max_tokens=2, ignore_eos=True).tokens) == 2


def test_a_prediction_is_drafted_from_and_found_again_after_an_edit(model):
    options = {"max_tokens": 120, "temperature": 9, "seed": 1, "ignore_eos": True}
    options["logit_bias"] = dict.fromkeys(model.tokenize("0123456789BDFGHJKLMNPQRSTVWXZ"), 999)
    plain = model.generate(PROMPT, drafter="off", **options)
    edited = plain.text[:40] + "other words" + plain.text[50:]
    for prediction, most in (plain.text, 16), (edited, 30), ("", 121), ("x" * 10**6, 121):
        result = model.generate(PROMPT, prediction=prediction, drafter="suffix", tree=(1,) * 7, **options)
        assert result.tokens == plain.tokens and most // 2 < result.stats.rounds <= most
    assert model.generate(PROMPT, prediction=plain.text, drafter="off", **options).stats.drafted == 0
    with pytest.raises(foretree.ForetreeError, match="prediction must be text"):
        model.generate(PROMPT, prediction=[5])
