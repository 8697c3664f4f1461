"""T5, T5 1.1 and Flan-T5: RMS norms, no biases, unscaled scores, and a learned bias for each bucket of distances."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import RelativeBias, Rows, renamed
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.encoder_decoder import EncoderDecoder
from foretree.models.encoders.base import Encoder, Frames, LayerShape
from foretree.models.operators import embed, normalise

# Positions are relative, so a checkpoint sets no limit. Flan-T5 was tuned on sources of up to 2,048 tokens.
DEFAULT_CONTEXT, MAX_CONTEXT = 2048, 16384
ACTIVATIONS = {"relu": "relu", "gelu": "exact_gelu", "gated-gelu": "geglu", "gated-silu": "swiglu"}
STORED = [
    ("relative_bias.", "block.0.layer.0.SelfAttention.relative_attention_bias."),
    ("layers.", "block."),
    ("self_attn.norm.", "layer.0.layer_norm."),
    ("self_attn.", "layer.0.SelfAttention."),
    ("cross_attn.norm.", "layer.1.layer_norm."),
    ("cross_attn.", "layer.1.EncDecAttention."),
    ("mlp.norm.", "layer.LAST.layer_norm."),
    ("mlp.", "layer.LAST.DenseReluDense."),
    ("out_proj.", "o."),
    ("_proj.", "."),
    ("gate.", "wi_0."),
    ("fc2.", "wo."),
    ("coder.norm.", "coder.final_layer_norm."),
]


def relative_bias(config: Config, heads: int, both_ways: bool) -> RelativeBias:
    """Half of a direction's buckets hold one distance each, and the others grow by equal factors."""
    total = config.size("relative_attention_num_buckets", 32, most=1024)
    reach, count = config.size("relative_attention_max_distance", 128, most=MAX_CONTEXT), total // (1 + both_ways)
    if not 1 <= (exact := count // 2) < reach:
        raise UnsupportedModelError(f"{total} buckets do not fit a relative_attention_max_distance of {reach}")
    distances = torch.arange(-reach, reach + 1)
    apart = distances.abs() if both_ways else (-distances).clamp(min=0)
    far = exact + (torch.log(apart.clamp(min=1) / exact) / math.log(reach / exact) * (count - exact)).long()
    buckets = apart.where(apart < exact, far.clamp(max=count - 1)) + (distances > 0) * count * both_ways
    return RelativeBias(buckets, total, heads)


class TextEncoder(Encoder):
    reads = "text"
    embed: Callable[[Tensor, Tensor], Tensor]  # with the decoder's table

    def __init__(self, config: Config, shape: LayerShape, context: int) -> None:
        super().__init__(shape, config.size("num_layers", most=1024))
        self.rows = self.frames = context
        self.relative_bias = relative_bias(config, shape.heads, both_ways=True)

    def forward(self, frames: Frames) -> Tensor:
        x = self.embed(frames.inputs, frames.live)
        for layer in self.layers:
            x = layer(x, frames.live, frames.positions, self.relative_bias)
        return normalise(x, self.norm, frames.live)


class T5(EncoderDecoder):
    harmless = r"EncDecAttention\.relative_attention_bias\.|^encoder\.embed_tokens\."

    def __init__(self, config: Config, context: int) -> None:
        config.require("feed_forward_proj", *ACTIVATIONS)
        shape = LayerShape(
            hidden=config.size("d_model"),
            heads=config.size("num_heads", most=1024),
            head_dim=config.size("d_kv", most=MAX_HEAD_DIM),
            inner=config.size("d_ff"),
            activation=ACTIVATIONS[config.get("feed_forward_proj", str, "relu")],
            epsilon=config.positive("layer_norm_epsilon", 1e-6),
            scale=1.0,
            has_biases=False,
        )
        layers, vocabulary = (
            config.size("num_decoder_layers", config.size("num_layers"), 1024),
            config.size("vocab_size"),
        )
        bias = relative_bias(config, shape.heads, both_ways=False)
        super().__init__(encoder := TextEncoder(config, shape, context), shape, layers, vocabulary, context, bias)
        encoder.embed = functools.partial(embed, self.embed_tokens)
        self.start_token = config.get("decoder_start_token_id", int, config.get("pad_token_id", int, 0))
        if not 0 <= self.start_token < vocabulary:
            raise UnsupportedModelError(f"decoder_start_token_id, {self.start_token}, is no token")
        self._is_gated = shape.activation.endswith("glu")
        # transformers 5 always says that it is tied, and has a setting of its own for the scale that went with that.
        if config.get("scale_decoder_outputs", bool, config.get("tie_word_embeddings", bool, True)):
            self.embed_tokens.scale = shape.hidden**-0.5

    def embed(self, rows: Rows) -> Tensor:
        return embed(self.embed_tokens, rows.tokens, rows.live)

    def stored_names(self, parameter: str) -> list[str]:
        if parameter.startswith("lm_head."):
            return [parameter]
        in_encoder = parameter.startswith("encoder.")
        name = renamed(parameter if in_encoder else f"decoder.{parameter}", STORED)
        name = renamed(name, [("LAST", "1" if in_encoder else "2"), ("fc1.", "wi_1." if self._is_gated else "wi.")])
        return ["shared.weight", name] if ".embed_tokens." in name else [name]


def build(config: Config, context: int | None) -> T5:
    return T5(config, min(context or DEFAULT_CONTEXT, MAX_CONTEXT))
