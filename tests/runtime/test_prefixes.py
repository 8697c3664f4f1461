"""A prompt's start is read once: within a process, across sequences, and through a file."""

import pytest

import foretree
from support import on_every_backend, outcome, prefilled, random_tokens, together, watch_passes

pytestmark = on_every_backend

OPTIONS = {
    "max_tokens": 20,
    "ignore_eos": True,
    "temperature": 1,
    "seed": 2,
    "logprobs": 1,
    "tree": (2, 1),
    "drafter": "model",
}
SYSTEM = random_tokens(150)


def cold(model, prompt):
    model.reset()
    return model.generate(prompt, **OPTIONS)


def test_a_further_or_edited_turn_reads_only_what_changed(model):
    further = SYSTEM + model.generate(SYSTEM, **OPTIONS).tokens + [7, 8, 9]
    edited = [*further[:140], 5, 6]
    target, draft = watch_passes(model), watch_passes(model, "draft")
    results = [model.generate(prompt, **OPTIONS) for prompt in (further, edited)]
    assert [result.stats.reused_tokens for result in results] == [169, 140]
    assert prefilled(target) == 4 and prefilled(draft) < 30
    assert list(map(outcome, results)) == [outcome(cold(model, prompt)) for prompt in (further, edited)]


def test_conversations_keep_their_caches_and_share_their_start(bundle, backend, model):
    prompts = [SYSTEM[:70] + random_tokens(90, seed) for seed in (1, 2)]
    with foretree.load(bundle, backend=backend, max_sequences=2) as shared:
        results = [shared.generate(prompt, **OPTIONS) for prompt in prompts * 2]
    assert [result.stats.reused_tokens for result in results] == [0, 70, 159, 159]
    assert list(map(outcome, results)) == [outcome(cold(model, prompt)) for prompt in prompts * 2]


@pytest.mark.parametrize("length", [1, 64, 150])
def test_a_saved_prefix_serves_the_next_start(bundle, backend, model, tmp_path, length):
    prompt = [*SYSTEM[:length], 4, 5]
    model.save_prefix(SYSTEM[:length], tmp_path / "first")
    expected = cold(model, prompt)
    with foretree.load(bundle, backend=backend, context=200, max_sequences=2) as later:
        later.load_prefix(tmp_path / "first")
        draft = watch_passes(later, "draft")
        result = later.generate(prompt, **OPTIONS)
    assert (outcome(result), result.stats.reused_tokens) == (outcome(expected), length)
    assert prefilled(draft) < 15 and result.stats.accepted == expected.stats.accepted
    if backend == "cpu":  # nothing of other requests gets into the file
        model.save_prefix(SYSTEM[:length], tmp_path / "second")
        assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_prefix_that_does_not_fit_is_refused_and_harms_nothing(bundle, bundles, backend, model, tmp_path):
    expected = cold(model, SYSTEM)
    model.save_prefix(SYSTEM, path := tmp_path / "prefix")
    for other, complaint in (
        (foretree.load(bundles("int8")), "another model"),
        (foretree.load(bundle, context=99), "150 tokens.* 99"),
    ):
        with other, pytest.raises(foretree.ForetreeError, match=complaint):
            other.load_prefix(path)
    whole = path.read_bytes()
    path.write_bytes(whole[:9000] + bytes(64) + whole[9064:])
    model.save_drafter_state(tmp_path / "state")
    for name, complaint in {"prefix": "damaged", "state": "but a drafter state", "absent": "cannot read"}.items():
        with pytest.raises(foretree.ForetreeError, match=complaint):
            model.load_prefix(tmp_path / name)
    assert outcome(model.generate(SYSTEM, **OPTIONS)) == outcome(expected)


def test_requests_that_arrive_together_read_their_shared_start_once(bundle, backend, model):
    with foretree.load(bundle, backend=backend, max_sequences=3) as shared:
        results = together(shared, *(([*SYSTEM, token], OPTIONS) for token in (4, 5, 6)))
    assert sorted(result.stats.reused_tokens for result in results) == [0, 150, 150]
    assert results[0].tokens == cold(model, [*SYSTEM, 4]).tokens
