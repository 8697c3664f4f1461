"""The decoder that most families share, with Llama's tensor names. A family states how it differs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Dimensions, Norm, Projection, Rows
from foretree.models.causal import Block, CausalModel, Parts
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.operators import add_norm, attention, embed, linear
from foretree.models.rope import rope_config, rope_table


@dataclass(frozen=True)
class Traits:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused: bool = False  # qkv_proj and gate_up_proj
    activation: str = "swiglu"
    head_norms: bool = False  # of queries and keys
    output_norms: bool = False  # of what attention and the MLP add to the residual stream
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_scale: float | None = None
    score_cap: float = 0.0
    logit_cap: float = 0.0
    sliding: Sequence[bool] = ()  # by layer
    unrotated: Sequence[bool] = ()  # by layer
    partial_rotation: bool = False  # whether the family heeds partial_rotary_factor
    rope: Config | None = None
    sliding_rope: Config | None = None


class Attention(nn.Module):
    def __init__(self, inputs: int, sizes: Dimensions, traits: Traits, epsilon: float) -> None:
        super().__init__()
        queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        widths = (
            {"qkv_proj": queries + 2 * keys} if traits.fused else {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        )
        self.inputs = list(widths)
        for name, width in widths.items():
            self.add_module(name, Projection(inputs, width, traits.qkv_bias))
        self.o_proj = Projection(queries, sizes.hidden, traits.output_bias)
        if traits.head_norms:
            self.q_norm, self.k_norm = (Norm(sizes.head_dim, epsilon, traits.norm_offset) for _ in range(2))


class Mlp(nn.Module):
    def __init__(self, hidden: int, inner: int, traits: Traits) -> None:
        super().__init__()
        widths = {"gate_up_proj": 2 * inner} if traits.fused else {"gate_proj": inner, "up_proj": inner}
        self.inputs = list(widths)
        for name, width in widths.items():
            self.add_module(name, Projection(hidden, width, traits.mlp_bias))
        self.down_proj = Projection(inner, hidden, traits.mlp_bias)


def _inputs_of(block: Attention | Mlp) -> list[Projection]:
    return [getattr(block, name) for name in block.inputs]


class Layer(Block):
    def __init__(self, config: Config, sizes: Dimensions, traits: Traits, index: int, inputs: int = 0) -> None:
        """`inputs` is the width of attention's input, if not that of the stream."""
        super().__init__()
        hidden, epsilon = config.size("hidden_size"), config.positive("rms_norm_eps", 1e-6)
        self.sizes, self.traits = sizes, traits
        self.sliding = bool(traits.sliding and traits.sliding[index])
        self.rotated = not (traits.unrotated and traits.unrotated[index])
        self.input_layernorm = Norm(hidden, epsilon, traits.norm_offset)
        self.self_attn = Attention(inputs or hidden, sizes, traits, epsilon)
        self.post_attention_layernorm = Norm(hidden, epsilon, traits.norm_offset)
        self.mlp = Mlp(hidden, config.size("intermediate_size"), traits)
        if traits.output_norms:
            self.pre_feedforward_layernorm = Norm(hidden, epsilon, traits.norm_offset)
            self.post_feedforward_layernorm = Norm(hidden, epsilon, traits.norm_offset)

    def attend(self, x: Tensor, cache: Tensor, rope: Tensor | None, rows: Rows, narrow: bool) -> tuple[Tensor, Tensor]:
        return self.attend_to(x, self.input_layernorm, x, cache, rope, rows, narrow)

    def attend_to(
        self, inputs: Tensor, norm: Norm | None, x: Tensor, cache: Tensor, rope: Tensor | None, rows: Rows, narrow: bool
    ) -> tuple[Tensor, Tensor]:
        """As `attend`, with queries, keys and values made from norm(inputs)."""
        heads, traits = self.self_attn, self.traits
        attended, cache = attention(
            linear(inputs, *_inputs_of(heads), live=rows.live, norm=norm),
            cache,
            rope if self.rotated else None,
            rows,
            self.sizes,
            scale=traits.score_scale or self.sizes.head_dim**-0.5,
            window=self.sizes.window if self.sliding else 0,
            cap=traits.score_cap,
            norms=(heads.q_norm, heads.k_norm) if traits.head_norms else None,
        )
        picks, live = (rows.picks, rows.live_picks) if narrow else (None, rows.live)
        if not traits.output_norms:
            return linear(attended, heads.o_proj, live=live, picks=picks, residual=x), cache
        output = linear(attended, heads.o_proj, live=live, picks=picks)
        return add_norm(x, output, live, self.post_attention_layernorm, picks), cache

    def feed_forward(self, x: Tensor, live: Tensor) -> Tensor:
        mlp, traits = self.mlp, self.traits
        norm = self.pre_feedforward_layernorm if traits.output_norms else self.post_attention_layernorm
        inner = linear(x, *_inputs_of(mlp), live=live, norm=norm, activation=traits.activation)
        if not traits.output_norms:
            return linear(inner, mlp.down_proj, live=live, residual=x)
        return add_norm(x, linear(inner, mlp.down_proj, live=live), live, self.post_feedforward_layernorm)


class Body(nn.Module):
    def __init__(self, config: Config, sizes: Dimensions, traits: Traits) -> None:
        super().__init__()
        hidden = config.size("hidden_size")
        self.embed_tokens = Projection(hidden, sizes.vocabulary)
        self.layers = nn.ModuleList(Layer(config, sizes, traits, index) for index in range(sizes.layers))
        self.norm = Norm(hidden, config.positive("rms_norm_eps", 1e-6), traits.norm_offset)


def read_dimensions(config: Config, context: int, traits: Traits) -> Dimensions:
    if traits.activation == "swiglu":
        config.require("hidden_act", "silu", "swish")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", most=1024)
    window = config.size("sliding_window") if any(traits.sliding) else 0
    sizes = Dimensions(
        vocabulary=config.size("vocab_size"),
        context=context,
        hidden=hidden,
        layers=config.size("num_hidden_layers", most=1024),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", hidden // heads, most=MAX_HEAD_DIM),
        window=window if window < context else 0,
    )
    if heads % sizes.kv_heads:
        raise UnsupportedModelError(f"num_key_value_heads ({sizes.kv_heads}) must divide the heads ({heads})")
    return sizes


class Transformer(CausalModel):
    def __init__(self, config: Config, context: int | None, traits: Traits) -> None:
        super().__init__()
        context = config.context(context)
        self.traits = traits
        self.dimensions = sizes = read_dimensions(config, context, traits)
        self.model = Body(config, sizes, traits)
        tied = config.get("tie_word_embeddings", bool, False)
        self.lm_head = None if tied else Projection(sizes.hidden, sizes.vocabulary)
        rope = traits.rope or rope_config(config)
        if not traits.partial_rotation:
            rope.require("partial_rotary_factor", 1)
        self.rope = nn.Buffer(rope_table(rope, sizes.head_dim, context))
        if traits.sliding_rope:
            self.sliding_rope = nn.Buffer(rope_table(traits.sliding_rope, sizes.head_dim, context))

    @property
    def parts(self) -> Parts:
        body, layers = self.model, cast(Sequence[Layer], self.model.layers)
        return Parts(body.embed_tokens, layers, body.norm, self.lm_head or body.embed_tokens, self.traits.logit_cap)

    def embed(self, rows: Rows) -> Tensor:
        return embed(self.model.embed_tokens, rows.tokens, rows.live, self.traits.embedding_scale)

    def rope_of(self, layer: int) -> Tensor:
        return self.sliding_rope if self.traits.sliding_rope and self.traits.sliding[layer] else self.rope
