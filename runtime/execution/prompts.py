"""Passes over a whole text outside any request: to score it, or to put it in the cache."""

from collections.abc import Callable, Collection
from typing import TypeVar

from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.cache.kv_cache import SequenceCache
from foretree.runtime.errors import EngineError
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.sampling.sampler import top_logprobs

T = TypeVar("T")


def score(runner: ModelRunner, tokens: list[int]) -> list[float]:
    """The log-probability of each token after the first."""

    def attempt() -> list[float]:
        cache, scores = runner.kv_cache.acquire(CacheKey([])), []
        for start in range(0, len(tokens) - 1, runner.max_picks):
            following = tokens[start + 1 : start + 1 + runner.max_picks]
            runner.prefill(cache, tokens[start : start + len(following)], picks=len(following))
            for pick, token in enumerate(following):
                runner.require_finite(pick, token)
                scores.append(top_logprobs(runner.buffers["logits"].fetch(pick), token, 0)[token])
        return scores

    return _on_a_clean_cache(runner, attempt)


def cache_prefix(
    runner: ModelRunner, tokens: list[int], among: Collection[SequenceCache] | None = None
) -> SequenceCache:
    """A cache that holds just these tokens, and all of them."""

    def attempt() -> SequenceCache:
        cache = runner.kv_cache.acquire(CacheKey(tokens[:-1]), among=among)
        runner.kv_cache.rewind(cache, runner.kv_cache.whole(cache, cache.length))
        runner.prefill(cache, tokens[cache.length :], picks=1)
        runner.require_finite(0, 0)
        return cache

    return _on_a_clean_cache(runner, attempt)


def _on_a_clean_cache(runner: ModelRunner, attempt: Callable[[], T]) -> T:
    """A first failure may come from a NaN that another text left in the cache."""
    try:
        return attempt()
    except EngineError:
        runner.kv_cache.scrub()
    try:
        return attempt()
    except EngineError:
        runner.kv_cache.scrub()
        raise
