"""Whatever is drafted, the output is that of plain decoding."""

import random

import pytest

import foretree
from foretree.export import export
from foretree.runtime.drafters.neural.runner import DraftRunner
from support import (
    CONTEXT,
    PROMPT,
    VOCABULARY,
    Oracle,
    RandomTrees,
    blurred,
    fix_latency,
    on_every_backend,
    outcome,
    random_tokens,
    save,
)

pytestmark = on_every_backend

CHAIN = (1,) * 7
SAMPLING = {"greedy": {}, "seeded": {"temperature": 0.9, "seed": 11}}


@pytest.fixture(autouse=True)
def rows_are_cheap(monkeypatch):
    """On the clock, a tiny model is too fast for the policy to draft at all."""
    fix_latency(monkeypatch, lambda rows: 1 + 0.02 * rows)
    monkeypatch.setattr(DraftRunner, "step_seconds", lambda self, nodes: 0.03)


@pytest.fixture(params=SAMPLING)
def sampling(request):
    return SAMPLING[request.param]


def assert_same_text(model, prompt, **options):
    """Returns the plain result, and the oracle's."""
    options = {"logprobs": 2} | options
    plain = model.generate(prompt, drafter="off", **options)
    assert plain.stats.rounds == len(plain.tokens)
    endless = options | {"stop": None, "stop_token_ids": None, "ignore_eos": True}
    answer = model.generate(prompt, drafter="off", **endless).tokens
    contenders = [
        {"drafter": Oracle(answer), "tree": CHAIN},
        {"drafter": Oracle(answer)},
        *({"drafter": Oracle(answer, wrong_at), "tree": CHAIN} for wrong_at in (0, 1, 4)),
        {"drafter": RandomTrees(answer), "tree": (3, 2, 2)},
        {"drafter": [RandomTrees(answer, 1), "auto"]},
        {"drafter": "model", "tree": (2, 2, 1, 1)},
        {"drafter": "suffix", "tree": (2, 1, 1)},
        {"drafter": "auto"},
    ]
    results = []
    for contender in contenders:
        model.reset()
        results.append(model.generate(prompt, **contender, **options))
        assert outcome(results[-1]) == outcome(plain), contender
        if prompt == PROMPT and len(plain.tokens) > 30:
            assert results[-1].stats.drafted, contender
    return plain, results[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.7, "min_p": 0.05},
        {"repetition_penalty": 1.6},
        {"frequency_penalty": 0.8, "presence_penalty": -1.5},
        {"logit_bias": {40: 4.0, 41: float("-inf")}},
    ],
    ids=str,
)
def test_options(model, sampling, options):
    _, oracle = assert_same_text(model, PROMPT, max_tokens=41, ignore_eos=True, **sampling, **options)
    assert oracle.stats.rounds == 6


@pytest.mark.parametrize("wrong_at", [0, 1, 4])
def test_a_round_ends_at_the_wrong_guess(model, wrong_at):
    answer = model.generate(PROMPT, max_tokens=31, ignore_eos=True, drafter="off").tokens
    chunks = model.stream(PROMPT, max_tokens=31, ignore_eos=True, drafter=Oracle(answer, wrong_at), tree=CHAIN)
    assert [len(chunk.tokens) for chunk in chunks] == [1] + [wrong_at + 1] * (30 // (wrong_at + 1))


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_max_tokens(model, sampling, count):
    plain, _ = assert_same_text(model, PROMPT, max_tokens=count, ignore_eos=True, **sampling)
    assert (len(plain.tokens), len(plain.logprobs), plain.finish_reason) == (count, count, "length")


def test_a_stop_token_in_the_middle_of_a_run(model, sampling):
    sampling = sampling | {"frequency_penalty": 2}  # or greedy text soon has no new token
    tokens = model.generate(PROMPT, max_tokens=20, ignore_eos=True, **sampling).tokens
    at = next(at for at in range(3, 8) if tokens[at] not in tokens[:at])
    plain, oracle = assert_same_text(model, PROMPT, max_tokens=20, stop_token_ids=[tokens[at]], **sampling)
    assert (plain.tokens, plain.finish_reason, oracle.stats.rounds) == (tokens[: at + 1], "stop", 2)
    assert plain.text == model.generate(PROMPT, max_tokens=at, **sampling).text


def test_the_end_token_in_the_middle_of_a_run(model):
    options = {"max_tokens": 60, "temperature": 1.0, "logit_bias": {0: 4.0}}
    seed = next(seed for seed in range(99) if 3 < len(model.generate(PROMPT, seed=seed, **options).tokens) < 8)
    plain, oracle = assert_same_text(model, PROMPT, seed=seed, **options)
    assert (plain.tokens[-1], plain.finish_reason, oracle.stats.rounds) == (0, "stop", 2)
    assert "<|end|>" not in plain.text


def test_stop_strings(model, sampling):
    options = {"max_tokens": 30, "ignore_eos": True, **sampling}
    text = model.generate(PROMPT, **options).text
    for start in 0, 5, 12:
        stop = text[start : start + 3]
        plain, _ = assert_same_text(model, PROMPT, stop=[stop, "never there"], **options)
        assert (plain.text, plain.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("length", [1, 127, 128, 129, 130, 256, 257, CONTEXT - 9, CONTEXT - 2, CONTEXT - 1, CONTEXT])
def test_prompts_around_the_chunk_and_the_capacity(model, sampling, length):
    plain, _ = assert_same_text(model, random_tokens(length), max_tokens=12, ignore_eos=True, **sampling)
    assert (len(plain.tokens), plain.finish_reason) == (min(12, CONTEXT - length), "length")


def test_a_smaller_context_at_load(bundle, model):
    with foretree.load(bundle, context=32) as short:
        plain, _ = assert_same_text(short, random_tokens(20), ignore_eos=True)
    assert plain.tokens == model.generate(random_tokens(20), max_tokens=12, ignore_eos=True).tokens


def test_the_draft_model_is_often_right(model, sampling):
    stats = model.generate(PROMPT, max_tokens=100, ignore_eos=True, drafter="model", tree=(2, 1, 1), **sampling).stats
    assert stats.accepted > 25


@pytest.mark.parametrize("changes", [{"max_position_embeddings": 40, "vocab_size": 292}, {"vocab_size": 333}], ids=str)
@pytest.mark.slow
def test_a_draft_of_another_context_or_padding(tmp_path, checkpoint, reference, backend, changes):
    draft = save(blurred(reference, **changes), tmp_path / "draft")
    settings = {} if backend == "cpu" else {"backend": backend, "quant": "none", "precision": "fp32"}
    with foretree.load(export(checkpoint, tmp_path / "bundle", draft=draft, progress=False, **settings)) as model:
        for sampling in SAMPLING.values():
            for prompt in [*random_tokens(20), VOCABULARY - 1], random_tokens(40), random_tokens(90):
                assert_same_text(model, prompt, max_tokens=40, ignore_eos=True, **sampling)
        assert model.generate(random_tokens(9), max_tokens=30, drafter="model", tree=(2, 1)).stats.accepted > 5


def test_a_request_is_not_changed_by_those_before_it(bundle, model):
    chooser, base = random.Random(0), random_tokens(200)
    with foretree.load(bundle) as fresh:
        for turn in range(25):
            prompt = base[: chooser.randrange(1, 200)] + random_tokens(chooser.randrange(3), seed=turn)
            options = {"max_tokens": 20, "temperature": chooser.choice([0, 1]), "seed": turn % 2, "logprobs": 0}
            fresh.reset()
            expected = fresh.generate(prompt, drafter="off", **options)
            drafting = chooser.choice([{"tree": (2, 2)}, {}, {"drafter": "off"}])
            assert outcome(model.generate(prompt, **drafting, **options)) == outcome(expected)


@pytest.mark.parametrize(
    "guesses", [[], [(-1, 0.5), (VOCABULARY, 0.5)], [(3, float("nan")), (4, 7.0), (4, -1)], [(9, 1.0)] * 500], ids=len
)
def test_useless_guesses_cost_no_token(model, guesses):
    class Useless(foretree.Drafter):
        def guess(self, nodes):
            return [guesses for _ in nodes]

    expected = model.generate(PROMPT, max_tokens=20, drafter="off")
    assert outcome(model.generate(PROMPT, max_tokens=20, drafter=Useless())) == outcome(expected)


@pytest.mark.parametrize("method", ["guess", "observe", "step_seconds", "lag_seconds"])
def test_a_drafter_that_raises_is_dismissed(model, method):
    expected = model.generate(PROMPT, max_tokens=20, drafter="off")
    broken = Oracle(expected.tokens)
    setattr(broken, method, lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="Oracle failed.*ZeroDivisionError"):
        assert outcome(model.generate(PROMPT, max_tokens=20, drafter=[broken, "auto"])) == outcome(expected)
