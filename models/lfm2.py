"""LFM2, LFM2.5 and LFM2-MoE: gated short convolutions in most layers, and attention in the rest."""

import dataclasses

from torch import Tensor

from foretree.models.base import Norm, Projection, Rows
from foretree.models.config import Config
from foretree.models.experts import Routing
from foretree.models.operators import linear
from foretree.models.recurrence import Convolution, Mixer, convolve
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {"max_position_embeddings": 128000, "tie_word_embeddings": True, "rope_theta": 1e6, "norm_eps": 1e-5}
NAMES = (
    (".mixer.", ".conv."),
    (".input_layernorm.", ".operator_norm."),
    ("model.norm.", "model.embedding_norm."),
    (".mlp.", ".feed_forward."),
    (".moe.", ".feed_forward."),
    (".gate_proj.", ".w1."),
    (".up_proj.", ".w3."),
    (".down_proj.", ".w2."),
)
LFM2_NAMES = (
    (".post_attention_layernorm.", ".ffn_norm."),
    (".o_proj.", ".out_proj."),
    (".q_norm.", ".q_layernorm."),
    (".k_norm.", ".k_layernorm."),
)


class ShortConvolution(Mixer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, bias = config.size("hidden_size"), config.get("conv_bias", bool, False)
        self.in_proj, self.out_proj = Projection(hidden, 3 * hidden, bias), Projection(hidden, hidden, bias)
        self.conv = Convolution(config, "conv_L_cache", 3, hidden, bias)
        self.caches = (self.conv.tail,)

    def forward(self, x: Tensor, norm: Norm, caches: list[Tensor], rows: Rows) -> tuple[Tensor, list[Tensor]]:
        projected = linear(x, self.in_proj, live=rows.live, norm=norm)
        mixed, tail = convolve(projected, self.conv, caches[0], rows, gated=True)
        return mixed, [tail]


def with_usual_names(config: Config) -> Config:
    config = config.with_defaults(**DEFAULTS)
    tied = config.get("tie_embedding", bool, config.get("tie_word_embeddings", bool, True))
    return config.with_values(rms_norm_eps=config.positive("norm_eps"), tie_word_embeddings=tied)


def _inner_size(config: Config) -> int:
    size = config.size("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim", bool, True):
        return size
    size = int(2 * size / 3)
    if not config.with_defaults(block_ffn_dim_multiplier=1).has("block_ffn_dim_multiplier"):
        return size
    multiple = config.size("block_multiple_of", 256)
    return -(-int(config.positive("block_ffn_dim_multiplier", 1.0) * size) // multiple) * multiple


def build(config: Config, context: int | None) -> Transformer:
    config = with_usual_names(config).with_defaults(num_key_value_heads=8)
    attending = config.get("full_attn_idxs", list) if config.has("full_attn_idxs") else None
    meanings = {"full_attention": False, "conv": True}
    recurrent = config.for_each_layer("layer_types", meanings, lambda at: attending is not None and at not in attending)
    traits = Traits(head_norms=True, recurrent=recurrent, mixer=ShortConvolution, stored_as=NAMES + LFM2_NAMES)
    if config.values.get("model_type") != "lfm2_moe":
        return Transformer(config.with_values(intermediate_size=_inner_size(config)), context, traits)
    routing = Routing(
        *Routing.sizes(config, 32, 4, "moe_intermediate_size"),
        renormalises=config.get("norm_topk_prob", bool, True),
        sigmoid=True,
        biased=config.get("use_expert_bias", bool, True),
        scale=config.positive("routed_scaling_factor", 1.0),
    )
    sparse = [layer >= config.get("num_dense_layers", int, 2) for layer in range(len(recurrent))]
    return Transformer(config, context, dataclasses.replace(traits, routing=routing, sparse=sparse))
