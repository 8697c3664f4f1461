"""EAGLE-1 and EAGLE-2, which have the same weights. They predict the target's next final state."""

import torch
from torch import Tensor, nn

from foretree.models.base import Dimensions, Projection, Rows
from foretree.models.causal import FINAL, CausalModel, Pass
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.heads.base import LayerHead, Shapes, require_fit
from foretree.models.heads.layers import own_embedding, read_layers, run_layers
from foretree.models.operators import embed, linear
from foretree.models.rope import rope_config, rope_table
from foretree.models.transformer import Layer


def recognises(shapes: Shapes) -> bool:
    return "fc.weight" in shapes and "layers.0.self_attn.q_proj.weight" in shapes


class Eagle(LayerHead):
    kind = "eagle"

    def __init__(self, config: Config, shapes: Shapes, target: Dimensions) -> None:
        own, traits, sizes = read_layers(config, shapes, target)
        require_fit("hidden size", sizes.hidden, target.hidden)
        if norms := [name for name in shapes if "norm" in name and not name.startswith("layers.")]:
            raise UnsupportedModelError(f"this variant of EAGLE, with {norms[0]}, is not supported")
        super().__init__([FINAL], sizes.hidden, sizes)
        self.embed_tokens = own_embedding(shapes, sizes.hidden, target)
        self.fc = Projection(2 * sizes.hidden, sizes.hidden, "fc.bias" in shapes)
        self.layers = nn.ModuleList(Layer(own, sizes, traits, index) for index in range(sizes.layers))
        del self.layers[0].input_layernorm
        self.rope = nn.Buffer(rope_table(rope_config(own), sizes.head_dim, sizes.context))

    def forward(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> Pass:
        parts = target.parts
        token = embed(self.embed_tokens or parts.embedding, rows.tokens, rows.live)
        x = linear(torch.cat([token, state], dim=1), self.fc, live=rows.live)
        x, updated = run_layers(self.layers, x, x, caches, self.rope, rows)
        return Pass(linear(x, parts.output, live=rows.live_picks, cap=parts.logit_cap), updated, [x])
