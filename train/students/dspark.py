"""DSpark with one layer, whose attention is set by hand and never trained.

A block's rows get the target's state only through attention, and learning where to look would take most of a short
training. So some heads copy the last position of the context, and the others average the block up to their own row.
Training then needs no queries, keys or context. Tables by token cost nothing to run, so an MLP computes them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear

from foretree.models.base import Dimensions
from foretree.models.heads.block_layouts import AUX_TAPS, MARKOV
from foretree.train.batches import Batch
from foretree.train.students.base import EPSILON, TappedStudent, matrix, normed, principal_axes, ridge, swiglu

BLOCK, RANK, HEAD_DIM = 5, 256, 64
FLAG = 4.0  # the stream's first value in a block's rows. In the context it is 0, which is how keys tell them apart
SHARPNESS = 24.0  # the largest attention score
TURN = 0.5  # radians for each position, of the second rotary pair: less than half a turn over the window
FIT_ROWS = 8192  # of each step, that the start is fitted to
TABLE_ROWS = 4096  # that are computed at a time


class DSparkStudent(TappedStudent):
    shares = (1.0, 0.4, 0.15)
    token_whitening: Tensor

    def __init__(self, target: Dimensions, embedding: Tensor, output: Tensor) -> None:
        super().__init__(target, embedding, output)
        hidden, rank = target.hidden, min(RANK, target.hidden)
        averaged = HEAD_DIM * math.ceil(hidden / 3 / HEAD_DIM)
        self.token_whitening = nn.Buffer(torch.eye(hidden))
        self.token_gate_up, self.token_down = matrix(2 * hidden, hidden), matrix(hidden, hidden, 0)
        self.anchor, self.mask = matrix(hidden - 1, hidden), nn.Parameter(torch.zeros(hidden - 1))
        self.fc, self.context_gain = matrix(hidden - 1, len(self.scale)), nn.Parameter(torch.ones(hidden))
        self.v, self.o = matrix(averaged, hidden), matrix(hidden, averaged, 0)
        self.gate_up, self.down = matrix(4 * hidden, hidden), matrix(hidden, 2 * hidden, 0)
        self.gain = nn.Parameter(torch.ones(hidden))
        self.w1, self.w2 = matrix(rank, hidden), matrix(hidden, rank, 0)

    @torch.no_grad()
    def begin(self, sample: Batch, counts: Tensor) -> None:
        """Least squares, in turn: the Markov term on the masks' rows, the anchor's row, and the MLP's output."""
        super().begin(sample, counts)
        hidden, anchors, truth = self.target.hidden, sample.anchors[0], self.final(sample) @ self.whitening
        values, vectors = principal_axes(self.embedded(sample.following[anchors]))
        self.token_whitening = (vectors / values.sqrt()).T.contiguous()
        tokens = self._features(sample.following[anchors])
        left, sizes, right = torch.linalg.svd(ridge(tokens, truth[anchors + 1]))
        self.w1.copy_(right[: len(self.w1)])
        self.w2.copy_((left * sizes)[:, : len(self.w1)])

        tapped, rest = self.tapped(sample, anchors), truth[anchors + 1] - tokens @ self.w1.T @ self.w2.T
        fit = ridge(torch.cat([tapped, tokens], dim=1), rest[:, 1:])
        self.fc.copy_(fit[:, :-hidden])
        self.anchor.copy_(fit[:, -hidden:])
        self.context_gain.fill_(size := float((tapped @ self.fc.T).square().mean().sqrt()))

        # A mask needs another linear map of the state than the anchor. Some of the MLP's units open only for masks.
        self.mask.copy_(torch.randn_like(self.mask) * size)
        gates, ups = (half[: len(self.w1)] for half in self.gate_up.chunk(2))
        gates.copy_(functional.pad(self.mask / self.mask.norm(), (1, 0)).expand_as(gates) * 4 / hidden**0.5)
        ups.copy_(functional.pad(principal_axes(tapped @ self.fc.T)[1].T, (1, 0, 0, 1))[: len(ups)])
        few = sample._replace(anchors=[own[own <= anchors[:FIT_ROWS][-1]] for own in sample.anchors])
        x, markov = self._inputs(few)
        rest = truth[torch.cat([own + 1 + step for step, own in enumerate(few.anchors)])] - markov
        inner = swiglu(normed(x), self.gate_up)
        self.down[1:] = ridge(inner, (rest - x)[:, 1:])
        self.gain.fill_(float((x + inner @ self.down.T).square().mean().sqrt()))
        self.gain[0] = 0

    def forward(self, batch: Batch) -> list[Tensor]:
        x, markov = self._inputs(batch)
        x = x + linear(swiglu(normed(x), self.gate_up), self.down)
        return list((normed(x) * self.gain + markov).split([len(anchors) for anchors in batch.anchors]))

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """In the layout of "speculators", the one that has a reduced vocabulary and causal blocks."""
        target, vocabulary, mask_token = self.target, self.vocabulary, int(self.frequent[-1])
        every_token = torch.arange(target.vocabulary, device=vocabulary.device).split(TABLE_ROWS)
        tables = [(_flagged(own @ self.anchor.T), own @ self.w1.T) for own in map(self._features, every_token)]
        embedding, w1 = map(torch.cat, zip(*tables, strict=True))
        embedding[mask_token] = _flagged(self.mask)
        attention, readout = self._attention(), self.readout(vocabulary)
        heads = len(attention["q_proj.bias"]) // HEAD_DIM
        layer = {
            "model_type": "qwen3",
            "hidden_act": "silu",
            "hidden_size": target.hidden,
            "intermediate_size": self.down.shape[1],
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": HEAD_DIM,
            "attention_bias": True,
            "layer_types": ["sliding_attention"],
            "use_sliding_window": True,
            "sliding_window": BLOCK + 1,
            "rms_norm_eps": EPSILON,
            "rope_theta": TURN ** -(HEAD_DIM / 2),
            "vocab_size": target.vocabulary,
        }
        config = {
            "architectures": ["DSparkSpeculator"],
            "speculators_model_type": "dspark",
            "transformer_layer_config": layer,
            "draft_vocab_size": len(vocabulary),
            AUX_TAPS: self.taps(target)[:-1],
            "block_size": BLOCK,
            "sample_from_anchor": True,
            "mask_token_id": mask_token,
            "markov_rank": len(self.w1),
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
        }
        mlp = dict(zip(["gate", "up", "down"], [*self.gate_up.chunk(2), self.down], strict=True))
        norms = "hidden_norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"
        return config, {
            "embed_tokens.weight": embedding,
            "fc.weight": functional.pad(self.fc * self.scale, (0, 0, 1, 0)),
            **{f"layers.0.self_attn.{name}": tensor for name, tensor in attention.items()},
            **{f"layers.0.mlp.{name}_proj.weight": weight for name, weight in mlp.items()},
            **{f"{name}.weight": torch.ones(target.hidden) for name in norms},
            "norm.weight": self.gain,
            "lm_head.weight": readout,
            MARKOV: w1,
            "markov_head.markov_w2.weight": readout @ self.w2,
            **self.vocabulary_maps(),
        }

    def _features(self, tokens: Tensor) -> Tensor:
        white = linear(self.embedded(tokens), self.token_whitening)
        return white + linear(swiglu(white, self.token_gate_up), self.token_down)

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For the rows of all steps: the stream after attention, and the Markov term as a whitened state."""
        previous = torch.cat([batch.following[anchors + step] for step, anchors in enumerate(batch.anchors)])
        tokens, places = previous.unique(return_inverse=True)
        features, first = self._features(tokens), places[: len(batch.anchors[0])]
        anchor, mask = _flagged(linear(features, self.anchor).float()), _flagged(self.mask)
        of_anchor, of_mask = (linear(linear(normed(own), self.v), self.o) for own in (anchor, mask))
        context = functional.pad(linear(self.tapped(batch, batch.anchors[0]), self.fc), (1, 0))
        context = normed(context) * self.context_gain
        streams = [context + (anchor + of_anchor)[first]]
        for step in range(1, len(batch.anchors)):
            context, first = context[kept := batch.kept(step)], first[kept]
            streams.append(context + mask + (of_anchor[first] + step * of_mask) / (step + 1))
        return torch.cat(streams), linear(linear(features, self.w1), self.w2)[places]

    def _attention(self) -> dict[str, Tensor]:
        """After its norm, a context's key is a unit vector in the turning pair, and a block's in the stillest."""
        hidden, turning, still = self.target.hidden, 1, HEAD_DIM // 2 - 1
        copying = math.ceil(hidden / HEAD_DIM)
        heads = copying + len(self.v) // HEAD_DIM
        queries, keys, flags = torch.zeros(heads, HEAD_DIM), torch.zeros(heads, HEAD_DIM), torch.zeros(heads, HEAD_DIM)
        queries[:copying, turning], queries[:copying, still], queries[copying:, still] = 1, -1, 1
        keys[:, turning], flags[:, still] = 1, 32
        copies = functional.pad(torch.eye(hidden), (0, 0, 0, copying * HEAD_DIM - hidden))
        gains = torch.full([HEAD_DIM], (SHARPNESS * (2 / HEAD_DIM) ** 0.5) ** 0.5)
        return {
            "q_proj.weight": torch.zeros(heads * HEAD_DIM, hidden),
            "q_proj.bias": queries.flatten(),
            "k_proj.weight": functional.pad(flags.view(-1, 1), (0, hidden - 1)),
            "k_proj.bias": keys.flatten(),
            "v_proj.weight": torch.cat([copies, self.v.cpu()]),
            "v_proj.bias": torch.zeros(heads * HEAD_DIM),
            "o_proj.weight": torch.cat([(copies * self.context_gain.cpu()).T, self.o.cpu()], dim=1),
            "o_proj.bias": torch.zeros(hidden),
            "q_norm.weight": gains,
            "k_norm.weight": gains.clone(),
        }


def _flagged(x: Tensor) -> Tensor:
    return functional.pad(x, (1, 0), value=FLAG)
