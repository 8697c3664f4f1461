"""Whisper and Distil-Whisper: two convolutions over a log-mel spectrogram, layer norms and learned positions."""

import torch
from torch import Tensor, nn

from foretree.models.base import Cut, Projection, Rows, renamed
from foretree.models.config import Config
from foretree.models.encoder_decoder import EncoderDecoder
from foretree.models.encoders.base import Encoder, Frames, LayerShape
from foretree.models.encoders.operators import side_by_side
from foretree.models.operators import add_norm, embed, linear, normalise

TAPS, EPSILON = 3, 1e-5
STORED = [
    ("self_attn.norm.", "self_attn_layer_norm."),
    ("cross_attn.norm.", "encoder_attn_layer_norm."),
    ("cross_attn.", "encoder_attn."),
    ("mlp.norm.", "final_layer_norm."),
    ("mlp.", ""),
    ("coder.norm.", "coder.layer_norm."),
]


def _shape_of(config: Config, side: str) -> LayerShape:
    names = "d_model", f"{side}_attention_heads", f"{side}_ffn_dim", "activation_function"
    return LayerShape.read(config, *names, EPSILON)


class SoundEncoder(Encoder):
    """A convolution is a product with each step's neighbours side by side."""

    reads = "sound"

    def __init__(self, config: Config) -> None:
        shape, bins = _shape_of(config, "encoder"), config.size("num_mel_bins", most=1024)
        super().__init__(shape, config.size("encoder_layers", most=1024))
        self.rows = self.frames = config.size("max_source_positions", most=1 << 14)
        self.input_shape = steps, _ = 2 * self.frames, bins
        self.conv1 = Projection(TAPS * bins, shape.hidden, True, exact=True)
        self.conv2 = Projection(TAPS * shape.hidden, shape.hidden, True)
        self.embed_positions = Projection(shape.hidden, self.frames)
        neighbours = (torch.arange(steps)[:, None] + torch.arange(TAPS) - 1) % (steps + 1)
        self.neighbours, self.strided = nn.Buffer(neighbours), nn.Buffer(neighbours[::2].clone())

    def cuts(self) -> dict[str, Cut]:
        return {
            name: Cut(name, (len(weight), weight.shape[1] // TAPS, TAPS), lambda stored: stored.mT.flatten(1))
            for name, weight in [("conv1.weight", self.conv1.weight), ("conv2.weight", self.conv2.weight)]
        }

    def forward(self, frames: Frames) -> Tensor:
        live, places = frames.live, embed(self.embed_positions, frames.positions, frames.live, exact=True)
        x = side_by_side(frames.inputs, self.neighbours)
        x = linear(x, self.conv1, live=frames.live_inputs, activation="exact_gelu")
        x = linear(side_by_side(x, self.strided), self.conv2, live=live, activation="exact_gelu", residual=places)
        for layer in self.layers:
            x = layer(x, live, frames.positions)
        return normalise(x, self.norm, live)


class Whisper(EncoderDecoder):
    def __init__(self, config: Config, context: int | None) -> None:
        config.require("scale_embedding", False)
        shape, layers = _shape_of(config, "decoder"), config.size("decoder_layers", most=1024)
        context = config.context(context, "max_target_positions")
        super().__init__(SoundEncoder(config), shape, layers, config.size("vocab_size"), context)
        self.embed_positions = Projection(shape.hidden, config.size("max_target_positions"))

    @property
    def tables(self) -> list[Projection]:
        return [*super().tables, self.embed_positions]

    def embed(self, rows: Rows) -> Tensor:
        places = embed(self.embed_positions, rows.positions, rows.live, exact=True)
        return add_norm(places, embed(self.embed_tokens, rows.tokens, rows.live), rows.live)

    def stored_names(self, parameter: str) -> list[str]:
        if parameter.endswith(".k_proj.bias"):
            return []  # it has one only because it is multiplied along with the others
        if parameter.startswith("lm_head."):
            return ["proj_out.weight"]
        name = renamed(parameter if parameter.startswith("encoder.") else f"decoder.{parameter}", STORED)
        return [f"model.{name}", name]


def build(config: Config, context: int | None) -> Whisper:
    return Whisper(config.with_defaults(activation_function="gelu", max_target_positions=448), context)
