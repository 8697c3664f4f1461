"""SmolLM3: Llama, with no rotation in some layers."""

from foretree.models.config import Config
from foretree.models.transformer import Traits, Transformer


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
    )
    interval = config.size("no_rope_layer_interval", 4)
    unrotated = config.for_each_layer("no_rope_layers", {0: True, 1: False}, lambda layer: (layer + 1) % interval == 0)
    slides = config.get("use_sliding_window", bool, False) and config.has("sliding_window")
    bias = config.get("attention_bias", bool, False)
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.get("mlp_bias", bool, False),
        unrotated=unrotated,
        sliding=config.sliding_layers(lambda layer: slides and unrotated[layer]),
    )
    return Transformer(config, context, traits)
