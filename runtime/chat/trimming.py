"""Drops a conversation's oldest exchanges, so that an answer has room in the context."""

import bisect
from collections.abc import Mapping
from typing import Any

from foretree.runtime.chat.framing import Framing
from foretree.runtime.chat.messages import Message
from foretree.runtime.errors import ContextLengthError
from foretree.runtime.text.tokenizer import Tokenizer

INSTRUCTING = ("system", "developer")


def trim(
    messages: list[Message], options: Mapping[str, Any], tokenizer: Tokenizer, context: int, share: float
) -> tuple[list[Message], list[Message]]:
    """Those that stay, and those that go. System messages and the last exchange always stay.

    If any must go, the others may then fill only this `share` of the room that is left for them.
    """
    framing, wanted = Framing.parse(options), options.get("max_tokens")
    most = context - (min(wanted, context // 2) if isinstance(wanted, int) else context // 4)

    def since(start: int) -> list[Message]:
        return [message for message in messages[:start] if message["role"] in INSTRUCTING] + messages[start:]

    def size(start: int) -> int:
        try:
            return len(tokenizer.encode(since(start), framing, context).ids)
        except ContextLengthError:
            return context + 1

    if size(0) <= most or not (starts := [at for at, message in enumerate(messages) if message["role"] == "user"]):
        return messages, []
    least = size(starts[-1])
    target = least + share * (most - least)
    start = starts[bisect.bisect(starts, False, hi=len(starts) - 1, key=lambda start: size(start) <= target)]
    return since(start), [message for message in messages[:start] if message["role"] not in INSTRUCTING]
