"""Qwen2 and Qwen2.5: biases on queries, keys and values, and optionally a window in the upper layers."""

from foretree.models.config import Config
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def sliding_layers(config: Config) -> list[bool]:
    slides = config.get("use_sliding_window", bool, False) and config.has("sliding_window")
    layers = config.sliding_layers(lambda layer: layer >= config.get("max_window_layers", int, 28))
    return layers if slides else []


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(**DEFAULTS)
    return Transformer(config, context, Traits(qkv_bias=True, sliding=sliding_layers(config)))
