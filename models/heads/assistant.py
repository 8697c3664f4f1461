"""Gemma 4's assistant. Its layers make only queries, over the target's last cache of each type.

Its vocabulary may be in clusters, of which a row scores only those with the best centroids.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from foretree.models.base import Cut, Norm, Projection, Rows
from foretree.models.causal import OUTPUT, PICKED, CausalModel
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.gemma4 import Gemma4, Gemma4Layer, read_traits
from foretree.models.heads.base import Head, require_fit
from foretree.models.operators import linear, normalise
from foretree.models.rope import rope_table
from foretree.models.transformer import read_dimensions

MODEL_TYPE = "gemma4_assistant"
ORDERING = "masked_embedding.token_ordering"
STORED_AS = {
    "centroids.": "masked_embedding.centroids.",
    "layers.": "model.layers.",
    "norm.": "model.norm.",
}


class Assistant(Head):
    kind = "assistant"
    harmless = Head.harmless + r"|^(masked_embedding|model\.embed_tokens)\."

    def __init__(self, config: Config, target: CausalModel) -> None:
        if not isinstance(target, Gemma4):
            raise UnsupportedModelError("it was made for Gemma 4, whose KV cache it reads")
        theirs = target.dimensions
        require_fit("hidden size", config.size("backbone_hidden_size", 1536), theirs.hidden)
        own, traits = read_traits(Config(config.get("text_config", dict)))
        own.require("hidden_size_per_layer_input", 0)
        # transformers counts this window from the last key, not from the query.
        own = own.with_values(hidden_size_per_layer_input=0, sliding_window=own.size("sliding_window") + 1)
        sizes = read_dimensions(own, theirs.context, traits)
        require_fit("vocabulary", sizes.vocabulary, theirs.vocabulary)
        super().__init__([PICKED], theirs.hidden, dataclasses.replace(sizes, by_layer=((),) * sizes.layers))
        self.pre_projection = Projection(2 * theirs.hidden, sizes.hidden)
        self.layers = nn.ModuleList(Gemma4Layer(own, sizes, traits, at, shares=True) for at in range(sizes.layers))
        self.donors = [_donor_of(layer, target) for layer in self._layers]
        self.norm = Norm(sizes.hidden, own.positive("rms_norm_eps", 1e-6))
        self.post_projection = Projection(sizes.hidden, theirs.hidden)
        self.lm_head = Projection(sizes.hidden, sizes.vocabulary)
        self.tied = config.get("tie_word_embeddings", bool, True)
        for sliding, head_dim in {layer.sliding: layer.sizes.head_dim for layer in self._layers}.items():
            rope = cast(Config, traits.sliding_rope if sliding else traits.rope)
            self.register_buffer(_rope_name(sliding), rope_table(rope, head_dim, sizes.context))
        self.clusters, self.scored_clusters = _clusters(config, sizes.vocabulary)
        self.centroids = Projection(sizes.hidden, self.clusters) if self.clusters else None
        self.ordering: list[int] | None = None  # the tokens of each cluster in turn, from the checkpoint

    def forward(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> Tensor:
        """Side by side: the next step's state, its own final one, and each cluster's score."""
        x = linear(torch.cat([target.embed(rows), state], dim=1), self.pre_projection, live=rows.live)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer.attend_to_shared(x, cache, self.get_buffer(_rope_name(layer.sliding)), rows, False)
            x = layer.finish(layer.feed_forward(x, rows.live), None, rows.live)
        x = normalise(x, self.norm, rows.live)
        scores = [linear(x, self.centroids, live=rows.live)] if self.centroids else []
        return torch.cat([linear(x, self.post_projection, live=rows.live), x, *scores], dim=1)

    def logits(self, inputs: Tensor, live: Tensor, wanted: Tensor | None) -> Tensor:
        """From its final state and, beside that, what to add to the logits of each cluster."""
        if not self.clusters:
            return linear(inputs, self.lm_head, live=live, wanted=wanted)
        hidden, vocabulary = self.dimensions.hidden, self.dimensions.vocabulary
        found = linear(inputs[:, :hidden], self.lm_head, live=live, wanted=wanted)
        by_cluster = found.reshape(-1, self.clusters, vocabulary // self.clusters) + inputs[:, hidden:].unsqueeze(2)
        return by_cluster.reshape(-1, vocabulary)

    def exercise(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> None:
        following = rows._replace(tokens=rows.tokens.roll(-1))
        final = self(target, following, state, [caches[donor] for donor in self.donors])[:, self.state_size :]
        linear(final[:, : self.dimensions.hidden], self.lm_head, live=rows.live)

    def cuts(self) -> dict[str, Cut]:
        """A cluster's rows come together, so that a product can skip them."""
        if (ordering := self.ordering) is None:
            return {}
        return {OUTPUT: Cut(OUTPUT, tuple(self.lm_head.weight.shape), lambda stored: stored[ordering])}

    def stored_names(self, parameter: str) -> list[str]:
        if parameter == OUTPUT:
            return [OUTPUT, *["model.embed_tokens.weight"] * self.tied]
        start = parameter.partition(".")[0] + "."
        return [parameter.replace(start, STORED_AS.get(start, start), 1)]

    @property
    def _layers(self) -> Sequence[Gemma4Layer]:
        return cast(Sequence[Gemma4Layer], self.layers)


def _rope_name(sliding: bool) -> str:
    return "sliding_rope" if sliding else "rope"


def _donor_of(layer: Gemma4Layer, target: Gemma4) -> int:
    if (donor := target.donors.get(layer.sliding)) is None:
        raise UnsupportedModelError("it reads the cache of a sliding layer, and this target has none")
    require_fit("head size", layer.sizes.head_dim, target.layers[donor].sizes.head_dim)
    require_fit("number of KV heads", layer.sizes.kv_heads, target.layers[donor].sizes.kv_heads)
    return donor


def _clusters(config: Config, vocabulary: int) -> tuple[int, int]:
    """How many there are, and how many a row scores."""
    if not config.get("use_ordered_embeddings", bool, False):
        return 0, 0
    if vocabulary % (count := config.size("num_centroids", 2048)):
        raise UnsupportedModelError(f"num_centroids ({count}) must divide the vocabulary ({vocabulary})")
    return count, config.size("centroid_intermediate_top_k", 32, most=count)
