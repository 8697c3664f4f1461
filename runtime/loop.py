"""The one loop: draft, plan, run the target, verify, commit, emit."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from foretree.runtime.decoder import Decoder
from foretree.runtime.drafters.model import ModelDrafter
from foretree.runtime.drafters.networks import open_network
from foretree.runtime.drafters.roster import Roster
from foretree.runtime.engines.base import Engine
from foretree.runtime.lanes import Row
from foretree.runtime.noise import Noise
from foretree.runtime.policy.planner import Planner
from foretree.runtime.rules.sampled_round import SampledRound
from foretree.runtime.sampler import log_softmax
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import Node
from foretree.runtime.verifier import Verifier


class Round(NamedTuple):
    emitted: dict[Node, list[int]]  # by root
    seconds: dict[str, float]  # by stage


class Loop:
    """Not thread-safe: the scheduler lets one thread in at a time."""

    def __init__(self, engine: Engine, context: int, lanes: int) -> None:
        manifest = engine.bundle.manifest
        vocabulary = manifest.target.vocabulary
        noise = Noise(engine, lanes, vocabulary)
        sizes = noise.sizes | {"sequences": lanes}
        self.target = Decoder(engine, "target", manifest.target, sizes, context, {})
        self.planner = Planner(self.target.costs, noise, manifest.max_picks, vocabulary)
        self._verifier = Verifier(engine, self.target, noise)
        self.network = open_network(engine, self.target, noise)
        self.draft = self.network.passes if isinstance(self.network, ModelDrafter) else None  # if it reads tokens alone
        self.decoders = {"target": self.target} | ({"draft": self.draft.decoder} if self.draft else {})
        self.roster = Roster(manifest, self.network)
        self.on_round: Callable[[Round], object] | None = None  # for `foretree bench`
        self._seatings = itertools.count(1)
        engine.start()
        for decoder in self.decoders.values():
            decoder.run([])  # weights that do not fit their graph fail now, not in a request

    def seat(self, sequence: Sequence, free_lanes: list[int]) -> None:
        """Gives a sequence the free lane whose text it continues, or else the one that has been idle longest."""
        shared = {
            self.target.lanes[index]: self.target.lanes[index].shared_length(sequence.tokens) for index in free_lanes
        }
        continued = {lane: count * (2 * count > len(lane.tokens)) for lane, count in shared.items()}
        lane = max(shared, key=lambda lane: (continued[lane], -lane.last_seated, -len(lane.tokens)))
        self.target.reuse(lane, sequence.tokens)
        sequence.lane, lane.last_seated = lane.index, next(self._seatings)
        if not sequence.stats.rounds:
            sequence.stats.reused_tokens = len(lane.tokens)
            self.planner.start(sequence)

    def step(self, sequences: list[Sequence]) -> None:
        """One chunk of the oldest unread prompt, and one round for the sequences that have read theirs."""
        reading = [sequence for sequence in sequences if len(self._unread(sequence)) > 1 or not sequence.stats.rounds]
        if reading:
            self._read_prompt(reading[0], len(sequences))
        if decoding := [sequence for sequence in sequences if sequence not in reading]:
            self._round(decoding, len(sequences))
        for sequence in sequences:
            if sequence.finish_reason:
                self.planner.finish(sequence)

    def score(self, tokens: list[int]) -> list[float]:
        target, lane, scores = self.target, self.target.lanes[0], []
        lane.tokens.clear()
        for start in range(0, len(tokens) - 1, target.max_picks):
            following = tokens[start + 1 : start + 1 + target.max_picks]
            slots = lane.open_chain(tokens[start : start + len(following)])
            target.run([Row(lane, slot, True) for slot in slots])
            target.commit({lane: slots})
            logits = target.buffers["logits"]
            scores += [float(log_softmax(logits.fetch(row))[token]) for row, token in enumerate(following)]
        return scores

    def warm_up(self) -> None:
        """Touches the start of every lane's cache, so that no request waits for those pages."""
        for decoder in self.decoders.values():
            for lane in decoder.lanes:
                if not lane.tokens:
                    decoder.prefill(lane, [0])
                    lane.tokens.clear()

    def reset(self) -> None:
        self.target.reset()
        self.planner.reset()
        self.roster.reset()

    def _unread(self, sequence: Sequence) -> list[int]:
        return sequence.tokens[len(self.target.lanes[sequence.lane].tokens) :]

    def _read_prompt(self, sequence: Sequence, batch: int) -> None:
        lane = self.target.lanes[sequence.lane]
        if len(self.target.lanes) > 1:  # a neighbour may have read the same start since this one was seated
            known = len(lane.tokens)
            self.target.reuse(lane, sequence.tokens)
            sequence.stats.reused_tokens += (len(lane.tokens) - known) * (not sequence.stats.rounds)
        unread = self._unread(sequence)
        if len(unread) > self.target.span:
            self.target.prefill(lane, unread[: self.target.span])
        elif not self.planner.catch_up(sequence, batch):
            roots = [Node.root(sequence)]
            self._verify(roots, self._run_target(roots), {})

    def _round(self, sequences: list[Sequence], batch: int) -> None:
        begun = time.perf_counter()
        for sequence in sequences:
            while self.planner.catch_up(sequence, batch):
                pass
        start = time.perf_counter()
        roots = [Node.root(sequence) for sequence in sequences]
        sampled = self.planner.plan(roots)
        planned = time.perf_counter()
        drafting = sum([record.spent for record in self.planner.panel.records.values()]) if self.on_round else 0.0
        slots = self._run_target(roots)
        ran = time.perf_counter()
        emitted = self._verify(roots, slots, sampled)
        verified = time.perf_counter()
        self.planner.learn(emitted, verified - start)
        if self.on_round:
            seconds = {
                "drafting": start - begun + drafting,
                "planning": planned - start - drafting,
                "target": ran - planned,
            }
            self.on_round(
                Round(emitted, seconds | {"verifying": verified - ran, "learning": time.perf_counter() - verified})
            )
        for root in roots:
            root.dissolve()

    def _run_target(self, roots: list[Node]) -> dict[Node, int]:
        """Runs each sequence's unread tokens and its tree. Returns the nodes' slots, in the order of their logits."""
        rows, slots = list[Row](), dict[Node, int]()
        for root in roots:
            lane = self.target.lanes[root.sequence.lane]
            *earlier, slots[root] = lane.open_chain(self._unread(root.sequence))
            rows += [Row(lane, slot, False) for slot in earlier]
            for node in root.rows():
                if node.parent:
                    slots[node] = lane.open(node.token, slots[node.parent])
                rows.append(Row(lane, slots[node], True))
        self.target.run(rows)
        return slots

    def _verify(
        self, roots: list[Node], slots: dict[Node, int], sampled: dict[Node, SampledRound]
    ) -> dict[Node, list[int]]:
        """Returns the tokens that each root's sequence emits."""
        try:
            paths = self._verifier.verify(list(slots), sampled)
            self.target.commit(
                {
                    self.target.lanes[root.sequence.lane]: [*range(slots[root]), *map(slots.__getitem__, path)]
                    for root, path in paths.items()
                }
            )
            for root in roots:
                root.sequence.end_round(drafted=sum(node.sequence is root.sequence for node in slots) - 1)
        except BaseException as error:
            for root in roots:  # they may have emitted half a round, so they cannot go on
                root.sequence.failure = error
            raise
        return {root: root.sequence.tokens[root.position + 1 :] for root in roots}
