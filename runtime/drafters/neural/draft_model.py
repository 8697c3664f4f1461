"""Drafts with a small model that sees the target's noise: with its whole head, or a trimmed one (FR-Spec)."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter, Read, T
from foretree.runtime.drafters.neural.runner import DraftRunner
from foretree.runtime.drafters.neural.trimming import Trimming
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node

FREQUENT_SHARE = 0.25  # of the vocabulary


def open_draft_model(context: DraftContext) -> DraftRunner:
    model = context.open_runner(ModelRunner)
    if model.kv_cache.cross and not model.encoder:  # a distilled Whisper shares the target's
        model.encoder = context.target.encoder
    return DraftRunner(model, context.noise, context.vocabulary)


class ModelDrafter(NeuralDrafter):
    name = "model"

    def __init__(self, runner: DraftRunner) -> None:
        super().__init__(runner.vocabulary)
        self.runner = runner

    def run(self, nodes: list[Node], read: Read[T]) -> Mapping[Node, T]:
        buffers = self.runner.model.buffers
        if wanted := buffers.get("wanted"):  # only our kernels can skip a part of the head
            self._mark(wanted.host, nodes)
        asked = self.runner.run(nodes)
        return dict(zip(asked, read(buffers, len(asked)), strict=True))

    def observe(self, root: Node, emitted: list[int]) -> None:
        self.runner.commit(root, emitted)

    def step_seconds(self, nodes: list[Node]) -> float:
        return self.runner.step_seconds(nodes)

    def lag_seconds(self, sequence: Sequence) -> float:
        return self.runner.lag_seconds(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        self.runner.catch_up(sequence)

    def reset(self) -> None:
        self.runner.reset()

    def _mark(self, wanted: NDArray[np.bool_], nodes: list[Node]) -> None:
        wanted[:] = True


class TrimmedDrafter(ModelDrafter):
    """Scores the frequent tokens, and those near any that the sequence holds."""

    name = "trimmed"

    def __init__(self, runner: DraftRunner) -> None:
        super().__init__(runner)
        self._trimming = Trimming(FREQUENT_SHARE)

    def _mark(self, wanted: NDArray[np.bool_], nodes: list[Node]) -> None:
        self._trimming.mark(wanted, {own: self.runner.tokens_of(own) for own in {node.sequence for node in nodes}})
