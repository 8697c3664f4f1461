"""SmolVLM and Idefics3: a Llama, some of whose embeddings come from a SigLIP encoder of a picture's tiles."""

import torch
from torch import Tensor, nn

from foretree.models import llama
from foretree.models.base import Cut, Projection, Rows, renamed
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.encoders.base import Encoder, Frames, LayerShape
from foretree.models.encoders.operators import side_by_side
from foretree.models.operators import embed, linear, normalise
from foretree.models.transformer import Transformer

CHANNELS = 3
VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
}
STORED = [
    ("model.", "model.text_model."),
    ("encoder.connector.", "model.connector.modality_projection.proj."),
    ("encoder.patches.", "model.vision_model.embeddings.patch_embedding."),
    ("encoder.embed_positions.", "model.vision_model.embeddings.position_embedding."),
    ("encoder.norm.", "model.vision_model.post_layernorm."),
    ("encoder.layers.", "model.vision_model.encoder.layers."),
    ("self_attn.norm.", "layer_norm1."),
    ("mlp.norm.", "layer_norm2."),
]


class PictureEncoder(Encoder):
    """Its output has a row for each square of `factor` by `factor` patches (a pixel shuffle)."""

    reads = "pictures"

    def __init__(self, config: Config, factor: int, outputs: int) -> None:
        config.require("num_channels", CHANNELS)
        names = "hidden_size", "num_attention_heads", "intermediate_size", "hidden_act"
        shape = LayerShape.read(config, *names, config.positive("layer_norm_eps", 1e-6))
        super().__init__(shape, config.size("num_hidden_layers", most=1024))
        self.patch = config.size("patch_size", most=256)
        side = config.size("image_size", most=4096) // self.patch
        if not 1 <= side <= 128 or side % factor:
            raise UnsupportedModelError(f"scale_factor ({factor}) must divide a tile's side of {side} patches, to 128")
        self.rows, self.frames = side**2, (side // factor) ** 2
        self.input_shape = self.rows, CHANNELS * self.patch**2
        self.patches = Projection(self.input_shape[1], shape.hidden, True, exact=True)
        self.embed_positions = Projection(shape.hidden, self.rows)
        self.connector = Projection(shape.hidden * factor**2, outputs)
        squares = torch.arange(self.rows).view(side // factor, factor, side // factor, factor).transpose(1, 2)
        self.squares = nn.Buffer(squares.reshape(self.frames, -1))

    def cuts(self) -> dict[str, Cut]:
        shape = len(self.patches.weight), CHANNELS, self.patch, self.patch
        return {"patches.weight": Cut("patches.weight", shape, lambda stored: stored.flatten(1))}

    def forward(self, frames: Frames) -> Tensor:
        live = frames.live_inputs
        places = embed(self.embed_positions, frames.positions, live, exact=True)
        x = linear(frames.inputs, self.patches, live=live, residual=places)
        for layer in self.layers:
            x = layer(x, live, frames.positions)
        return linear(side_by_side(normalise(x, self.norm, live), self.squares), self.connector, live=frames.live)


class SmolVlm(Transformer):
    harmless = rf"{Transformer.harmless}|^model\.(vision_model|connector)\."  # to a draft

    def embed(self, rows: Rows) -> Tensor:
        own = super().embed(rows)
        if rows.embedded is None or rows.embeddings is None:  # as a draft, it reads only text
            return own
        return torch.where(rows.embedded.unsqueeze(1), rows.embeddings, own)

    def stored_names(self, parameter: str) -> list[str]:
        return [renamed(parameter, STORED)]


def build(config: Config, context: int | None) -> SmolVlm:
    text = Config(config.get("text_config", dict)).with_values(tie_word_embeddings=True)  # unless the tensors differ
    text.require("model_type", "llama")
    model = SmolVlm(text, context, llama.traits_of(text))
    vision = Config(config.get("vision_config", dict)).with_defaults(**VISION_DEFAULTS)
    model.encoder = PictureEncoder(vision, config.size("scale_factor", 2), model.dimensions.hidden)
    return model
