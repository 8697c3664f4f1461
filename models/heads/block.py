"""DFlash and DSpark. One pass over a block, the last token (its anchor) and some masks, scores every depth.

The context's keys and values come straight from the target's states. DSpark adds a Markov term: a low-rank bias on
each row's logits, by the token before.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from foretree.models.base import Cut, Dimensions, Norm, Projection, Rows
from foretree.models.causal import OUTPUT, CausalModel, Pass
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.heads.base import Head, Shapes, matrix_shape, require_fit
from foretree.models.heads.block_layouts import MARKOV, flattened, read_settings, require_supported
from foretree.models.heads.layers import own_embedding, read_layers
from foretree.models.operators import add_norm, embed, linear, store_keys
from foretree.models.rope import rope_config, rope_table
from foretree.models.transformer import Layer


def recognises(shapes: Shapes) -> bool:
    return "fc.weight" in shapes and "hidden_norm.weight" in shapes


class MarkovHead(nn.Module):
    def __init__(self, rank: int, previous: int, scored: int) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = Projection(rank, previous), Projection(rank, scored)


class BlockHead(Head):
    # A copy of the target's output matrix is dropped, and the policy's acceptance model replaces the confidence head.
    harmless = Head.harmless + r"|^(lm_head|confidence_head|verifier_lm_head|verifier_norm)\."

    def __init__(self, config: Config, shapes: Shapes, target: Dimensions) -> None:
        require_supported(config := flattened(config), shapes)
        own, traits, sizes = read_layers(config, shapes, target)
        hidden, epsilon = sizes.hidden, own.positive("rms_norm_eps", 1e-6)
        require_fit("hidden size", hidden, target.hidden)
        settings, inputs = read_settings(config, shapes, target), matrix_shape(shapes, "fc.weight")[1]
        if inputs != len(settings.taps) * hidden:
            raise UnsupportedModelError(f"it reads {inputs} values, but its {len(settings.taps)} layers have {hidden}")
        scored = matrix_shape(shapes, OUTPUT)[0] if "d2t" in shapes else sizes.vocabulary
        sizes = dataclasses.replace(sizes, vocabulary=scored, window=settings.window)
        traits = dataclasses.replace(traits, sliding=settings.causal)
        super().__init__(settings.taps, hidden, sizes)
        self.settings, self.kind = settings, "dspark" if MARKOV in shapes else "dflash"
        self.fc, self.hidden_norm = Projection(inputs, hidden), Norm(hidden, epsilon)
        self.embed_tokens = own_embedding(shapes, hidden, target)
        self.layers = nn.ModuleList(Layer(own, sizes, traits, index) for index in range(sizes.layers))
        self.norm = Norm(hidden, epsilon)
        self.lm_head = Projection(hidden, scored) if OUTPUT in shapes else None
        self.markov_head = None
        if MARKOV in shapes:
            self.markov_head = MarkovHead(matrix_shape(shapes, MARKOV)[1], target.vocabulary, scored)
        self.rope = nn.Buffer(rope_table(rope_config(own), sizes.head_dim, sizes.context))
        known = dict(self.named_parameters())
        if unknown := [name for name in shapes if name not in known and not re.search(self.harmless, name)]:
            raise UnsupportedModelError(f"this variant of DFlash, with {min(unknown)}, is not supported")

    @property
    def pass_weights(self) -> int:
        """That a row of the block is multiplied by."""
        output = self.dimensions.vocabulary * self.state_size
        return sum(parameter.numel() for parameter in self.layers.parameters()) + output

    def read(self, tapped: list[Tensor], live: Tensor) -> Tensor:
        return linear(super().read(tapped, live), self.fc, live=live)

    def store_context(self, rows: Rows, state: Tensor, caches: list[Tensor]) -> list[Tensor]:
        """Every layer makes its keys and values from the same state, so nothing attends."""
        updated = []
        for layer, cache in zip(cast(Sequence[Layer], self.layers), caches, strict=True):
            heads = layer.self_attn
            parts = cast(list[Projection], [heads.k_proj, heads.v_proj])
            kv = linear(state, *parts, live=rows.live, norm=self.hidden_norm)
            norm = heads.k_norm if layer.traits.head_norms else None
            updated.append(store_keys(kv, cache, self.rope, rows, self.dimensions, norm))
        return updated

    def forward(
        self, target: CausalModel, rows: Rows, causal_mask: Tensor, caches: list[Tensor], wanted: Tensor | None = None
    ) -> Pass:
        """The logits have no Markov term. `rows.mask` is for the layers that see the whole block."""
        parts, settings, updated = target.parts, self.settings, []
        x = embed(self.embed_tokens or parts.embedding, rows.tokens, rows.live, settings.embedding_scale)
        for index, (layer, cache) in enumerate(zip(cast(Sequence[Layer], self.layers), caches, strict=True)):
            last, own = index == len(caches) - 1, rows._replace(mask=causal_mask) if settings.causal[index] else rows
            x, cache = layer.attend(x, cache, self.rope, own, last)
            x = layer.feed_forward(x, rows.live_picks if last else rows.live)
            updated.append(cache)
        output, cap = self.lm_head or parts.output, settings.logit_cap
        return Pass(linear(x, output, live=rows.live_picks, norm=self.norm, cap=cap, wanted=wanted), updated, [])

    def after(self, tokens: Tensor, logits: Tensor, picks: Tensor, live: Tensor, wanted: Tensor | None) -> Tensor:
        """The picked rows of a block's logits, each with the Markov term of its token."""
        assert self.markov_head is not None
        previous = embed(self.markov_head.markov_w1, tokens, live)
        return add_norm(
            logits, linear(previous, self.markov_head.markov_w2, live=live, wanted=wanted), live, None, picks
        )

    def exercise(self, target: CausalModel, rows: Rows, state: Tensor, caches: list[Tensor]) -> None:
        """The text is cut into blocks, each with the text before it as its context."""
        length, block = len(state), min(self.settings.block, len(state))
        caches = self.store_context(rows, state, [cache.clone() for cache in caches])
        anchors = torch.arange(0, length - block + 1, block)
        places = anchors[:, None] + torch.arange(block)
        tokens = torch.full_like(places, self.settings.mask_token)
        tokens[:, 0], own, count = rows.tokens[anchors], torch.arange(places.numel()), torch.tensor([places.numel()])
        # All in one pass: their keys and values go after the text's, and a mask says what each sees of both.
        context = torch.arange(length) < anchors.repeat_interleave(block)[:, None]
        whole = own // block == own[:, None] // block
        masks = [torch.cat([context, seen], dim=1) for seen in (whole, whole.tril())]
        blocks = Rows(tokens.flatten(), own, own + length, own * 0, rows.lengths, masks[0], count, own, count)
        caches = [torch.cat([cache, cache], dim=3) for cache in caches]
        logits = self(target, blocks, masks[1], caches).logits
        if self.markov_head:
            self.after(rows.tokens[own], logits, own, count, None)

    def cuts(self) -> dict[str, Cut]:
        """Our rotary embedding pairs a head's two halves, so an interleaved one's even values come first."""

        def evens_first(stored: Tensor) -> Tensor:
            return torch.unflatten(stored, 0, (-1, self.dimensions.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

        return {
            name: Cut(name, tuple(parameter.shape), evens_first)
            for name, parameter in self.named_parameters()
            if self.settings.interleaved and re.search(r"\.[qk]_(proj|norm)\.", name)
        }
