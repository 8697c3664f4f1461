"""Text that a model writes itself, so that its weights are rounded for the inputs that they really meet."""

import itertools
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from foretree import kernels
from foretree.export.tuning.prompts import UNFILTERED, everyday_prompts
from foretree.runtime.model import MAX_SEQUENCES, Model, internals_of, load

# A text's tokens are much alike, so many short texts teach more than a few long ones.
TEXT_TOKENS, FREE_TOKENS = 128, 64  # with a question, and from a random first token
TEMPERATURE = 0.9
LEAST_WRITER = 10**7  # parameters: a smaller model is a toy, whose text would teach nothing


def can_write(parameters: int, context: int) -> bool:
    """Stock operators would take too long."""
    return parameters >= LEAST_WRITER and context >= TEXT_TOKENS and bool(kernels.instruction_sets())


def write_own_texts(bundle: Path, tokens: int, advance: Callable[[int], object]) -> list[list[int]]:
    """About this many tokens. They depend on the bundle alone, not on the machine."""
    cancel = threading.Event()
    with (
        load(bundle, context=TEXT_TOKENS, max_sequences=MAX_SEQUENCES) as model,
        ThreadPoolExecutor(MAX_SEQUENCES) as pool,
    ):

        def continued(seed: int, start: list[int], length: int) -> list[int]:
            options = {"temperature": TEMPERATURE, "seed": seed, "ignore_eos": True, "drafter": "off", **UNFILTERED}
            return start + model.generate(start, max_tokens=length - len(start), cancel=cancel, **options).tokens

        texts = []
        try:
            for job in [pool.submit(continued, seed, *own) for seed, own in enumerate(_starts(model, tokens))]:
                texts.append(job.result())
                advance(len(texts[-1]))
        finally:
            cancel.set()
    return texts


def _starts(model: Model, tokens: int) -> Iterator[tuple[list[int], int]]:
    """Each with the length of its text. Half of the tokens go to questions and their answers."""
    tokenizer, chooser = internals_of(model).tokenizer, random.Random(0)
    opening = model.tokenize("a")[:-1]  # whatever the tokenizer begins a text with
    for question in itertools.islice(everyday_prompts(), tokens // TEXT_TOKENS // 2):
        yield model.tokenize(tokenizer.as_question(question))[: TEXT_TOKENS * 3 // 4] or [0], TEXT_TOKENS
        for _ in range(TEXT_TOKENS // FREE_TOKENS):
            yield [*opening, chooser.randrange(model.info.vocabulary)], FREE_TOKENS
