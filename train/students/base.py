"""What all students share.

A student predicts the target's final state, whitened, and the target's own output matrix turns that into logits.
So a few minutes of text suffice for a vocabulary that it has mostly never seen.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from foretree.models.base import Dimensions
from foretree.models.causal import FINAL
from foretree.train.batches import Batch

WHITENING = 0.25  # as a power of the variances: 0.5 would be whole, which learns more slowly


class Student(nn.Module):
    shares: ClassVar[Sequence[float]]  # for each step: how many of a batch's anchors it is trained on
    file: ClassVar[str] = "model.safetensors"
    colouring: Tensor
    whitening: Tensor
    frequent: Tensor

    def __init__(self, target: Dimensions, embedding: Tensor, output: Tensor) -> None:
        super().__init__()
        self.target = target
        self.embedding, self.output = (nn.Buffer(matrix, persistent=False) for matrix in (embedding, output))
        self.colouring, self.whitening = (nn.Buffer(torch.eye(target.hidden)) for _ in range(2))
        self.frequent = nn.Buffer(torch.arange(target.vocabulary))  # all tokens, commonest first

    @classmethod
    def taps(cls, target: Dimensions) -> list[int]:
        return [FINAL]

    @property
    def vocabulary(self) -> Tensor:
        """The tokens that it can guess, ascending."""
        return torch.arange(self.target.vocabulary, device=self.frequent.device)

    def begin(self, sample: Batch, counts: Tensor) -> None:
        """Sets all that can be worked out directly, from some text and the count of each token."""
        # Tokenizers number their tokens roughly by frequency, which decides among the rare ones.
        self.frequent = (counts + 4096 / (torch.arange(len(counts)) + 1).to(counts.device)).argsort(descending=True)
        values, vectors = principal_axes(self.final(sample)[sample.anchors[0]])
        scales = values**WHITENING
        scales *= (values / scales**2).mean().sqrt()
        self.colouring, self.whitening = (vectors * scales) @ vectors.T, (vectors / scales) @ vectors.T

    def forward(self, batch: Batch) -> list[Tensor]:
        """For each step, the whitened state that it predicts from each anchor."""
        raise NotImplementedError

    def published(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its config and tensors, in the layout of the method's authors."""
        raise NotImplementedError

    def final(self, batch: Batch) -> Tensor:
        return batch.states[:, -self.target.hidden :]

    def readout(self, tokens: Tensor) -> Tensor:
        """The matrix from a whitened state to these tokens' logits."""
        return self.output[tokens].float() @ self.colouring

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].float()


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows' second moment: its eigenvalues, largest first and none near 0, and eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(x.T @ x / len(x))
    return values.clamp(min=0).flip(0) + 0.01 * values.median().clamp(min=0) + 1e-4 * values.mean(), vectors.flip(1)


def ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The matrix [outputs, inputs] of a damped least-squares fit, for inputs of about unit size."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ outputs).T  # type: ignore[no-any-return]


def matrix(outputs: int, inputs: int, size: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, inputs) * size / math.sqrt(inputs))
