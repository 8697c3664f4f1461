"""Mistral: Llama, with one sliding window in every layer or none."""

from foretree.models.settings import Settings
from foretree.models.transformer import Traits, Transformer


def build(settings: Settings, context: int | None) -> Transformer:
    settings = settings.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    sliding = settings.sliding_layers(lambda _: True)  # with layer_types, transformers too reads it as Ministral
    return Transformer(settings, context, Traits(sliding=sliding if settings.has("sliding_window") else ()))
