"""What all students share.

A student predicts the target's final state, whitened, and the target's own output matrix turns that into logits.
So a few minutes of text suffice for a vocabulary that it has mostly never seen.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretree.models.base import Dimensions
from foretree.models.causal import FINAL
from foretree.models.heads.eagle3 import default_taps
from foretree.train.batches import Batch

WHITENING = 0.25  # as a power of the variances: 0.5 would be whole, which learns more slowly
EPSILON = 1e-5
VOCABULARY = 16384, 32000  # a reduced one is an eighth of the target's, within these bounds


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


class TappedStudent(Student):
    """One that reads three of the target's layers, and scores only the commonest tokens."""

    scale: Tensor  # brings each tapped value to about 1

    def __init__(self, target: Dimensions, embedding: Tensor, output: Tensor) -> None:
        super().__init__(target, embedding, output)
        self.scale = nn.Buffer(torch.ones((len(self.taps(target)) - 1) * target.hidden))

    @classmethod
    def taps(cls, target: Dimensions) -> list[int]:
        usual = default_taps(target.layers)
        return [*(usual if len(usual) == 3 else [0, target.layers // 2, target.layers - 1]), FINAL]

    @property
    def vocabulary(self) -> Tensor:
        return self.frequent[: min(max(self.target.vocabulary // 8, VOCABULARY[0]), VOCABULARY[1])].sort().values

    def begin(self, sample: Batch, counts: Tensor) -> None:
        super().begin(sample, counts)
        self.scale = (sample.states[sample.anchors[0], : -self.target.hidden].square().mean(0) + 1e-12).rsqrt()

    def tapped(self, batch: Batch, rows: Tensor | slice) -> Tensor:
        return batch.states[rows, : -self.target.hidden] * self.scale

    def vocabulary_maps(self) -> dict[str, Tensor]:
        vocabulary = self.vocabulary.cpu()
        scored = torch.zeros(self.target.vocabulary, dtype=torch.bool).index_fill(0, vocabulary, True)
        return {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": scored}


def normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=EPSILON)


def swiglu(x: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = functional.linear(x, gate_up).chunk(2, dim=1)
    return functional.silu(gate) * up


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
