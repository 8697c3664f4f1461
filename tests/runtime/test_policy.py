"""The policy's decisions, under costs that the test sets. Nothing here reads a clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from foretree.runtime.bundle.manifest import ModelSpec
from foretree.runtime.drafters.lookup.automaton import KernelAutomaton
from foretree.runtime.model import internals_of
from foretree.runtime.policy.acceptance import AcceptanceModel, DrafterPrior
from foretree.runtime.policy.latency import LatencyModel
from foretree.runtime.tree import Node
from support import PROMPT, Oracle, fix_latency, random_tokens, tokens_of

FACTS = ModelSpec(
    source="",
    architecture="",
    vocabulary=9,
    context=4096,
    layers=24,
    heads=32,
    kv_heads=32,
    head_dim=64,
    parameters=2 * 10**9,
)
OPTIONS = {"max_tokens": 200, "ignore_eos": True}


class Priced(Oracle):
    calls = 0

    def __init__(self, answer, seconds, wrong_at=None):
        super().__init__(answer, wrong_at)
        self.seconds = seconds

    def guess(self, nodes):
        self.calls += 1
        return super().guess(nodes)

    def step_seconds(self, nodes):
        return self.seconds


@pytest.fixture
def answer(model):
    return model.generate(PROMPT, drafter="off", **OPTIONS).tokens


@pytest.mark.parametrize("knee", [3, 10])
def test_the_tree_stops_at_the_knee(model, answer, monkeypatch, knee):
    fix_latency(monkeypatch, lambda rows: 1 + 5 * max(0, rows - knee))
    sizes = [len(chunk.tokens) for chunk in model.stream(PROMPT, drafter=Priced(answer, 0), **OPTIONS)]
    assert set(sizes[1:-1]) == {knee}


def test_nothing_is_drafted_where_rows_cost_in_full(model, answer, monkeypatch):
    fix_latency(monkeypatch, lambda rows: rows)
    assert model.generate(PROMPT, drafter=Priced(answer, 0), **OPTIONS).stats.drafted == 0


def test_a_drafter_as_slow_as_the_target_is_not_asked(model, answer, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1)
    model.generate(PROMPT, drafter=(slow := Priced(answer, 1)), **OPTIONS)
    assert slow.calls == 0


def test_a_wrong_drafter_is_suspended_and_retried(model, answer, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1 + 0.1 * rows)
    wrong = Priced(answer, 0.1, wrong_at=0)
    model.generate(PROMPT, drafter=wrong, **OPTIONS)
    wrong.calls = 0
    assert model.generate(PROMPT, drafter=wrong, **OPTIONS).stats.drafted < 10
    assert 0 < wrong.calls < 40
    wrong.wrong_at = None
    assert model.generate(PROMPT, drafter=wrong, **OPTIONS).stats.accepted > 50


def test_the_suffix_drafter_copies(model, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1 + 0.02 * rows)
    assert model.generate(PROMPT, drafter="suffix", logit_bias={9: 100}, **OPTIONS).stats.rounds < 30


@pytest.mark.parametrize(("scale", "knee"), [(0.01, 3), (5, 14)])
def test_costs_converge_on_a_device_unlike_the_first_guess(model, scale, knee):
    def truth(rows, length):
        return scale * (max(1, rows / knee) + length * (1e-4 + 3e-5 * rows))

    costs, random = LatencyModel(internals_of(model).engine, FACTS), np.random.default_rng(0)
    for step in range(400):
        rows, length = int(random.integers(1, 25)), int(random.integers(10, 2000))
        stall = 20 if step % 50 == 25 else 1
        costs.observe(rows, [length], truth(rows, length) * random.normal(1, 0.04) * stall)
    for length in 100, 1500:
        np.testing.assert_allclose(
            costs.curve([length], 24)[1:], [truth(rows, length) for rows in range(1, 25)], rtol=0.2
        )


def test_a_drafter_whose_learning_costs_more_than_it_earns_is_suspended_and_retried(model, answer, monkeypatch):
    """Its steps are free and its guesses get no row, so only the bandit can see the loss."""
    fix_latency(monkeypatch, lambda rows: rows)
    clock, watched = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    class Costly(Priced):
        needs_top = True

        def observe(self, root, emitted):
            clock[0] += 0.3
            watched.append(root.position)

    for _ in range(2):
        watched.clear()
        model.generate(PROMPT, drafter=Costly(answer, 0), **OPTIONS)
    assert 0 < len(watched) < 10


def test_the_draft_model_reads_a_prompt_only_if_the_answer_can_repay_it(model, monkeypatch):
    target, draft = internals_of(model).runners.values()
    fix_latency(monkeypatch, lambda rows: 1 + 0.1 * rows)
    draft.latency.seconds = lambda rows, lengths: 0.1 + 0.02 * rows
    for max_tokens, read in (4, False), (60, True):
        model.reset()
        model.generate(random_tokens(200), max_tokens=max_tokens, ignore_eos=True, drafter="model")
        assert (target.kv_cache.sequences[0].length >= 200, draft.kv_cache.sequences[0].length >= 199) == (True, read)


def test_a_plain_pass_that_never_runs_is_not_taken_for_cheap(model):
    """Prefill says that arithmetic is fast, which says nothing about memory."""
    costs = LatencyModel(internals_of(model).engine, FACTS)
    for rows in [128, 128, 128, *[4, 5, 6, 7] * 10]:
        costs.observe(rows, [100], 0.001 * max(40, 1.5 * rows))
    assert costs.seconds(1, [100]) > 0.034


def test_a_drafter_that_goes_by_level_never_gets_a_node_with_its_parent(model, answer, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1 + 0.02 * rows)
    steps = {False: [], True: []}

    class Hesitant(Oracle):
        def guess(self, nodes):
            return [[(token, 0.5) for token, _ in own[:1]] for own in super().guess(nodes)]

    class Second(Priced):
        def guess(self, nodes):
            assert all(node.parent in [None, *nodes] or self.name in node.parent.proposals for node in nodes)
            steps[self.by_level].append(any(node.parent in nodes for node in nodes))
            return super().guess(nodes)

    for by_level in steps:
        model.reset()
        (second := Second(answer, 0)).by_level = by_level
        assert model.generate(PROMPT, drafter=[Hesitant(answer), second], **OPTIONS).tokens == answer
    assert any(steps[False])
    assert steps[True] and not any(steps[True])


def test_a_drafter_pays_for_the_time_that_the_policy_spends_on_its_guesses(model, answer, monkeypatch):
    """It costs nothing itself, and its guesses get no row."""
    fix_latency(monkeypatch, lambda rows: rows)
    clock, rate = [0.0], AcceptanceModel.learn
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def slowly(*arguments):
        clock[0] += 0.3
        rate(*arguments)

    monkeypatch.setattr(AcceptanceModel, "learn", slowly)
    model.generate(PROMPT, drafter=(idle := Priced(answer, 0, wrong_at=0)), **OPTIONS)
    assert 0 < idle.calls < 40


def test_the_acceptance_model_finds_how_often_an_overconfident_drafter_is_right(model):
    sequence, random = internals_of(model).requests.build(PROMPT, {}).sequence, np.random.default_rng(0)
    acceptance = AcceptanceModel(None)
    acceptance.priors["bold"] = DrafterPrior(1.0, False)

    def node_with(log_odds):
        node = Node.root(sequence)
        node.log_odds["bold"] = {1: log_odds}
        node.child(1)
        return node

    truth = {1.0: 0.15, 3.0: 0.55}
    for log_odds in random.choice(list(truth), 1500):
        acceptance.learn(node_with(log_odds), int(random.random() < truth[log_odds]))
    for log_odds, chance in truth.items():
        acceptance.rate_children(node := node_with(log_odds))
        assert node.children[1].chance == pytest.approx(chance, abs=0.07)


@pytest.mark.parametrize(("filters", "first"), [({}, 1), ({"top_p": 0.8}, 2), ({"top_k": 5}, 2), ({"min_p": 0.1}, 2)])
def test_under_filters_a_guess_that_leads_only_by_its_noise_goes_second(model, filters, first):
    acceptance = AcceptanceModel(SimpleNamespace(at=lambda *_: np.array([0, 6, 0], np.float32)))
    acceptance.priors["draft"] = DrafterPrior(1.0, True)
    node = Node.root(internals_of(model).requests.build(PROMPT, {"temperature": 0.7, **filters}).sequence)
    node.log_odds["draft"] = {1: 2.0, 2: 1.0}
    guesses = node.child(1), node.child(2)
    acceptance.rate_children(node)
    assert max(guesses, key=lambda guess: guess.chance).token == first


def test_a_drafter_that_is_always_right_is_trusted_past_95_percent(model, answer, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1 + 0.002 * rows)
    for _ in range(4):
        model.generate(PROMPT, drafter=Priced(answer, 0), **OPTIONS)
    root = Node.root(internals_of(model).requests.build(PROMPT, {}).sequence)
    (guess,) = internals_of(model).loop.planner.pool.ask(Priced(answer, 0), [root])
    assert guess.chance > 0.99


def test_the_knee_is_known_from_a_load_and_one_prefill(model):
    for knee in 2, 8:
        costs = LatencyModel(internals_of(model).engine, FACTS)
        for rows in 1, 1, 40:
            costs.observe(rows, [0], 0.05 * max(1, rows / knee))
        assert costs.seconds(1, [0]) == pytest.approx(0.05, rel=0.15)
        assert costs.seconds(16, [0]) == pytest.approx(0.05 * 16 / knee, rel=0.15)


@pytest.mark.parametrize(("draft_seconds", "tables_run"), [(0.01, False), (2.0, True)])
def test_the_tables_step_in_for_a_draft_that_does_not_pay(model, monkeypatch, draft_seconds, tables_run):
    fix_latency(monkeypatch, lambda rows: 1 + 0.02 * rows)
    internals, seen = internals_of(model), []
    internals.runners["draft"].latency.seconds = lambda rows, lengths: draft_seconds
    internals.registry.drafters["recycling"].observe = lambda root, emitted: seen.append(root)
    model.generate(PROMPT, temperature=1, seed=0, **OPTIONS)
    assert bool(seen) == tables_run
    model.generate(PROMPT, drafter=["auto", "recycling"], max_tokens=9, ignore_eos=True)
    assert seen


def test_a_prompt_is_indexed_before_its_first_token_and_a_next_turn_goes_on_from_there(model, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1 + 0.02 * rows)
    indexed, extend = [], KernelAutomaton.extend
    monkeypatch.setattr(KernelAutomaton, "extend", lambda self, new: (indexed.extend(new), extend(self, new)))
    stream = model.stream(prompt := random_tokens(200), drafter="suffix", max_tokens=20, ignore_eos=True)
    first = next(stream).tokens
    assert indexed == prompt
    turn = prompt + first + tokens_of(stream) + [7, 8]
    model.generate(turn, drafter="suffix", max_tokens=9, ignore_eos=True)
    assert indexed[: len(turn)] == turn and len(indexed) < len(turn) + 9
