"""Errors. The type says whose fault it is: an `EngineError` is not the caller's, and all others are."""


class ForetreeError(Exception):
    """The base of every error that Foretree raises. Its message is one line."""

    def __init__(self, message: object) -> None:
        super().__init__(" ".join(str(message).split()))


class ContextLengthError(ForetreeError):
    """The prompt does not fit the context."""


class GrammarError(ForetreeError):
    """A JSON schema, regex or grammar is invalid, cannot be satisfied, or costs too much to enforce."""


class EngineError(ForetreeError):
    """The request was valid, and running it failed: in a graph, on the device, or in Foretree itself."""


def brief(value: object, most: int = 60) -> str:
    """A user's value, cut to fit in a message."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        text = f"this {type(value).__name__}"
    return text if len(text) <= most else text[: most - 3] + "..."
