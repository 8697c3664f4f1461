"""How far a student's guesses would be accepted on a text, in a chain of its greedy choices."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from foretree.train.batches import pack
from foretree.train.recording import Document
from foretree.train.students.base import Student


@dataclass(frozen=True)
class Acceptance:
    tokens_per_round: float  # as `generate(tree=(1, 1, 1))` would count, but for the prompt's own round
    by_depth: list[float]  # how often each guess is right if those before it are


@torch.no_grad()
def measure(student: Student, documents: Sequence[Document]) -> Acceptance:
    vocabulary, depth = student.vocabulary, len(student.shares)
    readout, tokens, rounds, runs = student.readout(vocabulary), 0, 0, []
    for document in documents:
        batch = pack([[document]], [1.0] * depth, random.Random(0), str(vocabulary.device))
        run = torch.zeros_like(batch.following)  # of right guesses, from each row
        for step, (anchors, predicted) in enumerate(zip(batch.anchors, student(batch), strict=True)):
            right = vocabulary[(predicted @ readout.T).argmax(1)] == batch.following[anchors + 1 + step]
            run[anchors] += right & (run[anchors] == step)
        runs.append(run[batch.anchors[0]])
        root, last = document.start, len(document.tokens) - 1
        tokens += last - root
        while root < last:
            root, rounds = root + 1 + int(run[root - 1]), rounds + 1
    reached = [int((torch.cat(runs) >= length).sum()) for length in range(depth + 1)]
    return Acceptance(
        tokens / rounds if rounds else 1.0, [reached[at + 1] / max(1, reached[at]) for at in range(depth)]
    )
