"""Qwen3: as Qwen2, with norms of queries and keys in place of their biases."""

from foretree.models.qwen2 import DEFAULTS, sliding_layers
from foretree.models.settings import Settings
from foretree.models.transformer import Traits, Transformer


def build(settings: Settings, context: int | None) -> Transformer:
    settings = settings.with_defaults(head_dim=128, **DEFAULTS)
    bias = settings.get("attention_bias", bool, False)
    traits = Traits(qkv_bias=bias, output_bias=bias, head_norms=True, sliding=sliding_layers(settings))
    return Transformer(settings, context, traits)
