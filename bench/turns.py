"""Contestants that answer the same inputs in turn, so that a slow minute hits them all."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Runner = Callable[[Any], Iterable[tuple[str, int]]]  # yields the text and the token count of each piece


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float
    first_tokens: int  # in the first piece
    first_seconds: float


def timed(runner: Runner, given: Any) -> Answer:
    time.sleep(0.2)  # until the last contestant's threads have stopped spinning
    start = time.perf_counter()
    times, texts, counts = zip(*((time.perf_counter() - start, *piece) for piece in runner(given)), strict=True)
    return Answer("".join(texts), sum(counts), times[-1], counts[0], times[0])


def take_turns(runners: Mapping[str, Runner], inputs: Iterable[Any]) -> dict[str, list[Answer]]:
    answers: dict[str, list[Answer]] = {name: [] for name in runners}
    for given in inputs:
        for name, runner in runners.items():
            answers[name].append(answer := timed(runner, given))
            print(f"{name}: {answer.seconds:.2f} s, {answer.tokens} tokens", file=sys.stderr)
    return answers


def pieces_of(chunks: Iterable[Any]) -> Iterator[tuple[str, int]]:
    return ((chunk.text, len(chunk.tokens)) for chunk in chunks)


def whole_rate(answers: list[Answer]) -> float:
    return sum(own.tokens for own in answers) / sum(own.seconds for own in answers)


def decode_rate(answers: list[Answer]) -> float:
    """The tokens after the first over the time after it."""
    tokens = sum(own.tokens - own.first_tokens for own in answers)
    return tokens / sum(own.seconds - own.first_seconds for own in answers)


def require_same_text(answers: Mapping[str, list[Answer]]) -> None:
    plain, drafted = ([own.text for own in answers[name]] for name in ("foretree", "foretree+auto"))
    if plain != drafted:
        raise SystemExit("drafting changed the text")
