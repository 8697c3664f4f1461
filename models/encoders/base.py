"""What all encoders share: their interface, and a layer in which every row sees every other."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Norm, Projection, RelativeBias
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.encoders.operators import full_attention
from foretree.models.operators import linear
from foretree.runtime.bundle.constants import EncoderKind

ACTIVATIONS = {"gelu": "exact_gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "silu": "silu"}


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    heads: int
    head_dim: int
    inner: int
    activation: str
    epsilon: float
    scale: float  # of scores
    has_biases: bool = True  # and layer norms; or else none, and RMS norms

    @classmethod
    def read(cls, config: Config, hidden: str, heads: str, inner: str, activation: str, epsilon: float) -> "LayerShape":
        """From the settings of these names."""
        width, count = config.size(hidden), config.size(heads, most=1024)
        if width % count or width // count > MAX_HEAD_DIM:
            raise UnsupportedModelError(
                f"{heads} ({count}) must divide {hidden} ({width}), into at most {MAX_HEAD_DIM}"
            )
        config.require(activation, *ACTIVATIONS)
        size = width // count
        return cls(
            width, count, size, config.size(inner), ACTIVATIONS[config.get(activation, str)], epsilon, size**-0.5
        )

    def make_norm(self) -> Norm:
        return Norm(self.hidden, self.epsilon, centred=self.has_biases)


class Heads(nn.Module):
    """The weights of an attention sublayer."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.norm, width = shape.make_norm(), shape.heads * shape.head_dim
        self.q_proj, self.k_proj, self.v_proj = (Projection(shape.hidden, width, shape.has_biases) for _ in range(3))
        self.out_proj = Projection(width, shape.hidden, shape.has_biases)

    def qkv(self, x: Tensor, live: Tensor) -> Tensor:
        return linear(x, self.q_proj, self.k_proj, self.v_proj, live=live, norm=self.norm)


class FeedForward(nn.Module):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.norm, self.activation = shape.make_norm(), shape.activation
        self.gate = (
            Projection(shape.hidden, shape.inner, shape.has_biases) if shape.activation.endswith("glu") else None
        )
        self.fc1 = Projection(shape.hidden, shape.inner, shape.has_biases)
        self.fc2 = Projection(shape.inner, shape.hidden, shape.has_biases)

    def forward(self, x: Tensor, live: Tensor) -> Tensor:
        inner = linear(x, *filter(None, [self.gate, self.fc1]), live=live, norm=self.norm, activation=self.activation)
        return linear(inner, self.fc2, live=live, residual=x)


class EncoderLayer(nn.Module):
    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape, self.self_attn, self.mlp = shape, Heads(shape), FeedForward(shape)

    def forward(self, x: Tensor, live: Tensor, positions: Tensor, bias: RelativeBias | None = None) -> Tensor:
        attended = full_attention(
            self.self_attn.qkv(x, live), live, self.shape.heads, self.shape.scale, positions, bias
        )
        return self.mlp.forward(linear(attended, self.self_attn.out_proj, live=live, residual=x), live)


class Frames(NamedTuple):
    """One run of an encoder."""

    inputs: Tensor  # token ids, or a row of features for each step of a sound or patch of a picture
    positions: Tensor  # 0, 1, 2 and so on, for the rows of its layers
    live_inputs: Tensor  # [1], the rows of the inputs that are not padding
    live: Tensor  # [1], the same of the outputs


class Encoder(nn.Module):
    reads: EncoderKind
    input_shape: tuple[int, int] | None = None  # None for token ids
    rows: int  # of its layers; for a text, the most
    frames: int  # of its output; likewise

    def __init__(self, shape: LayerShape, layers: int) -> None:
        super().__init__()
        self.layers, self.norm = nn.ModuleList(EncoderLayer(shape) for _ in range(layers)), shape.make_norm()

    def forward(self, frames: Frames) -> Tensor:
        """[frames, the decoder's hidden size]"""
        raise NotImplementedError
