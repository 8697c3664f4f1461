"""Prefixes that the user names: pinning one, and its file. The draft model's state goes along with the target's."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.bundle.archives import Section, checked, read_archive, write_archive
from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.cache.kv_cache import SequenceCache
from foretree.runtime.engines.base import Engine
from foretree.runtime.errors import ContextLengthError
from foretree.runtime.execution.prompts import cache_prefix
from foretree.runtime.execution.runner import ModelRunner

logger = logging.getLogger("foretree")


class Prefixes:
    def __init__(
        self, engine: Engine, runners: Mapping[str, ModelRunner], to_draft: Callable[[list[int]], list[int]]
    ) -> None:
        """`runners` are by role, the target first."""
        self._runners, self._to_draft = runners, to_draft
        # A file fits the same weights; and the same target graph, since that decides which hidden states are kept.
        used = {graph.weights.file for graph in engine.graphs.values() if graph.weights} | {
            engine.graphs["target"].file
        }
        self._identity = " ".join(sorted(engine.bundle.manifest.files[name].sha256 for name in used))

    def pin(self, tokens: list[int]) -> None:
        for role, cache in self._prefill(tokens):
            self._runners[role].kv_cache.pin(cache)

    def unpin(self, tokens: list[int] | None) -> None:
        for role, runner in self._runners.items():
            found = runner.kv_cache.unpin(None if tokens is None else CacheKey(self._tokens_for(role, tokens)))
            if role == "target" and tokens is not None and not found:
                logger.warning("no such prefix is pinned")

    def save(self, tokens: list[int], path: Path) -> None:
        def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
            for role, cache in self._prefill(tokens):
                yield f"{role}/tokens", np.array(cache.tokens, np.int32)
                yield from ((f"{role}/{name}", array) for name, array in self._runners[role].kv_cache.save(cache))

        write_archive(path, "prefix cache", self._identity, arrays())

    def load(self, path: Path) -> None:
        cache = None
        with read_archive(path, "prefix cache", self._identity) as archive:
            for role, runner in self._runners.items():
                arrays, kv_cache = Section(archive, role), runner.kv_cache
                key = CacheKey(checked(arrays["tokens"], np.int32, None, below=runner.spec.vocabulary).tolist())
                if len(key.tokens) <= kv_cache.context:
                    cache = kv_cache.acquire(key, among=_beside(cache, runner))
                    kv_cache.load(cache, key, arrays)
                    kv_cache.pin(cache)
                elif role == "target":  # a draft may split the text into more tokens, and then does without
                    size = f"{len(key.tokens)} tokens, more than the context of {kv_cache.context}"
                    raise ContextLengthError(f"the prefix in {path} has {size}")

    def _prefill(self, tokens: list[int]) -> Iterator[tuple[str, SequenceCache]]:
        cache = None
        for role, runner in self._runners.items():
            cache = cache_prefix(runner, self._tokens_for(role, tokens), _beside(cache, runner))
            yield role, cache

    def _tokens_for(self, role: str, tokens: list[int]) -> list[int]:
        return (tokens if role == "target" else self._to_draft(tokens))[: self._runners[role].kv_cache.context]


def _beside(target: SequenceCache | None, runner: ModelRunner) -> list[SequenceCache] | None:
    """The draft uses the sequence of the same index as the target."""
    return None if target is None else [runner.kv_cache.sequences[target.index]]
