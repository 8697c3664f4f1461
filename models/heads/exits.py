"""Early exits (LayerSkip): the target's own norm and output matrix, over the states of earlier layers."""

from torch import Tensor

from foretree.models.base import Dimensions
from foretree.models.causal import CausalModel
from foretree.models.heads.base import StagedHead, without_layers

MAX_EXITS = 4


class Exits(StagedHead):
    """Its one stage tells what any exit would have guessed, from a state that the target's pass left behind."""

    kind = "exit"
    stages = 1

    def __init__(self, target: Dimensions) -> None:
        deepest = max(1, target.layers // 2)  # past it, a draft costs too much
        layers = sorted({-(-deepest * at // MAX_EXITS) for at in range(1, MAX_EXITS + 1)})
        super().__init__(layers, len(layers) * target.hidden, without_layers(target))

    def stage_input(self, index: int) -> int:
        return self.dimensions.hidden

    def stage(
        self, target: CausalModel, index: int, tokens: Tensor, state: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor]:
        return target.logits(state, live), state
