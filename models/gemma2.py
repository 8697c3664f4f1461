"""Gemma 2: norms around each sublayer, a window in every other layer, and soft caps."""

from foretree.models.config import Config
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {
    "max_position_embeddings": 8192,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma_traits(config: Config, period: int) -> Traits:
    """One layer in every `period` has no window."""
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.require("use_bidirectional_attention", False)
    bias = config.get("attention_bias", bool, False)
    score_cap, logit_cap = (
        config.positive(name) if config.has(name) else 0.0
        for name in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    return Traits(
        qkv_bias=bias,
        output_bias=bias,
        activation="geglu",
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=config.size("hidden_size") ** 0.5,
        score_scale=config.positive("query_pre_attn_scalar") ** -0.5,
        score_cap=score_cap,
        logit_cap=logit_cap,
        sliding=config.sliding_layers(lambda layer: (layer + 1) % period != 0),
    )


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0, **DEFAULTS)
    return Transformer(config, context, gemma_traits(config, period=2))
