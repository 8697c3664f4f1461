"""Sampled tokens follow the distribution that transformers' processors give."""

import collections
import itertools

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import foretree
from foretree.runtime.request.options import Options
from foretree.runtime.sampling.sampler import Sampler
from support import PROMPT, VOCABULARY, logits_of, on_portable_backends, random_tokens


def distribution(logits, context, temperature, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        transformers.TemperatureLogitsWarper(temperature),
    ]
    processors += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    processors += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([context]), torch.tensor(logits)[None].double())
    return scores[0].softmax(0).numpy()


def assert_follows(samples, expected):
    counts = collections.Counter(samples)
    assert all(expected.get(sample, 0) > 0 for sample in counts)
    common = [key for key, chance in expected.items() if chance * len(samples) >= 5]
    observed, wanted = [counts[key] for key in common], [expected[key] * len(samples) for key in common]
    if (rest := len(samples) - sum(wanted)) > 1e-3:
        observed, wanted = [*observed, len(samples) - sum(observed)], [*wanted, rest]
    assert len(common) > 3
    assert stats.chisquare(observed, wanted, sum_check=False).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8},
        {"temperature": 1.0, "min_p": 0.3, "repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_one_token(model, options):
    prompt = random_tokens(60)
    expected = distribution(logits_of(model, prompt)[-1], prompt, **options)
    samples = [
        model.generate(prompt, max_tokens=1, seed=seed, drafter="off", **options).tokens[0] for seed in range(2000)
    ]
    assert_follows(samples, dict(enumerate(expected)))


@pytest.mark.slow
def test_three_tokens_through_a_tree(model):
    prompt, options, expected = random_tokens(5), {"temperature": 1.0, "top_k": 3}, {(): 1.0}
    for _ in range(3):
        steps = {path: distribution(logits_of(model, [*prompt, *path])[-1], prompt, **options) for path in expected}
        expected = {
            (*path, t): expected[path] * step[t] for path, step in steps.items() for t in np.flatnonzero(step).tolist()
        }
    results = [
        model.generate(prompt, max_tokens=3, seed=seed, tree=(2,), ignore_eos=True, **options) for seed in range(1500)
    ]
    assert_follows([tuple(result.tokens) for result in results], expected)
    assert 100 < sum(result.stats.accepted for result in results) < 1400


def test_the_filters_keep_what_transformers_keeps():
    random = np.random.default_rng(0)
    for top_k, top_p, min_p in itertools.product([0, 1, 7, 999], [1.0, 0.95, 0.3, 1e-9], [0.0, 0.1]):
        logits, settings = 3 * random.standard_normal(60, np.float32), {"top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampler = Sampler(Options(temperature=0.8, **settings), [])
        # Huge noise on one token makes it win exactly when it is allowed.
        kept = [sampler.choose(logits, 1e4 * unit) == token for token, unit in enumerate(np.eye(60, dtype=np.float32))]
        assert kept == (distribution(logits, [0], 0.8, **settings) > 0).tolist()


def test_frequency_and_presence_count_the_output_only():
    sampler = Sampler(Options(frequency_penalty=1.0, presence_penalty=0.5), prompt=[0])
    for token in 1, 1, 2:
        sampler.note(token)
    for logits, winner in ([0, 2.4, 1.4], 0), ([0, 2.6, 1.4], 1), ([0, 2.4, 1.6], 2):
        assert sampler.choose(np.float32(logits), None) == winner


def test_repetition_penalty_matches_transformers(bundles, reference):
    prompt = random_tokens(30)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, repetition_penalty=1.4)
    with foretree.load(bundles("none")) as model:
        assert model.generate(prompt, max_tokens=40, repetition_penalty=1.4).tokens == expected[0, 30:].tolist()


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.7, 1000])
@on_portable_backends
def test_the_verify_graph_equals_the_sampler(model, temperature):
    options = {"max_tokens": 80, "temperature": temperature, "seed": 2**64 - 1, "ignore_eos": True, "tree": (2, 2, 1)}
    assert model.generate(PROMPT, **options).tokens == model.generate(PROMPT, logit_bias={3: 0}, **options).tokens


def test_logprobs_are_the_models_own(model):
    prompt = model.tokenize(PROMPT)
    result = model.generate(
        prompt, max_tokens=10, temperature=2, seed=0, logprobs=3, repetition_penalty=1.3, ignore_eos=True
    )
    expected = torch.tensor(logits_of(model, prompt + result.tokens)[len(prompt) - 1 : -1]).log_softmax(1)
    for token, entry, row in zip(result.tokens, result.logprobs, expected, strict=True):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(3).indices.tolist()]))
        assert list(entry.values()) == pytest.approx(row[list(entry)].tolist(), abs=1e-5)
    assert model.generate(prompt, max_tokens=1).logprobs is None


def test_seeds(model):
    def tokens(**seed):
        return tuple(model.generate(PROMPT, max_tokens=20, temperature=1, ignore_eos=True, **seed).tokens)

    assert len({tokens(), tokens(), tokens(seed=0), tokens(seed=1), tokens(seed=1 << 32), tokens(seed=-1)}) == 6
    assert tokens(seed=7) == tokens(seed=7)


def test_logit_bias_can_force_and_forbid(model):
    assert model.generate(PROMPT, max_tokens=3, logit_bias={"77": 100}).tokens == [77] * 3
    banned = dict.fromkeys(range(VOCABULARY - 2), float("-inf"))
    assert set(model.generate(PROMPT, max_tokens=30, temperature=5, seed=0, top_p=0.99, logit_bias=banned).tokens) == {
        298,
        299,
    }
