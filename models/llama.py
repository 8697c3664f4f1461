"""Llama 2 and 3, SmolLM 1 and 2, TinyLlama."""

from foretree.models.config import Config
from foretree.models.transformer import Traits, Transformer


def traits_of(config: Config) -> Traits:
    bias = config.get("attention_bias", bool, False)
    return Traits(qkv_bias=bias, output_bias=bias, mlp_bias=config.get("mlp_bias", bool, False))


def build(config: Config, context: int | None) -> Transformer:
    return Transformer(config, context, traits_of(config))
