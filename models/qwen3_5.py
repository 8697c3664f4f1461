"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

from torch import Tensor

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Norm, Projection, Rows, placeholder
from foretree.models.caches import State
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.operators import gate, linear
from foretree.models.recurrence import Convolution, Mixer, convolve, recur
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}


class GatedDeltaNet(Mixer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden = config.size("hidden_size")
        key_heads, heads = config.size("linear_num_key_heads", 16), config.size("linear_num_value_heads", 32, most=1024)
        key_size, value_size = (config.size(f"linear_{own}_head_dim", 128, MAX_HEAD_DIM) for own in ("key", "value"))
        if heads % key_heads:
            raise UnsupportedModelError(f"linear_num_key_heads ({key_heads}) must divide the value heads ({heads})")
        self.channels, inner = 2 * key_heads * key_size + heads * value_size, heads * value_size
        self.in_proj_qkv, self.in_proj_z = Projection(hidden, self.channels), Projection(hidden, inner)
        self.in_proj_a, self.in_proj_b = (Projection(hidden, heads, exact=True) for _ in range(2))
        self.conv1d = Convolution(config, "linear_conv_kernel_dim", 4, self.channels, bias=False)
        self.A_log, self.dt_bias = placeholder(heads), placeholder(heads)
        self.norm = Norm(value_size, config.positive("rms_norm_eps", 1e-6))
        self.out_proj = Projection(inner, hidden)
        self.caches = self.conv1d.tail, State(heads, key_size, value_size)

    def forward(self, x: Tensor, norm: Norm, caches: list[Tensor], rows: Rows) -> tuple[Tensor, list[Tensor]]:
        projected = linear(x, self.in_proj_qkv, self.in_proj_z, live=rows.live, norm=norm)
        gates = linear(x, self.in_proj_a, self.in_proj_b, live=rows.live, norm=norm)
        qkv, tail = convolve(projected, self.conv1d, caches[0], rows, gated=False)
        mixed, state = recur(qkv, gates, caches[1], rows, self.A_log, self.dt_bias, skip=None)
        return gate(mixed, projected, rows.live, "silu", first=self.channels, norm=self.norm), [tail, state]


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(**DEFAULTS)
    interval, bias = config.size("full_attention_interval", 4), config.get("attention_bias", bool, False)
    meanings = {"full_attention": False, "linear_attention": True}
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        norm_offset=1.0,
        attention_gate="among the queries",
        partial_rotation=True,  # for text, the three positions of its multimodal rotation are the same
        recurrent=config.for_each_layer("layer_types", meanings, lambda layer: (layer + 1) % interval != 0),
        mixer=GatedDeltaNet,
        stored_as=((".mixer.", ".linear_attn."),),
    )
    return Transformer(config, context, traits)
