"""Finds which sublayers the target can best do without when it drafts for itself, on text of its own."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foretree.export.checkpoint.drafts import Draft
from foretree.export.checkpoint.source import SourceModel
from foretree.export.progress import bar
from foretree.export.tuning.prompts import everyday_prompts
from foretree.runtime.bundle.archives import write_archive
from foretree.runtime.bundle.manifest import DraftSpec
from foretree.runtime.cache.kv_cache import Row
from foretree.runtime.drafters.neural.skipping import SkipDrafter, best_speedup
from foretree.runtime.errors import ForetreeError
from foretree.runtime.execution.prompts import cache_prefix
from foretree.runtime.internals import Internals
from foretree.runtime.model import MAX_SEQUENCES, Model, internals_of, load

SKIPPED_SHARE = 0.45  # of the sublayers
SWAPS_PER_SUBLAYER = 1.5
WINDOW, WINDOWS = 16, 3  # tokens of each answer: the last window is searched on, and the others measure the result
EXAMPLES_PER_SET = 16
LEAST_SPEEDUP = 1.05

Kept = NDArray[np.bool_]


def write_skip_sets(bundle: Path, path: Path, target: SourceModel, draft: Draft, progress: bool) -> DraftSpec:
    """Returns the draft's spec, which now tell whether any set pays."""
    count, sets, agreement = 2 * target.sizes.layers, list[Kept](), list[float]()
    examples, labels = np.zeros((0, 0), np.float32), np.zeros(0, np.int32)
    steps = max(1, draft.skip_sets * (count - 4 + int(SWAPS_PER_SUBLAYER * count)))
    with (
        load(bundle, context=min(target.sizes.context, 512), max_sequences=MAX_SEQUENCES) as model,
        bar("choosing sublayers", steps, progress) as shown,
    ):
        prompts = _prompts(model, EXAMPLES_PER_SET * draft.skip_sets if draft.skip_sets > 1 else MAX_SEQUENCES)
        groups = [prompts]
        if draft.skip_sets > 1:
            examples = np.stack([_last_state(model, prompt) for prompt in prompts])
            labels = _clusters(examples, draft.skip_sets)
            groups = [[prompts[at] for at in np.flatnonzero(labels == label)] for label in range(labels.max() + 1)]
        for group in groups:
            trial = _Trial(internals_of(model), [prompt + _answer(model, prompt) for prompt in group[:MAX_SEQUENCES]])
            if draft.skip_sets:
                found = [_search(trial, count, shown.update)]
            else:
                found = [np.arange(count) < 2 * layer for layer in (target.head.taps if target.head else ())]
            sets, agreement = sets + found, agreement + trial.agreement(found)
        shown.update(steps - shown.n)
    shares = [_share(target, kept) for kept in sets]
    arrays = {"kept": sets, "shares": shares, "agreement": agreement, "examples": examples, "labels": labels}
    write_archive(path, "skip sets", "", [(name, np.asarray(values)) for name, values in arrays.items()])
    path.chmod(0o644)
    # With free rows, since the bundle may run anywhere. The policy prices them on the device.
    speedup, right, share = max((best_speedup(*pair, 0), *pair) for pair in zip(agreement, shares, strict=True))
    if progress:
        verdict = f"at most {speedup:.2f}x" if speedup >= LEAST_SPEEDUP else 'no gain, so "auto" leaves it off'
        print(
            f"The best draft is right {right:.0%} of the time, for {share:.0%} of a pass: {verdict}.", file=sys.stderr
        )
    return draft.spec.model_copy(update={"pays": speedup >= LEAST_SPEEDUP})


class _Trial:
    """Lets the target read some texts, and then drafts a window of each with sublayers left out."""

    def __init__(self, internals: Internals, texts: list[list[int]]) -> None:
        drafter, target = internals.registry.neural, internals.loop.target
        assert isinstance(drafter, SkipDrafter)
        self._drafter, self._kv_cache, self._most = drafter, target.kv_cache, target.max_picks
        self._kv_cache.clear()
        self._texts = dict(zip(self._kv_cache.sequences, texts, strict=False))
        for cache, text in self._texts.items():
            target.prefill(cache, text[: -WINDOW - 1])

    def score(self, kept: Kept) -> float:
        """The mean chance given to the right token, which is steadier than how often it is the first guess."""
        right, chances = self._draft(kept)
        return float((right * chances).sum(1).mean())

    def agreement(self, sets: list[Kept]) -> list[float]:
        """On the windows before the one that was searched on. This ends the trial."""
        outcomes = []
        for _ in range(WINDOWS - 1):
            for cache in self._texts:
                self._kv_cache.rewind(cache, max(0, cache.length - WINDOW))
            outcomes.append([self._draft(kept)[0][:, 0].mean() for kept in sets])
        return np.mean(outcomes, axis=0).tolist()  # type: ignore[no-any-return]

    def _draft(self, kept: Kept) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        rows, answers, guesses, chances = list[Row](), list[int](), [], []
        for cache, text in self._texts.items():
            window = text[cache.length :][: WINDOW + 1]
            rows += [Row(cache, slot, True) for slot in self._kv_cache.begin(cache, window[:-1])]
            answers += window[1:]
        for start in range(0, len(rows), self._most):
            buffers = self._drafter.run_rows(some := rows[start : start + self._most], kept)
            guesses += buffers["guesses"].host[: len(some)].tolist()
            chances += buffers["chances"].host[: len(some)].tolist()
        return np.array(guesses) == np.array(answers)[:, None], np.nan_to_num(chances)


def _search(trial: _Trial, count: int, advance: Callable[[int], object]) -> Kept:
    """Skips the sublayers that are least missed alone, and then tries random swaps. The outer layers always run."""

    def score(kept: Kept) -> float:
        advance(1)
        return trial.score(kept)

    inner, chooser = np.arange(2, count - 2), np.random.default_rng(0)
    alone = np.array([score(np.arange(count) != at) for at in inner])
    skipped = inner[np.argsort(-alone)[: min(round(SKIPPED_SHARE * count), len(inner) - 1)]]
    best, best_score = ~np.isin(np.arange(count), skipped), -1.0
    for attempt in range(int(SWAPS_PER_SUBLAYER * count)):
        kept = best.copy()
        if attempt:
            kept[[chooser.choice(inner[best[inner]]), chooser.choice(inner[~best[inner]])]] = False, True
        if (own := score(kept)) > best_score:
            best, best_score = kept, own
    return best


def _prompts(model: Model, count: int) -> list[list[int]]:
    if (room := model.context - WINDOW * WINDOWS - 1) < 2:
        raise ForetreeError(f"a model needs a context of over {WINDOW * WINDOWS + 2} tokens to draft for itself")
    texts = itertools.islice(everyday_prompts(), 0, 3 * count, 3)
    return [model.tokenize(internals_of(model).tokenizer.as_question(text))[-room:] for text in texts]


def _answer(model: Model, prompt: list[int]) -> list[int]:
    count = WINDOW * WINDOWS + 1
    return model.generate(
        prompt, max_tokens=count, temperature=0, repetition_penalty=1, ignore_eos=True, drafter="off"
    ).tokens


def _last_state(model: Model, prompt: list[int]) -> NDArray[np.float32]:
    """L2-normalised."""
    state = cache_prefix(internals_of(model).loop.target, prompt).states[-1]
    return state / (np.linalg.norm(state) or 1)  # type: ignore[no-any-return]


def _clusters(points: NDArray[np.float32], count: int) -> NDArray[np.int32]:
    """Spherical k-means, started from points far apart. No label is left unused."""
    centres = points[:1]
    while len(centres) < count:
        centres = np.vstack([centres, points[(points @ centres.T).max(1).argmin()]])
    for _ in range(20):
        labels = np.unique((points @ centres.T).argmax(1), return_inverse=True)[1]
        centres = np.stack([points[labels == label].sum(0) for label in range(labels.max() + 1)])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-9)
    return labels.astype(np.int32)


def _share(target: SourceModel, kept: Kept) -> float:
    """Of the weights that a whole pass reads."""
    sizes, parts = target.sizes, target.model.parts
    attention = 2 * sizes.hidden * sizes.head_dim * (sizes.heads + sizes.kv_heads)
    layer = sum(parameter.numel() for parameter in parts.blocks[0].parameters())
    weights, output = np.tile([attention, layer - attention], sizes.layers), parts.output.weight.numel()
    return float((weights @ kept + output) / (weights.sum() + output))
