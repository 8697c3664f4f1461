"""The decoder that most families share, with Llama's tensor names. A family states how it differs."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from torch import Tensor, nn

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Cut, Dimensions, Norm, Projection, Rows
from foretree.models.caches import Cache, KeysAndValues
from foretree.models.causal import Block, CausalModel, Parts, Positions
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.experts import Mixture, Routing
from foretree.models.operators import add_norm, attention, embed, gate, linear
from foretree.models.recurrence import Mixer
from foretree.models.rope import rope_config, rope_table

OTHER_SENSES = r"(^|\.)(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."


@dataclass(frozen=True)
class Traits:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused_attention: bool = False  # qkv_proj
    fused_mlp: bool = False  # gate_up_proj
    activation: str = "swiglu"
    head_norms: bool = False  # of queries and keys
    norms_all_heads: bool = False  # whether those span all heads
    norms_values: bool = False  # with no gain
    attention_gate: Literal["for each head", "among the queries"] | None = None  # a sigmoid, on attention's result
    output_norms: bool = False  # of what attention and the MLP add to the residual stream
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each sublayer adds
    logit_scale: float = 1.0
    score_scale: float | None = None
    score_cap: float = 0.0
    logit_cap: float = 0.0
    sliding: Sequence[bool] = ()  # by layer
    unrotated: Sequence[bool] = ()  # by layer
    partial_rotation: bool = False  # whether the family heeds partial_rotary_factor
    rope: Config | None = None
    sliding_rope: Config | None = None
    recurrent: Sequence[bool] = ()  # by layer: whether it has the mixer in place of attention
    mixer: Callable[[Config], Mixer] | None = None
    sparse: Sequence[bool] = ()  # by layer: whether it has experts
    routing: Routing | None = None
    stored_as: Sequence[Sequence[str]] = ()  # each a piece of our names, and then what checkpoints may have instead


class Attention(nn.Module):
    def __init__(self, inputs: int, sizes: Dimensions, traits: Traits, epsilon: float) -> None:
        super().__init__()
        queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        widths = {"qkv_proj": queries + 2 * keys} if traits.fused_attention else widths
        if traits.attention_gate:
            widths["g_proj"] = sizes.heads if traits.attention_gate == "for each head" else queries
        self.inputs, self.sizes, self.traits = list(widths), sizes, traits
        for name, width in widths.items():
            self.add_module(name, Projection(inputs, width, traits.qkv_bias))
        self.o_proj = Projection(queries, sizes.hidden, traits.output_bias, traits.residual_scale)
        if traits.head_norms:
            spans = (queries, keys) if traits.norms_all_heads else (sizes.head_dim, sizes.head_dim)
            self.q_norm, self.k_norm = (Norm(span, epsilon, traits.norm_offset) for span in spans)

    def cuts(self) -> dict[str, Cut]:
        """Each head has its queries, and then its gates."""
        if self.traits.attention_gate != "among the queries":
            return {}
        heads, size = self.sizes.heads, self.sizes.head_dim

        def half(index: int) -> Callable[[Tensor], Tensor]:
            return lambda stored: stored.unflatten(0, (heads, 2, size))[:, index].flatten(0, 1)

        return {
            f"{name}.{kind}": Cut(f"q_proj.{kind}", (2 * heads * size, *own.shape[1:]), half(index))
            for index, name in enumerate(["q_proj", "g_proj"])
            for kind, own in self.get_submodule(name).named_parameters()
        }


class Mlp(nn.Module):
    def __init__(self, hidden: int, inner: int, traits: Traits) -> None:
        super().__init__()
        widths = {"gate_up_proj": 2 * inner} if traits.fused_mlp else {"gate_proj": inner, "up_proj": inner}
        self.inputs = list(widths)
        for name, width in widths.items():
            self.add_module(name, Projection(hidden, width, traits.mlp_bias))
        self.down_proj = Projection(inner, hidden, traits.mlp_bias, traits.residual_scale)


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
        self.mixer = traits.mixer(config) if traits.mixer and traits.recurrent[index] else None
        self.caches: tuple[Cache, ...] = (KeysAndValues(sizes.kv_heads, sizes.head_dim),)
        if self.mixer:
            self.caches, self.mixer.out_proj.scale = self.mixer.caches, traits.residual_scale
        else:
            self.self_attn = Attention(inputs or hidden, sizes, traits, epsilon)
        self.post_attention_layernorm = Norm(hidden, epsilon, traits.norm_offset)
        routing = traits.routing if traits.sparse and traits.sparse[index] else None
        self.moe = Mixture(hidden, routing, traits.residual_scale) if routing else None
        self.mlp = None if routing and not routing.shared else Mlp(hidden, config.size("intermediate_size"), traits)
        if traits.output_norms:
            self.pre_feedforward_layernorm = Norm(hidden, epsilon, traits.norm_offset)
            self.post_feedforward_layernorm = Norm(hidden, epsilon, traits.norm_offset)

    def mix(
        self, x: Tensor, caches: list[Tensor], positions: Positions, rows: Rows, narrow: bool
    ) -> tuple[Tensor, list[Tensor]]:
        own = [caches.pop(0) for _ in self.caches]
        if not self.mixer:
            rope, query_scales, _ = positions
            x, cache = self.attend_to(x, self.input_layernorm, x, own[0], rope, rows, narrow, query_scales)
            return x, [cache]
        mixed, own = self.mixer(x, self.input_layernorm, own, rows)
        live, picks = (rows.live_picks, rows.picks) if narrow else (rows.live, None)
        return self.added(x, mixed, self.mixer.out_proj, live, picks), own

    def attend(self, x: Tensor, cache: Tensor, rope: Tensor | None, rows: Rows, narrow: bool) -> tuple[Tensor, Tensor]:
        return self.attend_to(x, self.input_layernorm, x, cache, rope, rows, narrow)

    def attend_to(
        self,
        inputs: Tensor,
        norm: Norm | None,
        x: Tensor,
        cache: Tensor,
        rope: Tensor | None,
        rows: Rows,
        narrow: bool,
        query_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `attend`, with queries, keys and values made from norm(inputs)."""
        heads, traits, sizes = self.self_attn, self.traits, self.sizes
        projected = linear(inputs, *_inputs_of(heads), live=rows.live, norm=norm)
        attended, cache = attention(
            projected,
            cache,
            rope if self.rotated else None,
            rows,
            sizes,
            scale=traits.score_scale or sizes.head_dim**-0.5,
            window=sizes.window if self.sliding else 0,
            cap=traits.score_cap,
            norms=(heads.q_norm, heads.k_norm) if traits.head_norms else None,
            norms_values=traits.norms_values,
            query_scales=query_scales,
        )
        if traits.attention_gate:
            first = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim
            attended = gate(attended, projected, rows.live, "sigmoid", first=first, group=sizes.head_dim)
        live, picks = (rows.live_picks, rows.picks) if narrow else (rows.live, None)
        return self.added(x, attended, heads.o_proj, live, picks), cache

    def added(self, x: Tensor, mixed: Tensor, output: Projection, live: Tensor, picks: Tensor | None) -> Tensor:
        """The end of the first sublayer, for the picked rows."""
        if not self.traits.output_norms:
            return linear(mixed, output, live=live, picks=picks, residual=x)
        return add_norm(x, linear(mixed, output, live=live, picks=picks), live, self.post_attention_layernorm, picks)

    def feed_forward(self, x: Tensor, live: Tensor) -> Tensor:
        mlp, traits, result = self.mlp, self.traits, x
        norm = self.pre_feedforward_layernorm if traits.output_norms else self.post_attention_layernorm
        if mlp:
            inner = linear(x, *_inputs_of(mlp), live=live, norm=norm, activation=traits.activation)
            result = linear(inner, mlp.down_proj, live=live, residual=None if traits.output_norms else x)
        if traits.output_norms:
            return add_norm(x, result, live, self.post_feedforward_layernorm)
        return self.moe.forward(x, norm, result, live) if self.moe else result


class Body(nn.Module):
    def __init__(self, sizes: Dimensions, traits: Traits, epsilon: float, layers: list[Layer]) -> None:
        super().__init__()
        self.embed_tokens = Projection(sizes.hidden, sizes.vocabulary, scale=traits.logit_scale)
        self.layers = nn.ModuleList(layers)
        self.norm = Norm(sizes.hidden, epsilon, traits.norm_offset)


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
    harmless = rf"{CausalModel.harmless}|{OTHER_SENSES}|^mtp\."  # an MTP layer is a head

    def __init__(
        self,
        config: Config,
        context: int | None,
        traits: Traits,
        make_layer: Callable[[Dimensions, int], Layer] | None = None,
    ) -> None:
        super().__init__()
        context = config.context(context)
        self.traits, sizes = traits, read_dimensions(config, context, traits)
        make_layer = make_layer or (lambda sizes, index: Layer(config, sizes, traits, index))
        layers = [make_layer(sizes, index) for index in range(sizes.layers)]
        if all(layer.mixer for layer in layers):
            raise UnsupportedModelError("a model with no attention layer is not supported")
        uneven = dataclasses.replace(sizes, by_layer=tuple(layer.caches for layer in layers))
        self.dimensions = sizes if uneven.caches == sizes.caches else uneven
        self.model = Body(sizes, traits, config.positive("rms_norm_eps", 1e-6), layers)
        self.lm_head = None
        if not config.get("tie_word_embeddings", bool, False):
            self.untie()
        rope = traits.rope or rope_config(config)
        if not traits.partial_rotation and rope.values.get("rope_type") != "proportional":
            rope.require("partial_rotary_factor", 1)
        self.rope = nn.Buffer(rope_table(rope, self._head_dim(sliding=False), context))
        if traits.sliding_rope:
            self.sliding_rope = nn.Buffer(rope_table(traits.sliding_rope, self._head_dim(sliding=True), context))

    def _head_dim(self, sliding: bool) -> int:
        layers = cast(Sequence[Layer], self.model.layers)
        found = {layer.sizes.head_dim for layer in layers if layer.sliding == sliding}
        if len(found) > 1:
            raise UnsupportedModelError("layers of one type with heads of several sizes are not supported")
        return min(found, default=self.dimensions.head_dim)

    def stored_names(self, parameter: str) -> list[str]:
        if parameter.endswith(".g_proj.bias") and self.traits.attention_gate == "for each head":
            return []  # it has one only because it is multiplied along with the queries
        names = [parameter]
        for ours, *theirs in self.traits.stored_as:
            names = list(dict.fromkeys(name.replace(ours, own) for name, own in itertools.product(names, theirs)))
        # A multimodal checkpoint nests the text model, in one of two ways.
        nested = [(f"language_model.{name}", name.replace("model.", "model.language_model.", 1)) for name in names]
        return names + [name for pair in nested for name in pair]

    @property
    def parts(self) -> Parts:
        body, layers = self.model, cast(Sequence[Layer], self.model.layers)
        return Parts(body.embed_tokens, layers, body.norm, self.lm_head or body.embed_tokens, self.traits.logit_cap)

    def embed(self, rows: Rows) -> Tensor:
        return embed(self.model.embed_tokens, rows.tokens, rows.live, self.traits.embedding_scale)

    def rope_of(self, layer: int) -> Tensor:
        return self.sliding_rope if self.traits.sliding_rope and self.traits.sliding[layer] else self.rope
