"""Qwen2 and Qwen2.5: biases on queries, keys and values, and optionally a window in the upper layers."""

from foretree.models.settings import Settings
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def sliding_layers(settings: Settings) -> list[bool]:
    slides = settings.get("use_sliding_window", bool, False) and settings.has("sliding_window")
    layers = settings.sliding_layers(lambda layer: layer >= settings.get("max_window_layers", int, 28))
    return layers if slides else []


def build(settings: Settings, context: int | None) -> Transformer:
    settings = settings.with_defaults(**DEFAULTS)
    return Transformer(settings, context, Traits(qkv_bias=True, sliding=sliding_layers(settings)))
