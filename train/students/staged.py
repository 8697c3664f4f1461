"""Medusa and the MLP speculator. Their large matrices are the target's, times small ones that are trained."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear

from foretree.models.base import Dimensions
from foretree.models.heads.mlp import EPSILON, token_weight
from foretree.train.batches import Batch
from foretree.train.students.base import Student, matrix, principal_axes, ridge


class MedusaStudent(Student):
    shares = (1.0, 0.5, 0.25)
    file = "medusa_lm_head.pt"
    unit: Tensor

    def __init__(self, target: Dimensions, embedding: Tensor, output: Tensor) -> None:
        super().__init__(target, embedding, output)
        hidden = target.hidden
        self.unit = nn.Buffer(torch.ones(()))  # the size of the target's state, which a block's output should match
        self.blocks, self.outputs = (
            nn.ParameterList(matrix(hidden, hidden, 0.1) for _ in self.shares) for _ in range(2)
        )
        self.biases = nn.ParameterList(torch.zeros(hidden) for _ in self.shares)

    @torch.no_grad()
    def begin(self, sample: Batch, counts: Tensor) -> None:
        super().begin(sample, counts)
        self.unit = self.colouring.diagonal().median()
        white = self.final(sample) @ self.whitening
        for step, (output, anchors) in enumerate(zip(self.outputs, sample.anchors, strict=True)):
            output.copy_(ridge(white[anchors], white[anchors + 1 + step]))

    def forward(self, batch: Batch) -> list[Tensor]:
        predicted, white = [], linear(self.final(batch), self.whitening)
        for anchors, block, bias, output in zip(batch.anchors, self.blocks, self.biases, self.outputs, strict=False):
            change = functional.silu((linear(white[anchors], block) + bias) * self.unit)
            predicted.append(linear(white[anchors] + linear(change, self.whitening), output))
        return predicted

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors, readout = {}, self.readout(self.vocabulary)
        for step, (block, bias, output) in enumerate(zip(self.blocks, self.biases, self.outputs, strict=True)):
            tensors[f"{step}.0.linear.weight"] = block @ self.whitening * self.unit
            tensors[f"{step}.0.linear.bias"] = bias * self.unit
            tensors[f"{step}.1.weight"] = readout @ (output @ self.whitening)
        sizes = {"hidden_size": self.target.hidden, "vocab_size": self.target.vocabulary}
        return {"medusa_num_heads": len(self.shares), "medusa_num_layers": 1} | sizes, tensors


class MlpStudent(Student):
    """Its stages are tied, which makes the most of little text."""

    shares = (1.0, 0.25, 0.1)
    token_whitening: Tensor

    def __init__(self, target: Dimensions, embedding: Tensor, output: Tensor) -> None:
        super().__init__(target, embedding, output)
        hidden, inner = target.hidden, 2 * target.hidden
        self.token_whitening = nn.Buffer(torch.eye(hidden))
        self.first, self.token = (matrix(inner, hidden, 0.7) for _ in range(2))
        self.later, self.last = matrix(inner, inner), matrix(hidden, inner, 0.1)
        self.gain, self.bias = nn.Parameter(torch.ones(inner)), nn.Parameter(torch.zeros(inner))

    @torch.no_grad()
    def begin(self, sample: Batch, counts: Tensor) -> None:
        super().begin(sample, counts)
        anchors = sample.anchors[0]
        values, vectors = principal_axes(self.embedded(sample.following[anchors]))
        self.token_whitening = (vectors / values.sqrt()).T.contiguous()
        white = self.final(sample) @ self.whitening
        self.last.copy_(ridge(self._stage(white[anchors], self.first, sample.following[anchors]), white[anchors + 1]))

    def forward(self, batch: Batch) -> list[Tensor]:
        state, predicted = linear(self.final(batch)[batch.anchors[0]], self.whitening), []
        for step, anchors in enumerate(batch.anchors):
            source = (state[batch.kept(step)], self.later) if step else (state, self.first)
            state = self._stage(*source, batch.following[anchors + step])
            predicted.append(linear(state, self.last))
        return predicted

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        stages, inner = len(self.shares), len(self.gain)
        config = {
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "model_type": "mlp_speculator",
            "vocab_size": self.target.vocabulary,
            "emb_dim": self.target.hidden,
            "inner_dim": inner,
            "n_predict": stages,
            "top_k_tokens_per_head": [4, 3, 2],
            "n_candidates": 5,
            "tie_weights": True,
            "scale_input": False,
        }
        tensors = {
            "emb.0.weight": self.embedding.float()
            @ (self.token @ self.token_whitening).T
            / token_weight(stages, inner),
            "proj.0.weight": self.first @ self.whitening,
            "proj.1.weight": self.later,
            "ln.0.weight": self.gain,
            "ln.0.bias": self.bias,
            "head.0.weight": self.readout(self.vocabulary) @ self.last,
        }
        return config, {f"speculator.{name}": tensor for name, tensor in tensors.items()}

    def _stage(self, state: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        mixed = linear(state, weight) + linear(linear(self.embedded(tokens), self.token_whitening), self.token)
        return functional.gelu(functional.rms_norm(mixed.float(), mixed.shape[1:], self.gain, EPSILON) + self.bias)
