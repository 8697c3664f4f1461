"""Qwen3: as Qwen2, with norms of queries and keys in place of their biases."""

from foretree.models.config import Config
from foretree.models.qwen2 import DEFAULTS, sliding_layers
from foretree.models.transformer import Traits, Transformer


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(head_dim=128, **DEFAULTS)
    bias = config.get("attention_bias", bool, False)
    traits = Traits(qkv_bias=bias, output_bias=bias, head_norms=True, sliding=sliding_layers(config))
    return Transformer(config, context, traits)
