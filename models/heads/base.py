"""The interface of a head: a drafter that reads the target's hidden states."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foretree.models.base import Dimensions, Rows, Stored
from foretree.models.causal import CausalModel, Pass
from foretree.models.config import UnsupportedModelError

Shapes = Mapping[str, tuple[int, ...]]  # of a checkpoint's tensors, by name
MAX_STAGES = 16


class Head(Stored):
    """As it is, this only passes the tapped states on, side by side."""

    kind = ""
    # The vocabulary map is read apart, and a copy of the target's embedding is dropped.
    harmless = Stored.harmless + r"|^(d2t|t2d|embed_tokens\.weight)$"

    def __init__(self, taps: Sequence[int], state_size: int, dimensions: Dimensions) -> None:
        super().__init__()
        self.taps, self.state_size, self.dimensions = tuple(taps), state_size, dimensions

    def read(self, tapped: list[Tensor], live: Tensor) -> Tensor:
        """Each row's state. This part of the head runs in the target's graph."""
        return torch.cat(tapped, dim=1) if len(tapped) > 1 else tapped[0]

    def exercise(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> None:
        """Uses each of its matrices on one text, for calibration.

        `state` is what `read` gave for the rows. A head with no caches of its own gets the target's.
        """


class LayerHead(Head):
    """Layers with a KV cache of their own. A row is a token, with the state of the token before it."""

    def forward(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> Pass:
        """Its one state, of the picked rows, stands in for the target's at the next step."""
        raise NotImplementedError

    def exercise(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> None:
        self(target, rows._replace(tokens=rows.tokens.roll(-1)), state, caches)


class StagedHead(Head):
    """No cache, and other weights for each depth of the tree."""

    stages: int
    recurrent = False  # whether a stage reads the last token and the last stage's state, or only the target's

    def stage_input(self, index: int) -> int:
        """The size of the state that a stage reads."""
        return self.state_size

    def stage(
        self, target: CausalModel, index: int, tokens: Tensor, state: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Logits for what follows the tokens, and the state that they were read from."""
        raise NotImplementedError

    def exercise(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> None:
        for index in range(self.stages):
            following = self.stage(target, index, rows.tokens.roll(-1 - index), state, rows.live)[1]
            state = following if self.recurrent else state


def without_layers(target: Dimensions) -> Dimensions:
    return Dimensions(target.vocabulary, target.context, target.hidden, layers=0, heads=1, kv_heads=1, head_dim=1)


def require_fit(what: str, expected: int, found: int) -> None:
    if expected != found:
        raise UnsupportedModelError(f"it was made for a target with a {what} of {expected}, but this one has {found}")


def matrix_shape(shapes: Shapes, name: str) -> tuple[int, ...]:
    if len(shape := shapes.get(name, ())) != 2 or 0 in shape:
        raise UnsupportedModelError(f"it lacks the matrix {name}")
    return shape
