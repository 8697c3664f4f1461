"""Fills the drafters' tables from the model's own text, so that the first request already gains from them."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from foretree.export.tuning.own_text import can_write
from foretree.export.tuning.prompts import UNFILTERED, everyday_prompts
from foretree.runtime.bundle.manifest import Manifest
from foretree.runtime.drafters.registry import TABLES
from foretree.runtime.model import MAX_SEQUENCES, internals_of, load

MOST_TOKENS = 16384
MOST_PRODUCTS = 3e13  # parameters times tokens: about a minute and a half on two cores
TOKENS_PER_PROMPT = 96
SMALL_DRAFT_RATIO = 6  # times fewer parameters than the target


def default_tokens(manifest: Manifest) -> int:
    """0 for a toy model, beside a draft that should make the tables idle, or where only stock operators could write."""
    parameters = manifest.target.parameters
    if (
        "cpu" not in manifest.backends
        or manifest.speech
        or not can_write(parameters, manifest.target.context)
        or _has_promising_draft(manifest)
    ):
        return 0
    return int(min(MOST_TOKENS, MOST_PRODUCTS / parameters / (4 if manifest.quant == "none" else 1)))


def _has_promising_draft(manifest: Manifest) -> bool:
    if (draft := manifest.draft) is None or draft.is_self:
        return False
    is_small = SMALL_DRAFT_RATIO * draft.parameters < manifest.target.parameters
    return draft.kind not in ("model", "pard") or (is_small and manifest.vocabulary_map is None)


def warm_tables(bundle: Path, manifest: Manifest, tokens: int, state: Path, advance: Callable[[int], object]) -> None:
    prompts, lock, cancel, left = enumerate(everyday_prompts()), threading.Lock(), threading.Event(), tokens
    backend = "cpu" if "cpu" in manifest.backends else "auto"
    context = min(manifest.target.context, 512)
    with load(bundle, backend=backend, context=context, max_sequences=MAX_SEQUENCES) as model:

        def write() -> None:
            nonlocal left
            count = 0
            while not cancel.is_set():
                with lock:
                    advance(min(count, max(0, left)))
                    if (left := left - count) <= 0:
                        return
                    seed, text = next(prompts)
                ids = model.tokenize(internals_of(model).tokenizer.as_question(text))
                sampling: dict[str, Any] = {"temperature": 0.7, "seed": seed, **UNFILTERED}
                watching: dict[str, Any] = {"drafter": TABLES, "tree": (), "cancel": cancel}
                result = model.generate(ids[-context // 2 :], max_tokens=TOKENS_PER_PROMPT, **sampling, **watching)
                count = max(1, len(result.tokens))

        with ThreadPoolExecutor(MAX_SEQUENCES) as pool:
            try:
                for writer in [pool.submit(write) for _ in range(MAX_SEQUENCES)]:
                    writer.result()
            finally:
                cancel.set()
        model.save_drafter_state(state)
    state.chmod(0o644)
