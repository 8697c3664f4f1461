"""Text that a model writes itself, so that its weights are rounded for the inputs that they really meet."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from foretree.export.tuning.prompts import TOPICS, UNFILTERED, everyday_prompts
from foretree.runtime.model import MAX_SEQUENCES, Model, internals_of, load

TEXT_TOKENS = 128  # many short texts cover more subjects than a few long ones
TEMPERATURE = 0.9


def write_own_texts(bundle: Path, tokens: int, advance: Callable[[int], object]) -> list[list[int]]:
    """About this many tokens. They depend on the bundle alone, not on the machine."""
    cancel = threading.Event()
    with (
        load(bundle, context=TEXT_TOKENS, max_sequences=MAX_SEQUENCES) as model,
        ThreadPoolExecutor(MAX_SEQUENCES) as pool,
    ):

        def continued(seed: int, start: list[int]) -> list[int]:
            options = {"temperature": TEMPERATURE, "seed": seed, "ignore_eos": True, "drafter": "off", **UNFILTERED}
            return start + model.generate(start, max_tokens=TEXT_TOKENS - len(start), cancel=cancel, **options).tokens

        texts = []
        try:
            for text in pool.map(continued, range(tokens // TEXT_TOKENS), _starts(model)):
                texts.append(text)
                advance(len(text))
        finally:
            cancel.set()
    return texts


def _starts(model: Model) -> Iterator[list[int]]:
    """Questions and plain prose in turn."""
    topics = itertools.cycle(topic.strip() for topic in TOPICS.split(";"))
    for question, topic in zip(everyday_prompts(), topics, strict=False):
        for prompt in internals_of(model).tokenizer.as_question(question), topic[0].upper() + topic[1:]:
            yield model.tokenize(prompt)[: TEXT_TOKENS * 3 // 4] or [0]
