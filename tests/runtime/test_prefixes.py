"""A prompt's start is read once: within a process, across lanes, and through a file."""

import pytest

import foretree
from support import on_every_backend, outcome, random_tokens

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


def count_rows(model):
    """From now on, by role."""
    counts = {}
    for role, decoder in model._scheduler._loop.decoders.items():

        def run(rows, role=role, run=decoder.run):
            counts[role] = counts.get(role, 0) + sum(not row.wants_logits for row in rows)
            run(rows)

        decoder.run = run
    return counts


def cold(model, prompt):
    model.reset()
    return model.generate(prompt, **OPTIONS)


def test_a_further_or_edited_turn_reads_only_what_changed(model):
    further = SYSTEM + model.generate(SYSTEM, **OPTIONS).tokens + [7, 8, 9]
    edited = [*further[:140], 5, 6]
    counts = count_rows(model)
    results = [model.generate(prompt, **OPTIONS) for prompt in (further, edited)]
    assert [result.stats.reused_tokens for result in results] == [169, 140]
    assert counts["target"] == 4 and counts["draft"] < 30
    assert list(map(outcome, results)) == [outcome(cold(model, prompt)) for prompt in (further, edited)]


def test_conversations_keep_their_lanes_and_share_their_start(bundle, backend, model):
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
        counts = count_rows(later)
        result = later.generate(prompt, **OPTIONS)
    assert (outcome(result), result.stats.reused_tokens) == (outcome(expected), length)
    assert counts["draft"] < 15 and result.stats.accepted == expected.stats.accepted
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
        requests = [shared._request([*SYSTEM, token], **OPTIONS) for token in (4, 5, 6)]
        shared._scheduler._requests += requests[1:]
        list(shared._scheduler.run(requests[0], may_pause=False))
    assert sorted(request.stats.reused_tokens for request in requests) == [0, 150, 150]
    assert requests[0].tokens[151:] == cold(model, [*SYSTEM, 4]).tokens
