"""Phi-3, Phi-3.5 and Phi-4: fused projections, and LongRoPE within its original context."""

from foretree.models.config import Config, UnsupportedModelError
from foretree.models.rope import rope_config
from foretree.models.transformer import Traits, Transformer
from foretree.runtime.bundle.constants import DEFAULT_CONTEXT


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope, original = rope_config(config), config.size("original_max_position_embeddings")
    if rope.get("rope_type", str, "default") in ("longrope", "su", "yarn"):  # three names for one thing
        # Past that length every earlier key is rotated anew, so a token would depend on when it was read.
        context = min(context or DEFAULT_CONTEXT, original)
        rope = Config({**rope.values, "rope_type": "longrope", "original_max_position_embeddings": original})
    elif rope.get("rope_type", str, "default") != "default":
        raise UnsupportedModelError(f"RoPE scaling {rope.values['rope_type']!r} is not supported for Phi-3")
    sliding = [config.has("sliding_window")] * config.size("num_hidden_layers", most=1024)
    traits = Traits(fused_attention=True, fused_mlp=True, sliding=sliding, partial_rotation=True, rope=rope)
    return Transformer(config, context, traits)
