"""Mistral and Ministral: Llama, with a sliding window in every layer, in some, or in none."""

from foretree.models.config import Config
from foretree.models.transformer import Traits, Transformer


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    sliding = config.sliding_layers(lambda _: True)
    return Transformer(config, context, Traits(sliding=sliding if config.has("sliding_window") else ()))
