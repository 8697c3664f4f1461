"""LFM3: as LFM2, with longer convolutions, windows, a gate for each head, and norms around each sublayer."""

from foretree.models.config import Config
from foretree.models.lfm2 import NAMES, ShortConvolution, with_usual_names
from foretree.models.rope import rope_of_layer_type
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {"conv_L_cache": 7, "head_dim": 128, "num_key_value_heads": 4, "sliding_window": 256}
ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
GATE_NAMES = ((".g_proj.", ".gate_proj.", ".g_proj."),)
SANDWICH_NAMES = (
    (".post_attention_layernorm.", ".post_operator_norm."),
    (".pre_feedforward_layernorm.", ".ffn_norm."),
    (".post_feedforward_layernorm.", ".post_ffn_norm."),
)


def build(config: Config, context: int | None) -> Transformer:
    config = with_usual_names(config).with_defaults(**DEFAULTS)
    types = config.layer_types(
        ["conv", "full_attention", "sliding_attention"],
        lambda at: "full_attention" if at % 4 == 2 else "sliding_attention" if at and at % 4 == 0 else "conv",
    )
    bias, sandwich = config.get("attention_bias", bool, False), config.get("use_sandwich_norm", bool, True)
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        output_norms=sandwich,
        attention_gate="for each head" if config.get("use_attention_gate", bool, True) else None,
        sliding=[own == "sliding_attention" for own in types],
        recurrent=[own == "conv" for own in types],
        mixer=ShortConvolution,
        rope=rope_of_layer_type(config, "full_attention", ROPES),
        sliding_rope=rope_of_layer_type(config, "sliding_attention", ROPES),
        stored_as=NAMES
        + GATE_NAMES
        + (SANDWICH_NAMES if sandwich else ((".post_attention_layernorm.", ".ffn_norm."),)),
    )
    return Transformer(config, context, traits)
