"""The decoder that T5 and Whisper share: each layer also attends to an encoder's output."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from foretree.models.base import Dimensions, Projection, RelativeBias, Rows
from foretree.models.caches import Cross, KeysAndValues
from foretree.models.causal import Block, CausalModel, Parts, Positions
from foretree.models.encoders.base import Encoder, FeedForward, Heads, LayerShape
from foretree.models.encoders.operators import cross_attention, store_cross
from foretree.models.operators import attention, linear


class Layer(Block):
    def __init__(self, shape: LayerShape, sizes: Dimensions) -> None:
        super().__init__()
        self.sizes, self.scale = sizes, shape.scale
        self.self_attn, self.cross_attn, self.mlp = Heads(shape), Heads(shape), FeedForward(shape)

    def mix(
        self, x: Tensor, caches: list[Tensor], positions: Positions, rows: Rows, narrow: bool
    ) -> tuple[Tensor, list[Tensor]]:
        cache, cross, own, other = caches.pop(0), caches.pop(0), self.self_attn, self.cross_attn
        qkv = own.qkv(x, rows.live)
        attended, cache = attention(qkv, cache, None, rows, self.sizes, scale=self.scale, bias=positions.bias)
        x = linear(attended, own.out_proj, live=rows.live, residual=x)
        attended = cross_attention(linear(x, other.q_proj, live=rows.live, norm=other.norm), cross, rows, self.scale)
        picks, live = (rows.picks, rows.live_picks) if narrow else (None, rows.live)
        return linear(attended, other.out_proj, live=live, picks=picks, residual=x), [cache]

    def feed_forward(self, x: Tensor, live: Tensor) -> Tensor:
        return self.mlp.forward(x, live)


class EncoderDecoder(CausalModel):
    has_only_sublayers = False
    start_token = 0  # of the output, after a text

    def __init__(
        self,
        encoder: Encoder,
        shape: LayerShape,
        layers: int,
        vocabulary: int,
        context: int,
        bias: RelativeBias | None = None,
    ) -> None:
        super().__init__()
        heads, size = shape.heads, shape.head_dim
        caches = KeysAndValues(heads, size), Cross(heads, size, encoder.frames)
        self.dimensions = Dimensions(
            vocabulary, context, shape.hidden, layers, heads, heads, size, 0, (caches,) * layers
        )
        self.encoder, self.relative_bias = encoder, bias
        self.embed_tokens, self.lm_head = Projection(shape.hidden, vocabulary), None
        self.layers = nn.ModuleList(Layer(shape, self.dimensions) for _ in range(layers))
        self.norm = shape.make_norm()

    @property
    def parts(self) -> Parts:
        return Parts(self.embed_tokens, self._layers, self.norm, self.lm_head or self.embed_tokens)

    @property
    def cross_projections(self) -> list[tuple[Projection, Projection]]:
        """Each layer's, for keys and for values."""
        return [(layer.cross_attn.k_proj, layer.cross_attn.v_proj) for layer in self._layers]

    def store_cross(self, encoded: Tensor, caches: list[Tensor], live: Tensor) -> list[Tensor]:
        """Writes one sequence's cross-attention caches, from an encoder's output."""
        own = zip(self.cross_projections, caches, strict=True)
        return [store_cross(linear(encoded, *parts, live=live), cache, live) for parts, cache in own]

    @property
    def _layers(self) -> Sequence[Layer]:
        return cast(Sequence[Layer], self.layers)
