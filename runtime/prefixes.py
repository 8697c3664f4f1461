"""Saves the KV cache of a prompt to a file, and puts it back: the target's, and the draft model's."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretree.runtime.archives import checked, read_archive, write_archive
from foretree.runtime.decoder import Decoder
from foretree.runtime.errors import ForetreeError
from foretree.runtime.feeds import CACHE_BLOCK


def save_prefix(path: Path, owner: str, texts: Mapping[str, tuple[Decoder, list[int]]]) -> None:
    """`texts` holds each role's decoder, and the prompt in its vocabulary."""

    def arrays() -> Iterator[tuple[str, NDArray[Any]]]:
        for role, (decoder, tokens) in texts.items():
            tokens, lane = tokens[: decoder.context], decoder.lanes[0]
            decoder.reuse(lane, tokens)
            # The last block is stored whole, and must hold nothing of earlier requests.
            del lane.tokens[len(tokens) // CACHE_BLOCK * CACHE_BLOCK :]
            for name in decoder.caches:
                tail = decoder.read_cache(name, lane, len(tokens) // CACHE_BLOCK * CACHE_BLOCK, len(tokens))
                decoder.write_cache(name, lane, len(tokens) // CACHE_BLOCK * CACHE_BLOCK, len(tokens), tail * 0)
            while unread := tokens[len(lane.tokens) :]:
                decoder.prefill(lane, unread[: decoder.span])
            yield f"{role}/tokens", np.array(tokens, np.int32)
            if decoder.keeps_states:
                yield f"{role}/states", lane.states[: len(tokens)]
            for name in decoder.caches:
                yield f"{role}/{name}", decoder.read_cache(name, lane, 0, len(tokens))

    write_archive(path, "prefix cache", owner, arrays())


def load_prefix(path: Path, owner: str, decoders: Mapping[str, Decoder]) -> None:
    with read_archive(path, "prefix cache", owner) as arrays:
        for role, decoder in decoders.items():
            tokens = checked(arrays[f"{role}/tokens"], np.int32, None, below=decoder.facts.vocabulary).tolist()
            if len(tokens) > decoder.context:
                if role == "draft":
                    continue
                raise ForetreeError(
                    f"the prefix in {path} has {len(tokens)} tokens, more than the context of {decoder.context}"
                )
            lane = decoder.lanes[0]
            lane.tokens.clear()
            for name in decoder.caches:
                decoder.write_cache(name, lane, 0, len(tokens), checked(arrays[f"{role}/{name}"], np.uint8, None, None))
            if decoder.keeps_states:
                lane.states[: len(tokens)] = checked(arrays[f"{role}/states"], np.float32, len(tokens), None)
            lane.tokens = tokens
