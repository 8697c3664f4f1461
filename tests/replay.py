"""Replays recorded proposals through the real planner and latency model, on a simulated device and clock.

bench/record_traces.py wrote tests/traces, from SmolLM2-Instruct at int4: "draft" and "hot" are the 1.7B with the 135M
at temperatures 0 and 1.8, and "tables" is the 360M with no draft. A plain pass takes one second.
"""

import functools
import gzip
import json
import random
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import foretree
from foretree.runtime.bundle.manifest import ModelSpec
from foretree.runtime.drafters.neural.base import NeuralDrafter
from foretree.runtime.engines.cpu import first_rates
from foretree.runtime.policy.latency import LatencyModel
from foretree.runtime.policy.planner import Planner
from foretree.runtime.request.options import Options
from foretree.runtime.request.results import Stats
from foretree.runtime.tree import Node

CURVES = {
    "flat": lambda rows: 1 + 0.004 * (rows - 1),  # a GPU
    "knee at 7": lambda rows: (1 + (rows / 7.5) ** 8) ** (1 / 8),  # AVX-512 VNNI
    "knee at 4": lambda rows: (1 + (rows / 4.6) ** 4) ** (1 / 4),  # AVX-512 without it
    "knee at 2": lambda rows: ((4.8 + rows**2) / 5.8) ** 0.5,  # small models on AVX2, small Arm cores
    "steep": lambda rows: 1 + 0.6 * (rows - 1),  # experts
}
# One first guess serves every curve, and is some tens of times too fast.
SPEC = ModelSpec(
    source="", architecture="", vocabulary=64, context=4096, layers=0, heads=1, kv_heads=1, head_dim=1, parameters=10**9
)
ENGINE = SimpleNamespace(
    rates=first_rates("avx2", "int4", 2),
    portable=False,
    bundle=SimpleNamespace(manifest=SimpleNamespace(quant="int4", buckets=[128])),
)


class Device(NamedTuple):
    curve: str
    step: float = 0.1  # of a draft model, for one row
    host: float = 0.001  # of asking any drafter, and of its learning; the tables take three times as long to learn
    jitter: float = 0.06  # of each timing
    stalls: tuple[float, ...] = ()  # how many times too long the first passes seem: two at load, then a prefill


@functools.cache
def traces(name):
    if name == "wrong":  # a sure drafter that is never right
        return [trace | {"positions": [{"model": [[1, 90]]}] * len(trace["positions"])} for trace in traces("draft")]
    return json.loads(gzip.decompress((Path(__file__).with_name("traces") / f"{name}.json.gz").read_bytes()))


class Text:
    """Stands in for a Sequence. Every token of it is 0."""

    options, grammar, failure, finish_reason = Options(), None, None, "length"
    sampler = SimpleNamespace(forbids_tokens=False)

    def __init__(self, trace):
        self.prompt_length, self.positions = trace["prompt_length"], trace["positions"]
        self.tokens, self.stats = [0] * (self.prompt_length + 1), Stats()

    @property
    def room(self):
        return self.prompt_length + len(self.positions) - len(self.tokens)


class Recorded(foretree.Drafter):
    name = None

    def __init__(self, name, run):
        self.name, self.run, self.needs_top = name, run, name in ("ngram", "recycling")
        self.trust = 0.5 if name == "recycling" else self.trust

    def guess(self, nodes):
        self.run.now += self.run.device.host + (self.step_seconds(nodes) or 0)
        return list(map(self.after, nodes))

    def after(self, node):
        """Off the true path nothing was recorded, so another position stands in."""
        positions, at = node.sequence.positions, node.position + 1 - node.sequence.prompt_length
        if astray := any(node.path()):
            at = hash((at, *node.path())) % len(positions)
        return [(token + astray, percent / 100) for token, percent in positions[at][self.name]]

    def observe(self, root, emitted):
        self.run.now += self.run.device.host * (3 if self.needs_top else self.name in root.proposals)


class RecordedModel(Recorded, NeuralDrafter):
    run = None

    def step_seconds(self, nodes):
        return self.run.device.step * CURVES[self.run.device.curve](len(nodes))


class Replay:
    """One process."""

    def __init__(self, device, seed=0):
        self.device, self.now, self.random = device, 0.0, random.Random(seed)
        self.latency, self.stalls = LatencyModel(ENGINE, SPEC), iter(device.stalls)
        self.planner = Planner(self.latency, None, 32, SPEC.vocabulary)
        self.forward(1), self.forward(1)  # as at load

    def forward(self, rows):
        self.now += (seconds := CURVES[self.device.curve](rows))
        error = next(self.stalls, 1) * self.random.lognormvariate(0, self.device.jitter)
        self.latency.observe(rows, [0], seconds * error)
        self.latency.last_seconds = seconds  # the jitter is kept off the clock, so that it blurs no result

    def decode(self, trace):
        """The seconds after the first token."""
        text = Text(trace)
        self.planner.start(
            text, [(RecordedModel if name == "model" else Recorded)(name, self) for name in text.positions[0]]
        )
        self.forward(min(128, text.prompt_length))
        start = self.now
        with mock.patch("time.perf_counter", lambda: self.now):
            while text.room:
                node = Node.root(text)
                plan = None if self.planner.rests([text]) else self.planner.plan([node], 0)
                self.forward(len(list(node.rows())))
                text.tokens.append(0)
                while (node := node.children.get(0)) and node.verified:
                    text.tokens.append(0)
                if plan:
                    self.planner.learn(plan, had_prefill=False)
        self.planner.finish(text)
        return self.now - start


def plain_seconds(name):
    return sum(len(trace["positions"]) - 1 for trace in traces(name))


def speedup(name, device, fresh, seed=0):
    """Over plain decoding. If `fresh`, every answer has a process of its own."""
    shared = Replay(device, seed)
    answers = enumerate(traces(name))
    return plain_seconds(name) / sum(
        (Replay(device, seed + at) if fresh else shared).decode(own) for at, own in answers
    )


def best_fixed_speedup(name, device):
    """Of plain decoding and every chain of one drafter and length, with hindsight."""

    def seconds(positions, drafter, depth):
        spent, at = 0.0, 1
        while at < len(positions):
            chain = [own[drafter] for own in positions[at : min(at + depth, len(positions) - 1)]]
            chain = chain[: next((index for index, guesses in enumerate(chain) if not guesses), depth)]
            spent += CURVES[device.curve](len(chain) + 1) + len(chain) * (
                device.host + device.step * (drafter == "model")
            )
            at += 1 + next((index for index, guesses in enumerate(chain) if guesses[0][0]), len(chain))
        return spent

    choices = [(drafter, depth) for drafter in traces(name)[0]["positions"][0] for depth in range(13)]
    return plain_seconds(name) / min(
        sum(seconds(own["positions"], *choice) for own in traces(name)) for choice in choices
    )
