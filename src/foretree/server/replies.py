"""Deltas of output in OpenAI's shapes: whole, or as events of a stream."""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from foretree.server.choices import Delta

LEAST_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]


class CompletionReply:
    prefix, whole_object, event_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, spell: Callable[[int], bytes], top: int) -> None:
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._spell, self._top = spell, top
        self._offsets = Counter[int]()

    def whole(self, deltas: list[Delta], usage: Json) -> Json:
        choices = [self._choice(index, delta, streaming=False) for index, delta in enumerate(deltas)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def event(self, index: int, delta: Delta) -> Json:
        return self._head | {"object": self.event_object, "choices": [self._choice(index, delta, streaming=True)]}

    def usage_event(self, usage: Json) -> Json:
        return self._head | {"object": self.event_object, "choices": [], "usage": usage}

    def _choice(self, index: int, delta: Delta, streaming: bool) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            entries, offsets = self._entries(delta), []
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
        return {"index": index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _entries(self, delta: Delta) -> list[Json]:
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
            for token, known in zip(delta.tokens, delta.logprobs or [], strict=True)
        ]


class ChatReply(CompletionReply):
    prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, index: int, delta: Delta, streaming: bool) -> Json:
        message: Json = {} if self._offsets[index] else {"role": "assistant"}
        self._offsets[index] += 1
        message["content"] = None if delta.calls and not delta.text.strip() else delta.text
        if delta.calls:
            message["tool_calls"] = [call | {"index": at} if streaming else call for at, call in enumerate(delta.calls)]
        return {
            "index": index,
            "delta" if streaming else "message": message,
            "logprobs": None if delta.logprobs is None else {"content": self._entries(delta)},
            "finish_reason": delta.finish_reason,
        }


def usage_of(deltas: list[Delta], choices_per_prompt: int) -> Json:
    prompts = [delta.stats for delta in deltas[::choices_per_prompt]]
    read, written = sum(stats.prompt_tokens for stats in prompts), sum(len(delta.tokens) for delta in deltas)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(stats.reused_tokens for stats in prompts)},
    }
