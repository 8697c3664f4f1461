"""Cuts a window's tokens into segments at its timestamps, and finds where the next window starts."""

import itertools
from typing import NamedTuple

from foretree.runtime.bundle.speech import FRAMES_PER_TIMESTAMP


class Span(NamedTuple):
    tokens: slice
    start: int  # in frames, from the window's first
    end: int


class Cut(NamedTuple):
    spans: list[Span]
    resume: int | None  # the frame from which an unfinished segment is to be heard again


def cut_window(tokens: list[int], first_timestamp: int, frames: int) -> Cut:
    """`tokens` lacks the end token, and `frames` of the window held sound."""
    is_time = [token >= first_timestamp for token in tokens]

    def frame_at(index: int) -> int:
        return max(0, tokens[index] - first_timestamp) * FRAMES_PER_TIMESTAMP

    # Two timestamps in a row close one segment and open the next.
    openings = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not openings:
        closing = max(itertools.compress(range(len(tokens)), is_time), default=None)
        return Cut([Span(slice(0, len(tokens)), 0, frames if closing is None else frame_at(closing) or frames)], None)
    is_finished = is_time[-2:] == [False, True]
    bounds = [0, *openings, len(tokens)] if is_finished else [0, *openings]
    spans = [
        Span(slice(start, stop), frame_at(start), frame_at(stop - 1)) for start, stop in itertools.pairwise(bounds)
    ]
    return Cut(spans, None if is_finished else spans[-1].end or None)  # from 0, it would hear the same for ever
