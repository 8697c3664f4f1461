"""SmolLM3: Llama, with no rotation in some layers."""

from foretree.models.settings import Settings
from foretree.models.transformer import Traits, Transformer


def build(settings: Settings, context: int | None) -> Transformer:
    settings = settings.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
    )
    interval = settings.size("no_rope_layer_interval", 4)
    unrotated = settings.for_each_layer(
        "no_rope_layers", {0: True, 1: False}, lambda layer: (layer + 1) % interval == 0
    )
    slides = settings.get("use_sliding_window", bool, False) and settings.has("sliding_window")
    bias = settings.get("attention_bias", bool, False)
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=settings.get("mlp_bias", bool, False),
        unrotated=unrotated,
        sliding=settings.sliding_layers(lambda layer: slides and unrotated[layer]),
    )
    return Transformer(settings, context, traits)
