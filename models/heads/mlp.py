"""The MLP speculator: each stage mixes the last token into a state, and reads the next token from it."""

import math

from torch import Tensor, nn

from foretree.models.base import Dimensions, Norm, Projection
from foretree.models.causal import FINAL, CausalModel
from foretree.models.config import Config
from foretree.models.heads.base import MAX_STAGES, Shapes, StagedHead, matrix_shape, require_fit, without_layers
from foretree.models.operators import embed, linear, normalise

PREFIX = "speculator."
EPSILON = 1e-6


def recognises(shapes: Shapes) -> bool:
    return "proj.0.weight" in shapes or f"{PREFIX}proj.0.weight" in shapes


def token_weight(stages: int, inner: int) -> float:
    """Of a token's embedding against the state, so that half of the target's state is left after the last stage."""
    state_weight = math.pow(0.5, 0.5 / stages)
    return math.sqrt((1 - state_weight**2) * inner / 2) / state_weight


class MlpSpeculator(StagedHead):
    kind = "mlp"
    recurrent = True

    def __init__(self, config: Config, shapes: Shapes, target: Dimensions) -> None:
        super().__init__([FINAL], target.hidden, without_layers(target))
        shapes = {name.removeprefix(PREFIX): shape for name, shape in shapes.items()}
        inner, hidden = matrix_shape(shapes, "proj.0.weight")
        require_fit("hidden size", hidden, target.hidden)
        require_fit("vocabulary", config.size("vocab_size"), target.vocabulary)
        self.stages, self.inner = config.size("n_predict", most=MAX_STAGES), inner
        self.tied = config.get("tie_weights", bool, False)
        count = 1 if self.tied else self.stages
        self.ln0 = Norm(hidden, EPSILON, offset=0.5**0.5) if config.get("scale_input", bool, False) else None
        self.emb = nn.ModuleList(Projection(inner, target.vocabulary) for _ in range(count))
        self.proj = nn.ModuleList(
            Projection(inner if at else hidden, inner) for at in range(min(count + 1, self.stages))
        )
        self.ln = nn.ModuleList(Norm(inner, EPSILON, bias=True) for _ in range(count))
        self.head = nn.ModuleList(Projection(inner, target.vocabulary) for _ in range(count))

    def stage_input(self, index: int) -> int:
        return self.inner if index else self.state_size

    def stage(
        self, target: CausalModel, index: int, tokens: Tensor, state: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor]:
        emb, proj, ln, head = (own[min(index, len(own) - 1)] for own in (self.emb, self.proj, self.ln, self.head))
        assert isinstance(emb, Projection) and isinstance(proj, Projection)
        assert isinstance(ln, Norm) and isinstance(head, Projection)
        token = embed(emb, tokens, live, token_weight(self.stages, self.inner))
        mixed = linear(state, proj, live=live, norm=None if index else self.ln0, residual=token)
        state = normalise(mixed, ln, live, gelu=True)
        return linear(state, head, live=live), state

    def stored_names(self, parameter: str) -> list[str]:
        if parameter == "ln0.weight":
            return []
        # Of tied tensors, safetensors keeps any one.
        group, number, kind = parameter.split(".")
        shared = self.tied and parameter != "proj.0.weight"
        numbers = range(int(number), self.stages) if shared else [int(number)]
        return [f"{prefix}{group}.{at}.{kind}" for at in numbers for prefix in ("", PREFIX)]
