"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]
Logprobs = list[dict[int, float]]


@dataclass
class Stats:
    prompt_tokens: int = 0
    reused_tokens: int = 0  # of the prompt, found in the cache
    rounds: int = 0  # passes of the target that emitted tokens
    drafted: int = 0  # guesses that the target checked
    accepted: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    drafter_failures: int = 0  # drafters that failed, and were dismissed from this request


@dataclass(frozen=True)
class Chunk:
    """One round's output. Only the last chunk has a finish reason."""

    text: str
    tokens: list[int]
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    stats: Stats  # so far


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]
    logprobs: Logprobs | None
    finish_reason: FinishReason
    stats: Stats


def result_of(chunks: list[Chunk]) -> Result:
    last = chunks[-1]
    assert last.finish_reason is not None
    return Result(
        text="".join(chunk.text for chunk in chunks),
        tokens=[token for chunk in chunks for token in chunk.tokens],
        logprobs=None if last.logprobs is None else [entry for chunk in chunks for entry in chunk.logprobs or []],
        finish_reason=last.finish_reason,
        stats=last.stats,
    )
