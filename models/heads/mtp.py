"""The multi-token prediction layer that a Qwen3.5 checkpoint holds as `mtp.*`. It drafts as EAGLE does."""

import dataclasses

import torch
from torch import Tensor, nn

from foretree.models.base import Norm, Projection, Rows
from foretree.models.causal import FINAL, CausalModel, Pass
from foretree.models.config import Config
from foretree.models.heads.base import LayerHead, Shapes
from foretree.models.operators import linear, normalise
from foretree.models.transformer import Layer, Transformer

FAMILY, PREFIX = "qwen3_5_text", "mtp."


def recognises(shapes: Shapes) -> bool:
    return any(name.startswith(PREFIX) for name in shapes)


class Mtp(LayerHead):
    """Its first layer serves every depth."""

    kind = "mtp"
    harmless = r"^(?!mtp\.)"  # the target's

    def __init__(self, config: Config, target: Transformer) -> None:
        config.require("mtp_use_dedicated_embeddings", False)
        sizes = dataclasses.replace(target.dimensions, layers=1, by_layer=())
        traits = dataclasses.replace(target.traits, recurrent=(), mixer=None)
        super().__init__([FINAL], sizes.hidden, sizes)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            Norm(sizes.hidden, target.parts.norm.epsilon, traits.norm_offset) for _ in range(3)
        )
        self.fc = Projection(2 * sizes.hidden, sizes.hidden)
        self.layers = nn.ModuleList([Layer(config, sizes, traits, 0)])

    def forward(
        self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor], wanted: Tensor | None = None
    ) -> Pass:
        layer, live = self.layers[0], rows.live_picks
        assert isinstance(layer, Layer)
        token = normalise(target.embed(rows), self.pre_fc_norm_embedding, rows.live)
        inputs = torch.cat([token, normalise(state, self.pre_fc_norm_hidden, rows.live)], dim=1)
        x, cache = layer.attend(linear(inputs, self.fc, live=rows.live), caches[0], target.rope_of(0), rows, True)
        x = normalise(layer.feed_forward(x, live), self.norm, live)
        return Pass(linear(x, target.parts.output, live=live, wanted=wanted), [cache], [x])

    def stored_names(self, parameter: str) -> list[str]:
        return [PREFIX + parameter]
