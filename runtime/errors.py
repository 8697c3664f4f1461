"""The one error type."""


class ForetreeError(Exception):
    """Something that the user can cause and put right. Its message is one line."""

    def __init__(self, message: object) -> None:
        super().__init__(" ".join(str(message).split()))


def brief(value: object, most: int = 60) -> str:
    """A user's value, cut to fit in a message."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        text = f"this {type(value).__name__}"
    return text if len(text) <= most else text[: most - 3] + "..."
