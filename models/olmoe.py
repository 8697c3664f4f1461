"""OLMoE: experts in every layer, and norms of queries and keys that span all heads."""

from foretree.models.config import Config
from foretree.models.experts import Routing
from foretree.models.transformer import Traits, Transformer


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    config.require("clip_qkv")
    bias, sizes = config.get("attention_bias", bool, False), Routing.sizes(config, 64, 8, "intermediate_size")
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        norms_all_heads=True,
        routing=Routing(*sizes, renormalises=config.get("norm_topk_prob", bool, False)),
        sparse=[True] * config.size("num_hidden_layers", most=1024),
        stored_as=((".moe.", ".mlp."),),
    )
    return Transformer(config, context, traits)
