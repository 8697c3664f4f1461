"""Qwen3-MoE: Qwen3, with experts in place of its MLPs."""

from foretree.models.config import Config
from foretree.models.experts import Routing
from foretree.models.transformer import Traits, Transformer


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096)
    bias, layers = config.get("attention_bias", bool, False), config.size("num_hidden_layers", most=1024)
    dense, step = config.get("mlp_only_layers", list, []), config.size("decoder_sparse_step", 1)
    sizes = Routing.sizes(config, 128, 8, "moe_intermediate_size")
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        sliding=[config.get("use_sliding_window", bool, False) and config.has("sliding_window")] * layers,
        routing=Routing(*sizes, renormalises=config.get("norm_topk_prob", bool, False)),
        sparse=[layer not in dense and (layer + 1) % step == 0 for layer in range(layers)],
        stored_as=((".moe.", ".mlp."),),
    )
    return Transformer(config, context, traits)
