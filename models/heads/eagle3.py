"""EAGLE-3, in its authors' layout or that of the library "speculators"."""

import dataclasses

import torch
from torch import Tensor, nn

from foretree.models.base import Dimensions, Norm, Projection, Rows
from foretree.models.causal import CausalModel, Pass
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.heads.base import LayerHead, Shapes, matrix_shape, require_fit
from foretree.models.heads.layers import own_embedding, read_layers, run_layers
from foretree.models.operators import embed, linear, normalise
from foretree.models.rope import rope_config, rope_table
from foretree.models.transformer import Layer

TAPS = "eagle_aux_hidden_state_layer_ids"


def recognises(shapes: Shapes) -> bool:
    return "midlayer.hidden_norm.weight" in shapes or "layers.0.hidden_norm.weight" in shapes


def default_taps(layers: int) -> list[int]:
    """Fewer than three, if the target is too shallow."""
    return sorted({tap for tap in (2, layers // 2, layers - 3) if 0 <= tap < layers})


def _taps(config: Config, layers: int) -> list[int]:
    # SGLang's eagle_config counts a layer by its output; the other layouts, by its input.
    nested = Config(config.get("eagle_config", dict, {})).get(TAPS, list, [])
    named, shift = (config.get(TAPS, list), 0) if config.has(TAPS) else (nested, 1)
    if not all(type(tap) is int and 0 <= tap + shift <= layers for tap in named):
        raise UnsupportedModelError(f"it reads the layers {named} of its target, but this one has {layers}")
    return [tap + shift for tap in named] or default_taps(layers)


class Eagle3(LayerHead):
    kind = "eagle3"

    def __init__(self, config: Config, shapes: Shapes, target: Dimensions) -> None:
        own, traits, sizes = read_layers(config, shapes, target)
        hidden, epsilon = sizes.hidden, own.positive("rms_norm_eps", 1e-6)
        require_fit("hidden size", config.size("target_hidden_size", hidden), target.hidden)
        taps, inputs = _taps(config, target.layers), matrix_shape(shapes, "fc.weight")[1]
        if inputs != len(taps) * target.hidden:
            raise UnsupportedModelError(f"it reads {inputs} values, but the layers {taps} have {target.hidden} each")
        if "d2t" in shapes:
            sizes = dataclasses.replace(sizes, vocabulary=matrix_shape(shapes, "lm_head.weight")[0])
        super().__init__(taps, hidden, sizes)
        self.normed_residual = config.get("norm_before_residual", bool, False)
        self.normed_state = config.get("norm_output", bool, False)
        self.input_norm = Norm(inputs, epsilon) if config.get("norm_before_fc", bool, False) else None
        each_normed = config.get("fc_norm", bool, False)
        self.fc_norm = nn.ModuleList(Norm(target.hidden, epsilon) for _ in taps if each_normed)
        self.fc = Projection(inputs, hidden, "fc.bias" in shapes)
        self.embed_tokens = own_embedding(shapes, hidden, target)
        self.hidden_norm = Norm(hidden, epsilon)
        self.layers = nn.ModuleList(
            Layer(own, sizes, traits, index, hidden if index else 2 * hidden) for index in range(sizes.layers)
        )
        self.norm = Norm(hidden, epsilon)
        self.lm_head = Projection(hidden, sizes.vocabulary) if "lm_head.weight" in shapes else None
        if self.lm_head is None:
            require_fit("hidden size", hidden, target.hidden)
        self.rope = nn.Buffer(rope_table(rope_config(own), sizes.head_dim, sizes.context))

    def read(self, tapped: list[Tensor], live: Tensor) -> Tensor:
        if self.fc_norm:
            tapped = [normalise(x, norm, live) for x, norm in zip(tapped, self.fc_norm, strict=True)]  # type: ignore[arg-type]
        return linear(super().read(tapped, live), self.fc, live=live, norm=self.input_norm)

    def forward(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> Pass:
        first = self.layers[0]
        assert isinstance(first, Layer)
        token = embed(self.embed_tokens or target.parts.embedding, rows.tokens, rows.live)
        normed = normalise(state, self.hidden_norm, rows.live)
        inputs = torch.cat([normalise(token, first.input_layernorm, rows.live), normed], dim=1)
        x, updated = run_layers(self.layers, inputs, normed if self.normed_residual else state, caches, self.rope, rows)
        logits = linear(x, self.lm_head or target.parts.output, live=rows.live_picks, norm=self.norm)
        return Pass(logits, updated, [normalise(x, self.norm, rows.live_picks) if self.normed_state else x])

    def stored_names(self, parameter: str) -> list[str]:
        name = parameter.replace("hidden_norm.", "layers.0.hidden_norm.")
        return [name.replace("layers.0.", "midlayer."), name]
