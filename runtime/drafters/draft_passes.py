"""Runs the draft model over the nodes of trees, and keeps its cache in step with each sequence."""

import math
import weakref
from dataclasses import dataclass, field

from foretree.runtime.decoder import Decoder
from foretree.runtime.drafters.bridge import Bridge
from foretree.runtime.lanes import Lane, Row
from foretree.runtime.noise import Noise
from foretree.runtime.sequence import Sequence
from foretree.runtime.tree import Node

RIDING_TOKENS = 16  # unread tokens that may simply ride along with a round's first step


@dataclass
class _Reader:
    lane: Lane
    sequence: "weakref.ref[Sequence]"
    tokens: list[int]  # the sequence's, in the draft's vocabulary
    translated: int  # how many of the sequence's tokens those cover
    slots: dict[Node | None, list[int]] = field(default_factory=dict)  # of this round

    def unread(self) -> list[int]:
        return self.tokens[len(self.lane.tokens) :]


class DraftPasses:
    def __init__(self, decoder: Decoder, noise: Noise, bridge: Bridge, first: int = 0) -> None:
        """The draft's text begins at the sequence's token number `first`."""
        self.decoder, self.bridge = decoder, bridge
        self._noise, self._first = noise, first
        self._readers: dict[int, _Reader] = {}

    def run(self, nodes: list[Node]) -> list[Node]:
        """One pass. Returns the nodes that found room in it, in the order of their outputs."""
        decoder, rows, asked = self.decoder, list[Row](), list[Node]()
        for node in sorted(nodes, key=lambda node: node.sequence.lane):
            reader = self._reader(node.sequence)
            lane, slots = reader.lane, reader.slots
            if node.parent is None:
                if len(unread := reader.unread()) > 1 and len(unread) + len(rows) + len(nodes) > decoder.span:
                    decoder.prefill(lane, unread[:-1])
                slots.clear()
                lane.discard_open()
                pieces, parent = reader.unread(), -1
            elif node.parent in slots:
                pieces, parent = self.bridge.to_draft([node.token]), slots[node.parent][-1]
            else:
                continue
            before = len(lane.tokens) + (lane.depths[parent] + 1 if parent >= 0 else 0)
            if before + len(pieces) > decoder.context or max(len(rows), len(lane.depths)) + len(pieces) > decoder.span:
                continue
            slots[node] = [parent := lane.open(piece, parent) for piece in pieces]
            rows += [Row(lane, slot, slot == parent) for slot in slots[node]]
            asked.append(node)
        if asked:
            self._noise.prepare_choices(asked, decoder.buffers)
            decoder.run(rows)
        return asked

    def settle(self, root: Node, emitted: list[int]) -> None:
        reader = self._reader(root.sequence)
        if root in reader.slots:
            path = [slot for node, _ in root.follow(emitted) for slot in reader.slots.get(node, [])]
            self.decoder.commit({reader.lane: path})
        reader.slots.clear()

    def step_seconds(self, nodes: list[Node]) -> float:
        """Unread tokens are left out: they cost the same whenever they are read."""
        lengths = [len(sequence.tokens) for sequence in {node.sequence for node in nodes}]
        return self.decoder.costs.seconds(len(nodes), lengths)

    def lag_seconds(self, sequence: Sequence) -> float:
        decoder, reader = self.decoder, self._reader(sequence)
        if (length := len(reader.tokens)) > decoder.context:
            return math.inf
        if (unread := length - len(reader.lane.tokens)) <= RIDING_TOKENS:
            return 0.0
        return decoder.costs.seconds(decoder.span, [length - unread // 2]) * unread / decoder.span

    def catch_up(self, sequence: Sequence) -> None:
        reader = self._reader(sequence)
        unread = reader.unread()[:-1]
        # Even chunks, so that no remainder is left to slow the first round down.
        self.decoder.prefill(reader.lane, unread[: math.ceil(len(unread) / math.ceil(len(unread) / self.decoder.span))])

    def tokens_of(self, sequence: Sequence) -> list[int]:
        return self._reader(sequence).tokens

    def reset(self) -> None:
        self.decoder.reset()
        self.forget_readers()

    def forget_readers(self) -> None:
        """For when the cache has been written behind their backs."""
        self._readers.clear()

    def _reader(self, sequence: Sequence) -> _Reader:
        reader, count = self._readers.get(sequence.lane), len(sequence.tokens)
        if reader is None or reader.sequence() is not sequence:
            lane, tokens = self.decoder.lanes[sequence.lane], self.bridge.to_draft(sequence.tokens[self._first :])
            self.decoder.reuse(lane, tokens)
            reader = self._readers[sequence.lane] = _Reader(lane, weakref.ref(sequence), tokens, count)
        elif reader.translated < count:
            reader.tokens += self.bridge.to_draft(sequence.tokens[reader.translated :])
            reader.translated = count
        return reader
