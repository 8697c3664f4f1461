"""Llama 2 and 3, SmolLM 1 and 2, TinyLlama."""

from foretree.models.settings import Settings
from foretree.models.transformer import Traits, Transformer


def build(settings: Settings, context: int | None) -> Transformer:
    bias = settings.get("attention_bias", bool, False)
    return Transformer(
        settings, context, Traits(qkv_bias=bias, output_bias=bias, mlp_bias=settings.get("mlp_bias", bool, False))
    )
