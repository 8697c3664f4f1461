"""The native latency model, on timings that the test sets."""

import json

import pytest

import support
from native.builds import run
from native.client import under

pytestmark = pytest.mark.slow

PLAIN = 0.05  # seconds, for up to eight rows


@pytest.fixture
def costs(build, own_bundle):
    manifest = own_bundle / "manifest.json"
    support.edit_json(manifest, target=json.loads(manifest.read_text())["target"] | {"parameters": 10**9})

    def after(*passes):
        """Each is a count of rows, and how many times too long it took. The model leaves out a very first one."""
        timings = " ".join(f"{rows} {PLAIN * max(1, rows / 8) * stall}" for rows, stall in [(1, 1), *passes])
        return [float(line) / PLAIN for line in run(build / "latency", own_bundle, input=timings).split()]

    return after


@under("address")
def test_a_stalled_prefill_does_not_rule_out_trees(costs):
    start = [(128, 8), *[(1, 1)] * 30]
    one, two, _, four = costs(*start)
    assert two < 1.4 * one < 0.5 * four  # rows look dear, but a second one gets its try
    assert costs(*start, (2, 1))[1] < 1.2


@under("address")
@pytest.mark.parametrize("passes", [[(128, 3), (1, 3), (4, 3), (4, 1)], [(128, 30), *[(1, 1)] * 5]])
def test_a_slow_start_is_soon_forgotten(costs, passes):
    assert costs(*passes) == pytest.approx([1] * 4, rel=0.2)


@under("address")
def test_one_quick_pass_does_not_undo_many(costs):
    assert costs((128, 1), *[(1, 1), (2, 1), (3, 1), (4, 1)] * 10, (4, 0.3)) == pytest.approx([1] * 4, rel=0.2)
