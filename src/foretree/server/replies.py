"""Pieces of output in OpenAI's shapes: whole, or as events of a stream."""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from foretree.server.choices import Piece

LEAST_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]


class CompletionReply:
    prefix, whole_object, event_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, spell: Callable[[int], bytes], top: int) -> None:
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._spell, self._top = spell, top
        self._offsets = Counter[int]()

    def whole(self, pieces: list[Piece], usage: Json) -> Json:
        choices = [self._choice(index, piece, streaming=False) for index, piece in enumerate(pieces)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def event(self, index: int, piece: Piece) -> Json:
        return self._head | {"object": self.event_object, "choices": [self._choice(index, piece, streaming=True)]}

    def usage_event(self, usage: Json) -> Json:
        return self._head | {"object": self.event_object, "choices": [], "usage": usage}

    def _choice(self, index: int, piece: Piece, streaming: bool) -> Json:
        logprobs = None
        if piece.logprobs is not None:
            entries, offsets = self._entries(piece), []
            for entry in entries:
                offsets.append(self._offsets[index])
                self._offsets[index] += len(entry["token"])
            logprobs = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [
                    {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries
                ],
                "text_offset": offsets,
            }
        return {"index": index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _entries(self, piece: Piece) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            spelling = self._spell(token)
            return {
                "token": spelling.decode(errors="replace"),
                "logprob": max(LEAST_LOGPROB, logprob),
                "bytes": list(spelling),
            }

        return [
            entry(token, known[token])
            | {"top_logprobs": [entry(*pair) for pair in sorted(known.items(), key=lambda pair: -pair[1])[: self._top]]}
            for token, known in zip(piece.tokens, piece.logprobs or [], strict=True)
        ]


class ChatReply(CompletionReply):
    prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, index: int, piece: Piece, streaming: bool) -> Json:
        message: Json = {} if self._offsets[index] else {"role": "assistant"}
        self._offsets[index] += 1
        message["content"] = None if piece.calls and not piece.text.strip() else piece.text
        if piece.calls:
            message["tool_calls"] = [call | {"index": at} if streaming else call for at, call in enumerate(piece.calls)]
        return {
            "index": index,
            "delta" if streaming else "message": message,
            "logprobs": None if piece.logprobs is None else {"content": self._entries(piece)},
            "finish_reason": piece.finish_reason,
        }


def usage_of(pieces: list[Piece], choices_per_prompt: int) -> Json:
    prompts = [piece.stats for piece in pieces[::choices_per_prompt]]
    read, written = sum(stats.prompt_tokens for stats in prompts), sum(len(piece.tokens) for piece in pieces)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(stats.reused_tokens for stats in prompts)},
    }
