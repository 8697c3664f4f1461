"""The native runtime writes what Python does, and drafts what Python would."""

import itertools
import json
import random

import pytest

import foretree
import heads
import support
from foretree.runtime.model import internals_of
from native.builds import run
from native.client import in_python, outcome, random_request, under
from support import PROMPT, RandomTrees, random_tokens

pytestmark = pytest.mark.slow

DRAFTING = [
    *(("pair", quant) for quant in ("int4", "int8", "none")),
    *(("head", kind) for kind in heads.KINDS),
    *(("shipped", kind) for kind in ("mtp", "assistant")),
    *(("special", name) for name in ("bridged", "hybrid-pair", "int8-cache")),
]
EVERY = [
    *DRAFTING,
    *(("family", name) for name in support.FAMILIES),
    ("special", "lossy"),
    ("special", "sentencepiece"),
]
REQUESTS = 27  # for each


def compare(native, bundle, seed, count, threads=1):
    chooser, earlier, results = random.Random(seed), [], []
    info = native.load(bundle, threads=threads, map_weights=chooser.randrange(2))
    assert "changed" not in (info.notes or "")  # both runtimes must spell the manifest alike for its checksum
    with foretree.load(bundle, threads=1) as model:
        for _ in range(count):
            prompt, options = random_request(chooser, model, earlier)
            results.append(ours := native.generate(prompt, **options))
            assert outcome(ours) == outcome(in_python(model, prompt, **options)), (prompt, options)
            assert ours.masked == len(ours.tokens) * ("mask" in options)
            assert not (ours.drafted and "drafter" in options)
            earlier = model.tokenize(prompt) + ours.tokens
            if chooser.random() < 0.2:  # or a random head would soon be left out for good
                native.call("reset")
    return results


@pytest.mark.parametrize(("kind", "name"), EVERY)
def test_random_requests(native, named, kind, name):
    assert len(EVERY) * REQUESTS >= 1000
    results = compare(native, named(kind, name), name, REQUESTS, threads=1 + EVERY.index((kind, name)) % 2)
    assert {own.finish_reason for own in results} == {"stop", "length"}
    # Drafting follows measured costs, so on a busy machine a new model may have to show it.
    again = (own for seed in range(10) for own in compare(native, named(kind, name), seed, 6))
    assert any(own.drafted for own in itertools.chain(results, again))


@under("address", "thread")
@pytest.mark.parametrize(("kind", "name"), [("pair", "int4"), ("family", "lfm2_moe"), ("special", "sentencepiece")])
def test_random_requests_under_sanitizers(native, named, kind, name):
    assert any(own.tokens for own in compare(native, named(kind, name), 1, 4, threads=2))


@pytest.mark.parametrize(("kind", "name"), [("pair", "none"), ("special", "hybrid-pair")])
def test_guesses_are_accepted(native, named, kind, name):
    looping = {"logit_bias": {7: 30, 8: 30}, "frequency_penalty": 2, "max_tokens": 20, "temperature": 0}
    rounds = []
    for seed in range(10):  # each with new timings
        native.load(named(kind, name), threads=1)
        rounds += [native.generate(random_tokens(9, seed) + [7, 8] * 5, **looping).rounds for _ in range(2)]
    assert min(rounds) < 15


class Recorder(RandomTrees):
    """Guesses by itself, and notes what the bundle's draft would have."""

    def __init__(self, model, answer):
        super().__init__(answer)
        self.watched, self.rounds, self.guesses = internals_of(model).registry.neural, [], []
        self.lag_seconds, self.catch_up = self.watched.lag_seconds, self.watched.catch_up

    def guess(self, nodes):
        if nodes[0].parent is None:
            self.rounds.append({"steps": [], "emitted": []})
        self.rounds[-1]["steps"].append([node.path() for node in nodes])
        self.guesses += self.watched.guess(nodes)
        return super().guess(nodes)

    def observe(self, root, emitted):
        if root.proposals:
            self.rounds[-1]["emitted"] = emitted
        self.watched.observe(root, emitted)


@under("address")
@pytest.mark.parametrize(("kind", "name"), DRAFTING[2:-1])
def test_a_draft_guesses_as_in_python(build, named, kind, name):
    """The first prompt is too long to join a round. The second differs from it in its first token alone."""
    requests, expected, long = [], [], random_tokens(36)
    with foretree.load(bundle := named(kind, name), threads=1) as model:
        for prompt, temperature in (long, 0), ([7, *long[1:4]], 0.8):
            options = {"max_tokens": 9, "ignore_eos": True, "temperature": temperature, "seed": 5}
            recorder = Recorder(model, model.generate(prompt, drafter="off", **options).tokens)
            model.generate(prompt, drafter=recorder, tree=(2, 1, 1), **options)
            requests.append({"prompt": prompt, "temperature": temperature, "rounds": recorder.rounds})
            expected += recorder.guesses
    found = [
        own for request in json.loads(run(build / "guesses", bundle, input=json.dumps(requests))) for own in request
    ]
    assert sum(map(bool, expected)) > 8
    assert list(map(dict, found)) == [pytest.approx(dict(own), rel=1e-5) for own in expected]


@pytest.mark.parametrize(("kind", "name"), [("pair", "int4"), ("special", "hybrid-pair")])
def test_a_next_turn_reuses_the_last(native, named, kind, name):
    native.load(named(kind, name))
    chat, options = [{"role": "user", "content": PROMPT * 2}], {"max_tokens": 8, "temperature": 0}
    first = native.generate(chat, **options)
    chat += [{"role": "assistant", "content": "then"}, {"role": "user", "content": "and"}]
    second = native.generate(chat, **options)
    native.call("reset")
    fresh = native.generate(chat, **options)
    assert (first.reused_tokens, fresh.reused_tokens, fresh.tokens) == (0, 0, second.tokens)
    assert second.reused_tokens > first.prompt_tokens - 10


@pytest.mark.parametrize(
    ("kind", "name"),
    [("pair", "int4"), ("head", "eagle3"), ("head", "pard"), ("family", "mistral"), ("family", "lfm2"), *DRAFTING[-3:]],
)
def test_either_runtime_reads_the_others_prefix(native, named, kind, name, tmp_path):
    prefix, options = random_tokens(70), {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    native.load(bundle := named(kind, name))
    for path, secret in (tmp_path / "ours", 1), (tmp_path / "again", 2):
        native.generate(random_tokens(90, secret), **options)
        native.call("save_prefix", prompt=prefix, path=path)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "again").read_bytes()  # nothing of an earlier text is in it
    with foretree.load(bundle, threads=1) as model:
        expected = model.generate([*prefix, 5], **options).tokens
        model.save_prefix(prefix, tmp_path / "theirs")
    with foretree.load(bundle, threads=1) as model:
        model.load_prefix(tmp_path / "ours")
        result = model.generate([*prefix, 5], **options)
        assert (result.tokens, result.stats.reused_tokens) == (expected, 70)
    native.load(bundle, context=100)
    native.call("load_prefix", path=tmp_path / "theirs")
    result = native.generate([*prefix, 5], **options)
    assert (result.tokens, result.reused_tokens) == (expected, 70)


def test_callbacks_end_a_request(native, bundle):
    native.load(bundle)
    options = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "mask": 5}
    whole = native.generate(PROMPT, **options).tokens
    cancelled, ended = (
        native.generate(PROMPT, cancel_at=2, **options),
        native.generate(PROMPT, mask_ends_at=9, **options),
    )
    assert (cancelled.finish_reason, cancelled.rounds) == ("cancelled", 2)
    assert cancelled.tokens == whole[: len(cancelled.tokens)]
    assert (ended.finish_reason, ended.tokens) == ("stop", whole[:9])


def test_the_bundles_defaults_hold(native, own_bundle):
    text = json.loads((own_bundle / "manifest.json").read_text())["text"]
    defaults = {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2}
    support.edit_json(own_bundle / "manifest.json", text=text | {"defaults": defaults})
    assert "has changed" in native.load(own_bundle).notes
    with foretree.load(own_bundle) as model:
        assert outcome(native.generate(PROMPT, seed=4)) == outcome(model.generate(PROMPT, seed=4))
    assert native.generate(PROMPT).tokens != native.generate(PROMPT).tokens


def test_a_self_draft_is_left_out_with_a_note(native, headed):
    info = native.load(bundle := headed("self:exit", "none"))
    assert info.drafter is None
    assert "left out" in info.notes
    assert compare(native, bundle, 0, 5)
