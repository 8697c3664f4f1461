"""Fill-in-the-middle: the tokens with which code models are shown the text on both sides of a gap."""

from collections.abc import Callable
from typing import NamedTuple


class InfillForm(NamedTuple):
    prefix: str
    suffix: str
    middle: str  # with none, the suffix comes first

    def write(self, before: str, after: str) -> str:
        if not self.middle:
            return self.suffix + after + self.prefix + before
        return self.prefix + before + self.suffix + after + self.middle


FORMS = [
    InfillForm("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    InfillForm("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillForm("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillForm("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),  # LFM
    InfillForm("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek Coder
    InfillForm("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillForm("[PREFIX]", "[SUFFIX]", ""),  # Codestral
]
# A model that was tuned for chat does not list these among its end tokens.
ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "▁<EOT>")


def infill_form(id_of: Callable[[str], int | None]) -> InfillForm | None:
    return next((form for form in FORMS if all(id_of(token) is not None for token in form if token)), None)
