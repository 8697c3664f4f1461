"""The second part of a training: fits a student to the target's distributions, by the clock."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from foretree.export.progress import bar
from foretree.runtime.bundle.files import replacing
from foretree.runtime.errors import ForetreeError
from foretree.train.acceptance import measure
from foretree.train.batches import Batch, pack, shuffled_batches
from foretree.train.corpus import Corpus
from foretree.train.optimizer import Muon
from foretree.train.recording import Document
from foretree.train.students.base import Student
from foretree.train.workspace import Workspace

BATCH_TOKENS = 1536
RATE, VECTOR_RATE, DECAY = 0.008, 0.004, 0.15
WARM_UP_STEPS, COOLING_SHARE = 8, 0.7
STATE_WEIGHT = 2.0  # of the predicted state's squared error, beside the cross-entropy
# The loss scores the commonest tokens, the batch's own, and a few others.
COMMON_TOKENS, OTHER_TOKENS = 2560, 512
SAMPLE_TOKENS = 32768  # that a student's start is worked out from
CHECKPOINT_SECONDS, CHECKS = 120, 8
CHECKPOINT = "student.pt"


class Fitting:
    def __init__(self, student: Student, corpus: Corpus, work: Workspace, logit_cap: float, device: str) -> None:
        self.student, self._device = student.to(device), device
        self._corpus, self._work, self._cap = corpus, work, logit_cap
        matrices, vectors = ([each for each in student.parameters() if each.ndim == rank] for rank in (2, 1))
        self._optimizers = [Muon(matrices, RATE, DECAY), torch.optim.Adam(vectors, VECTOR_RATE, betas=(0.9, 0.98))]
        self.steps, self._began = 0, work.seconds
        if (path := work.folder / CHECKPOINT).exists():
            self._restore(path)
        else:
            self._begin(corpus.training)
        self._readout = student.readout(torch.arange(len(student.frequent), device=device))

    def run(self, until: float, progress: bool) -> None:
        """The learning rate falls to 0 as the workspace's clock nears `until`. There is at least one step."""
        work, student, span = self._work, self.student, max(until - self._began, 1e-3)
        batches = shuffled_batches(self._corpus.training, BATCH_TOKENS, student.shares, self.steps, self._device)
        saved = checked = work.seconds
        notes: dict[str, str] = {}
        with bar("learning", 1, progress) as shown:
            while (left := (until - work.seconds) / span) > 0 or not self.steps:
                rate = min((self.steps + 1) / WARM_UP_STEPS, 1, max(left, 0) / COOLING_SHARE)
                notes["loss"] = f"{self._step(next(batches), rate):.2f}"
                if progress and work.seconds - checked > max(span / CHECKS, CHECKPOINT_SECONDS):
                    notes["held out"] = f"{measure(student, self._corpus.held_out).tokens_per_round:.2f} tokens a round"
                    checked = work.seconds
                if work.seconds - saved > CHECKPOINT_SECONDS:
                    self._save()
                    saved = work.seconds
                shown.set_postfix_str(", ".join(map(" ".join, notes.items())), refresh=False)
                shown.update(min(1, 1 - (until - work.seconds) / span) - shown.n)
        self._save()

    def _begin(self, documents: Sequence[Document]) -> None:
        written = torch.cat([document.tokens[document.start :] for document in documents])
        count = max(1, len(documents) * SAMPLE_TOKENS // sum(len(document.tokens) for document in documents))
        contexts = [[document] for document in random.Random(0).sample(documents, min(count, len(documents)))]
        sample = pack(contexts, [1.0] * len(self.student.shares), random.Random(0), self._device)
        if not len(sample.anchors[-1]):
            raise ForetreeError("the model ends its answers at once, so there is no text to learn from")
        self.student.begin(sample, written.bincount(minlength=len(self.student.frequent)).to(self._device))

    def _step(self, batch: Batch, rate: float) -> float:
        with torch.autocast(torch.device(self._device).type, torch.bfloat16, enabled=_has_bf16(self._device)):
            loss = self._loss(batch)
        if not loss.isfinite():
            raise ForetreeError("the loss is not finite: the model's states overflow, so try another --backend")
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1
        return loss.item()

    def _loss(self, batch: Batch) -> Tensor:
        student, frequent = self.student, self.student.frequent
        others = frequent[torch.randint(min(len(frequent), 8 * COMMON_TOKENS), [OTHER_TOKENS])]
        readout = self._readout[torch.cat([frequent[:COMMON_TOKENS], batch.following, others]).unique()]
        answers = [anchors + 1 + step for step, anchors in enumerate(batch.anchors)]
        rows, places = torch.cat(answers).unique(return_inverse=True)
        truth = linear(student.final(batch)[rows], student.whitening).float()
        teacher = linear(truth, readout).float()
        teacher = (self._cap * torch.tanh(teacher / self._cap) if self._cap else teacher).softmax(1)
        predicted = torch.cat(student(batch)).float()
        errors = cross_entropy(linear(predicted, readout).float(), teacher[places], reduction="sum")
        return (errors + STATE_WEIGHT * (predicted - truth[places]).square().mean(1).sum()) / max(1, len(places))

    def _save(self) -> None:
        state = {"student": self.student.state_dict(), "optimizers": [each.state_dict() for each in self._optimizers]}
        with replacing(self._work.folder / CHECKPOINT) as path:
            torch.save(state | {"steps": self.steps, "began": self._began}, path)
        self._work.note_time()

    def _restore(self, path: Path) -> None:
        try:
            state: dict[str, Any] = torch.load(path, self._device, weights_only=True)
            self.student.load_state_dict(state["student"])
            for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(own)
            self.steps, self._began = int(state["steps"]), float(state["began"])
        except Exception as error:  # torch raises many kinds
            raise ForetreeError(f"{path} is damaged: delete it, and the training starts again from its text") from error


def _has_bf16(device: str) -> bool:
    if device != "cpu":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
