"""Medusa: for each depth, residual blocks and an output matrix over the state that produced the root."""

import itertools

from torch import Tensor, nn

from foretree.models.base import Dimensions, Projection
from foretree.models.causal import FINAL, CausalModel
from foretree.models.config import Config
from foretree.models.heads.base import MAX_STAGES, Shapes, StagedHead, matrix_shape, require_fit, without_layers
from foretree.models.operators import linear

PREFIX = "medusa_head."  # in checkpoints that also hold the target


def recognises(shapes: Shapes) -> bool:
    return "0.0.linear.weight" in shapes or f"{PREFIX}0.0.linear.weight" in shapes


class Medusa(StagedHead):
    kind = "medusa"

    def __init__(self, config: Config, shapes: Shapes, target: Dimensions) -> None:
        super().__init__([FINAL], target.hidden, without_layers(target))
        shapes = {name.removeprefix(PREFIX): shape for name, shape in shapes.items()}
        # Published configs understate both counts.
        self.depth = next(at for at in itertools.count() if f"0.{at}.linear.weight" not in shapes)
        self.stages = min(MAX_STAGES, next(at for at in itertools.count() if f"{at}.0.linear.weight" not in shapes))
        vocabulary, hidden = matrix_shape(shapes, f"0.{self.depth}.weight")
        require_fit("hidden size", hidden, target.hidden)
        require_fit("vocabulary", vocabulary, target.vocabulary)
        self.blocks = nn.ModuleList(Projection(hidden, hidden, True) for _ in range(self.stages * self.depth))
        self.outputs = nn.ModuleList(Projection(hidden, vocabulary) for _ in range(self.stages))

    def stage(
        self, target: CausalModel, index: int, tokens: Tensor, state: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor]:
        for at in range(index * self.depth, (index + 1) * self.depth):
            state = linear(state, self.blocks[at], live=live, activation="silu", residual=state)  # type: ignore[arg-type]
        return linear(state, self.outputs[index], live=live), state  # type: ignore[arg-type]

    def stored_names(self, parameter: str) -> list[str]:
        group, number, kind = parameter.split(".")
        stage, block = divmod(int(number), self.depth)
        name = f"{stage}.{block}.linear.{kind}" if group == "blocks" else f"{number}.{self.depth}.{kind}"
        return [name, PREFIX + name]
