"""EAGLE-3, trained on its own earlier steps as it will meet them when drafting."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear

from foretree.models.base import Dimensions
from foretree.models.heads.eagle3 import TAPS
from foretree.train.batches import Batch
from foretree.train.students.base import EPSILON, TappedStudent, matrix, normed, principal_axes, ridge, swiglu

ROPE_THETA = 500000.0

Keys = tuple[Tensor, Tensor, Tensor]  # one step's rows or anchors, keys and values


class Eagle3Student(TappedStudent):
    shares = (1.0, 0.25, 0.1)

    def __init__(self, target: Dimensions, embedding: Tensor, output: Tensor) -> None:
        super().__init__(target, embedding, output)
        hidden = target.hidden
        queries, self.keys = target.heads * target.head_dim, target.kv_heads * target.head_dim
        self.fc = matrix(hidden, len(self.scale))
        self.q, self.kv, self.o = (
            matrix(queries, 2 * hidden, 0.3),
            matrix(2 * self.keys, 2 * hidden),
            matrix(hidden, queries, 0),
        )
        self.gate_up, self.down = matrix(4 * hidden, hidden), matrix(hidden, 2 * hidden, 0)
        self.gain = nn.Parameter(torch.ones(hidden))

    @torch.no_grad()
    def begin(self, sample: Batch, counts: Tensor) -> None:
        """It starts as the best linear predictor from the tapped states and the next token.

        That token can reach the stream only through attention, so some heads start out attending to their own row.
        """
        super().begin(sample, counts)
        rows, hidden, size = sample.anchors[0], self.target.hidden, self.target.head_dim
        tapped = self.tapped(sample, rows)
        group = self.target.heads // self.target.kv_heads
        own = max(1, min(self.target.kv_heads, self.target.heads // 2, hidden // size)) * size
        tokens = normed(self.embedded(sample.following[rows]))
        values, vectors = principal_axes(tokens)
        reader = functional.pad(vectors / values.sqrt(), (0, max(0, own - hidden)))[:, :own].T
        fit = ridge(torch.cat([tapped, tokens @ reader.T], dim=1), self.final(sample)[rows + 1] @ self.whitening)
        self.fc.copy_(fit[:, :-own])
        self.kv[self.keys :][:own] = functional.pad(reader, (0, hidden))
        self.kv[:own] = functional.pad(matrix(own, hidden, 1.2), (hidden, 0))
        for head, start in enumerate(range(0, own, size)):
            query = slice(head * group * size, (head * group + 1) * size)
            self.q[query], self.o[:, query] = self.kv[start : start + size], fit[:, -own:][:, start : start + size]
        self.gain.fill_(float((tapped @ self.fc.T).square().mean().sqrt()))

    def forward(self, batch: Batch) -> list[Tensor]:
        x = linear(self.tapped(batch, slice(None)), self.fc)
        rows, seen, predicted = torch.arange(len(x), device=x.device), list[Keys](), []
        for step, anchors in enumerate(batch.anchors):
            if step:
                x, rows = x[batch.kept(step)], anchors
            inputs = torch.cat([normed(self.embedded(batch.following[rows + step])), normed(x)], dim=1)
            keys, values = linear(inputs, self.kv).unflatten(1, (2, -1, self.target.head_dim)).unbind(1)
            seen.append((rows, _rotated(keys, batch.positions[rows] + step), values))
            if not step:  # the other rows only needed their keys and values
                x, inputs = x[anchors], inputs[anchors]
            queries = linear(inputs, self.q).unflatten(1, (-1, self.target.head_dim))
            attended = _attend(_rotated(queries, batch.positions[anchors] + step), anchors, seen, batch.contexts)
            x = x.float() + linear(attended, self.o)
            x = x + linear(swiglu(normed(x), self.gate_up), self.down)
            predicted.append(normed(x) * self.gain)
        return predicted

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        target, vocabulary = self.target, self.vocabulary
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": target.hidden,
            "intermediate_size": self.down.shape[1],
            "num_hidden_layers": 1,
            "num_attention_heads": target.heads,
            "num_key_value_heads": target.kv_heads,
            "head_dim": target.head_dim,
            "max_position_embeddings": 8192,
            "rms_norm_eps": EPSILON,
            "rope_theta": ROPE_THETA,
            "tie_word_embeddings": False,
            "vocab_size": target.vocabulary,
            "draft_vocab_size": len(vocabulary),
            TAPS: self.taps(target)[:-1],
        }
        attention = dict(zip("qkvo", [self.q, *self.kv.chunk(2), self.o], strict=True))
        mlp = dict(zip(["gate", "up", "down"], [*self.gate_up.chunk(2), self.down], strict=True))
        norms = "hidden_norm", "input_layernorm", "post_attention_layernorm"
        return config, {
            "fc.weight": self.fc * self.scale,
            **{f"midlayer.self_attn.{name}_proj.weight": weight for name, weight in attention.items()},
            **{f"midlayer.mlp.{name}_proj.weight": weight for name, weight in mlp.items()},
            **{f"midlayer.{name}.weight": torch.ones(target.hidden) for name in norms},
            "norm.weight": self.gain,
            "lm_head.weight": self.readout(vocabulary),
            **self.vocabulary_maps(),
        }


def _rotated(heads: Tensor, positions: Tensor) -> Tensor:
    size = heads.shape[2]
    angles = positions[:, None, None] * ROPE_THETA ** -(torch.arange(0, size, 2, device=heads.device) / size)
    (x, y), cos, sin = heads.chunk(2, dim=2), angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=2).to(heads.dtype)


def _attend(queries: Tensor, anchors: Tensor, seen: list[Keys], contexts: list[int]) -> Tensor:
    """An anchor sees the first step's rows up to itself, and its own row of each later step."""
    edges = torch.tensor([0, *itertools.accumulate(contexts)], device=anchors.device)

    def by_context(rows: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        counts = torch.searchsorted(rows, edges).diff().tolist()
        return list(zip(*(tensor.split(counts) for tensor in (rows, *tensors)), strict=True))

    outputs = []
    for (own, asking), *steps in zip(by_context(anchors, queries), *(by_context(*step) for step in seen), strict=True):
        if len(own):
            rows, keys, values = zip(*steps, strict=True)
            mask = torch.cat([rows[0] <= own[:, None], *(later == own[:, None] for later in rows[1:])], dim=1)
            q, k, v = (x.transpose(0, 1)[None] for x in (asking, torch.cat(keys), torch.cat(values)))
            attended = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            outputs.append(attended[0].transpose(0, 1))
    return (torch.cat(outputs) if outputs else queries).flatten(1)
