"""The policy on recorded traces and several cost curves, against plain decoding and the best fixed choice."""

import pytest

from foretree.runtime.policy import constants
from replay import CURVES, Device, Replay, best_fixed_speedup, speedup, traces
from support import quick

# By name: the trace, and what a draft's step and a call on the host cost, in passes.
CASES = {
    "small draft": ("draft", 0.1, 0.001),
    "large draft": ("draft", 0.4, 0.005),
    "hot": ("hot", 0.1, 0.001),
    "large and hot": ("hot", 0.4, 0.005),
    "tables": ("tables", 0, 0.005),
    "wrong": ("wrong", 0.1, 0.001),
}


@pytest.mark.parametrize("fresh", quick([True, False], True), ids=["fresh", "warm"])
@pytest.mark.parametrize("curve", quick(CURVES, "knee at 4"))
@pytest.mark.parametrize("case", CASES)
def test_the_policy_is_near_hindsight_and_never_much_slower_than_plain(case, curve, fresh):
    trace, *costs = CASES[case]
    device = Device(curve, *costs)
    assert speedup(trace, device, fresh) >= max(0.965, 0.93 * best_fixed_speedup(trace, device))


@pytest.mark.parametrize("curve", quick(["flat", "knee at 7", "knee at 4"], "knee at 7"))
def test_trees_beat_every_chain_where_rows_are_cheap(curve):
    assert speedup("draft", Device(curve), fresh=True) > 1.07 * best_fixed_speedup("draft", Device(curve))


@pytest.mark.parametrize("stalls", [(1, 1, 10), (3, 3, 3, 3, 3)], ids=["prefill", "start"])
@pytest.mark.parametrize("curve", quick(CURVES, "knee at 4"))
def test_a_machine_that_is_busy_at_first_costs_the_first_answer_little(curve, stalls):
    calm = speedup("draft", Device(curve), fresh=True)
    assert speedup("draft", Device(curve, stalls=stalls), fresh=True) >= max(0.99, 0.87 * calm)


@pytest.mark.parametrize("curve", quick(CURVES))
def test_tables_that_cost_a_third_of_a_pass_lose_little(curve):
    assert speedup("tables", Device(curve, 0, 0.03), fresh=True) >= 0.98


@pytest.mark.parametrize("curve", quick(CURVES, "knee at 4"))
def test_many_short_answers_lose_little(curve):
    process = Replay(Device(curve))
    answers = [own | {"positions": own["positions"][:10]} for own in traces("wrong")] * 8
    assert 9 * len(answers) / sum(map(process.decode, answers)) >= 0.97


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constant", "value", "case", "curve"),
    [
        ("ALLOWANCE", 6, "wrong", "flat"),
        ("ALLOWANCE", 0.2, "small draft", "knee at 7"),
        ("TOLERANCE", 0.2, "wrong", "flat"),
        ("OPTIMISM", 2, "large and hot", "knee at 4"),
        ("LEAST_ROW_PRICE", 0.3, "small draft", "flat"),
        ("LEAST_REACH", 0.6, "small draft", "flat"),
        ("LEAST_PROMISE", 0.9, "small draft", "knee at 7"),
        ("NODES_PER_STEP", 1, "small draft", "flat"),
        ("WINDFALL", 0, "small draft", "knee at 7"),
        ("IDLE_SHARE", 0.001, "tables", "knee at 4"),
    ],
)
def test_a_wrong_constant_shows(monkeypatch, constant, value, case, curve):
    trace, *costs = CASES[case]
    right = speedup(trace, Device(curve, *costs), fresh=True)
    monkeypatch.setattr(constants, constant, value)
    monkeypatch.setattr(f"foretree.runtime.policy.tree_builder.{constant}", value, raising=False)
    assert speedup(trace, Device(curve, *costs), fresh=True) < 0.99 * right
