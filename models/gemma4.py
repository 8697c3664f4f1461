"""Gemma 4: as Gemma 3, with an embedding for each layer, two sizes of head, and last layers that share a KV cache."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Cut, Dimensions, Norm, Projection, Rows, placeholder
from foretree.models.causal import FINAL, Pass
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.gemma2 import DEFAULTS, gemma_traits
from foretree.models.operators import add_norm, embed, gate, linear, shared_attention
from foretree.models.rope import rope_of_layer_type
from foretree.models.transformer import Layer, Traits, Transformer

ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class Gemma4Layer(Layer):
    """One that `shares` has only queries, and reads another layer's keys and values."""

    def __init__(self, config: Config, sizes: Dimensions, traits: Traits, index: int, shares: bool) -> None:
        if shares and config.get("use_double_wide_mlp", bool, False):
            config = config.with_values(intermediate_size=2 * config.size("intermediate_size"))
        super().__init__(config, _sizes_of_layer(config, sizes, index, traits.sliding[index]), traits, index)
        if shares:
            del self.self_attn.k_proj, self.self_attn.v_proj, self.self_attn.k_norm
            self.caches = ()
        self.layer_scalar = placeholder(1)
        if width := config.get("hidden_size_per_layer_input", int, 256) and config.size(
            "hidden_size_per_layer_input", 256
        ):
            self.embed_tokens = Projection(width, config.size("vocab_size_per_layer_input", 262144))
            self.embedding_projection = Projection(sizes.hidden, width, scale=sizes.hidden**-0.5)
            self.per_layer_input_gate = Projection(sizes.hidden, width)
            self.per_layer_projection = Projection(width, sizes.hidden, scale=0.5**0.5)
            self.post_per_layer_input_norm = Norm(sizes.hidden, self.input_layernorm.epsilon)
        self.width = width

    def attend_to_shared(self, x: Tensor, cache: Tensor, rope: Tensor, rows: Rows, narrowed: bool) -> Tensor:
        """If `narrowed`, x has only the picked rows."""
        heads, live = self.self_attn, rows.live_picks if narrowed else rows.live
        queries = linear(x, cast(Projection, heads.q_proj), live=live, norm=self.input_layernorm)
        window = self.sizes.window if self.sliding else 0
        attended = shared_attention(
            queries, cache, rope, rows, self.sizes, scale=1.0, window=window, norm=heads.q_norm, narrowed=narrowed
        )
        return self.added(x, attended, heads.o_proj, live, None)

    def own_embedding(self, tokens: Tensor, embedded: Tensor, norm: Norm, live: Tensor, picks: Tensor | None) -> Tensor:
        """For the picked rows of `embedded`, whose tokens these are."""
        looked_up = embed(self.embed_tokens, tokens, live, self.width**0.5)
        return add_norm(looked_up, linear(embedded, self.embedding_projection, live=live, picks=picks), live, norm)

    def finish(self, x: Tensor, own_embedding: Tensor | None, live: Tensor) -> Tensor:
        """What follows the MLP."""
        if own_embedding is None:
            return add_norm(None, x, live, scale=self.layer_scalar)
        gated = gate(own_embedding, linear(x, self.per_layer_input_gate, live=live), live, "gelu")
        output = linear(gated, self.per_layer_projection, live=live)
        return add_norm(x, output, live, self.post_per_layer_input_norm, scale=self.layer_scalar)


class Gemma4(Transformer):
    # Checkpoints keep these for the layers that share, too.
    harmless = Transformer.harmless + r"|\.self_attn\.(k_proj|v_proj|k_norm)\."
    has_only_sublayers = False

    def __init__(self, config: Config, context: int | None, traits: Traits) -> None:
        sliding, count = traits.sliding, len(traits.sliding)
        first = count - config.get("num_kv_shared_layers", int, 0)
        if not 0 < first <= count or set(sliding[:first]) != set(sliding):
            raise UnsupportedModelError("num_kv_shared_layers must leave a layer of each type with a cache of its own")
        super().__init__(config, context, traits, lambda sizes, at: Gemma4Layer(config, sizes, traits, at, at >= first))
        self.unshared = first
        self.donors = {slides: index for index, slides in enumerate(sliding[:first])}  # the last layer of each type
        self.keys_are_values = config.get("attention_k_eq_v", bool, False)
        if width := self.layers[0].width:
            if len(self.layers[0].embed_tokens.weight) < self.dimensions.vocabulary:
                raise UnsupportedModelError("a vocab_size_per_layer_input below vocab_size is not supported")
            self.model.per_layer_projection_norm = Norm(width, self.model.norm.epsilon)

    @property
    def layers(self) -> Sequence[Gemma4Layer]:
        return cast(Sequence[Gemma4Layer], self.model.layers)

    @property
    def tables(self) -> list[Projection]:
        return [*super().tables, *(layer.embed_tokens for layer in self.layers if layer.width)]

    def cuts(self) -> dict[str, Cut]:
        """A checkpoint has one table and one matrix for the embeddings of all layers."""
        cuts, width, count = {}, self.layers[0].width, len(self.layers)
        for index, layer in enumerate(self.layers if width else []):
            table = "model.embed_tokens_per_layer.weight", (len(layer.embed_tokens.weight), count * width)
            matrix = "model.per_layer_model_projection.weight", (count * width, self.dimensions.hidden)
            for name, whole, axis in ("embed_tokens", table, 1), ("embedding_projection", matrix, 0):
                part = functools.partial(Tensor.narrow, dim=axis, start=index * width, length=width)
                cuts[f"model.layers.{index}.{name}.weight"] = Cut(*whole, part)
        return cuts

    def stored_names(self, parameter: str) -> list[str]:
        if self.keys_are_values and ".v_proj." in parameter and not self.traits.sliding[int(parameter.split(".")[2])]:
            parameter = parameter.replace(".v_proj.", ".k_proj.")
        return super().stored_names(parameter)

    def forward(self, rows: Rows, caches: list[Tensor], wanted: Tensor | None = None, taps: Sequence[int] = ()) -> Pass:
        """Past the last layer with a cache, only the rows that want logits go on, unless a head reads the others."""
        streams, updated = [self.embed(rows)], list[Tensor]()
        narrows = FINAL not in taps and max(taps, default=0) < self.unshared
        tokens, live, picks = rows.tokens, rows.live, None
        for index, layer in enumerate(self.layers):
            if narrow := narrows and index == self.unshared - 1:
                tokens, live, picks = rows.tokens.index_select(0, rows.picks), rows.live_picks, rows.picks
            if index < self.unshared:
                x, cache = layer.attend(streams[-1], caches[index], self.rope_of(index), rows, narrow)
                updated.append(cache)
            else:
                shared = updated[self.donors[layer.sliding]]
                x = layer.attend_to_shared(streams[-1], shared, self.rope_of(index), rows, narrows)
            own = None
            if layer.width:
                own = layer.own_embedding(
                    tokens, streams[0], cast(Norm, self.model.per_layer_projection_norm), live, picks
                )
            streams.append(layer.finish(layer.feed_forward(x, live), own, live))
        return self.ended(streams, updated, rows, narrows, wanted, taps)


def _sizes_of_layer(config: Config, sizes: Dimensions, index: int, sliding: bool) -> Dimensions:
    if config.has("per_layer_config"):
        by_layer = {str(key).lstrip("0") or "0": own for key, own in config.get("per_layer_config", dict).items()}
        own = Config(Config(by_layer).get(str(index), dict, {}))
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedModelError(f"{min(others)} in per_layer_config is not supported")
    elif sliding:
        return sizes
    else:
        kv_heads = config.values.get("num_global_key_value_heads") if config.values.get("attention_k_eq_v") else None
        own = Config({"head_dim": config.size("global_head_dim", 512), "num_key_value_heads": kv_heads})
    if sizes.heads % (kv_heads := own.size("num_key_value_heads", sizes.kv_heads)):
        raise UnsupportedModelError(f"the KV heads of layer {index} ({kv_heads}) must divide the heads ({sizes.heads})")
    return dataclasses.replace(sizes, head_dim=own.size("head_dim", sizes.head_dim, MAX_HEAD_DIM), kv_heads=kv_heads)


def read_traits(config: Config) -> tuple[Config, Traits]:
    """Also returns the config with its defaults."""
    config = config.with_defaults(**DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 512})
    config.require("enable_moe_block", False)
    if config.values.get("use_bidirectional_attention") == "vision":  # text is causal all the same
        config = config.with_values(use_bidirectional_attention=None)
    traits = gemma_traits(config, period=6)
    return config, dataclasses.replace(
        traits,
        head_norms=True,
        norms_values=True,
        norm_offset=0.0,
        score_scale=1.0,
        score_cap=0.0,
        sliding=[*traits.sliding[:-1], False],  # as in transformers, whatever the config says of the last
        rope=rope_of_layer_type(config, "full_attention", ROPES),
        sliding_rope=rope_of_layer_type(config, "sliding_attention", ROPES),
    )


def build(config: Config, context: int | None) -> Transformer:
    config, traits = read_traits(config)
    return Gemma4(config, context, traits)
