"""The forms in which models mark a thought or a call. Both the parser and the grammar of a reply are made from them."""

from dataclasses import dataclass
from typing import NamedTuple

from foretree.runtime.chat.literals import GEMMA_QUOTES
from foretree.runtime.chat.notations import (
    Calls,
    GemmaCall,
    JsonCalls,
    NamedJson,
    Notation,
    PythonCalls,
    TaggedArguments,
)


class ThoughtForm(NamedTuple):
    open: str
    close: str


@dataclass(frozen=True)
class CallForm:
    name: str
    open: str
    close: str
    notation: Notation
    leading: bool = False  # so common in prose that it is a call only where no words came before

    @property
    def is_tagged(self) -> bool:
        """Whether its opening could be nothing but the start of a call."""
        return not (self.leading or self.open.isalpha() or not self.open)

    def write(self, calls: Calls) -> str:
        return "".join(self.open + piece + self.close for piece in self.notation.write(calls))


THOUGHT_FORMS = [
    ThoughtForm("<think>", "</think>"),
    ThoughtForm("[THINK]", "[/THINK]"),
    ThoughtForm("<|channel>thought", "<channel|>"),
    ThoughtForm("<seed:think>", "</seed:think>"),
    ThoughtForm("<|START_THINKING|>", "<|END_THINKING|>"),
]

JSON, JSON_LIST = JsonCalls(), JsonCalls(listed=True)
_QWEN = TaggedArguments("<function=", ">", "<parameter=", (">",), "</parameter>", "</function>", own_lines=True)
_QWEN_UNWRAPPED = TaggedArguments("", ">", "<parameter=", (">",), "</parameter>", "</function>", own_lines=True)
_GLM = TaggedArguments("", "", "<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>", "</tool_call>")
_MINICPM = TaggedArguments("", '">', '<param name="', ('">',), "</param>", "</function>")
_MISTRAL = NamedJson("", "[ARGS]", r"(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?")
_DEEPSEEK_CALL, _DEEPSEEK_SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
_DEEPSEEK_R1 = NamedJson(f"function{_DEEPSEEK_SEPARATOR}", "\n```json\n", "```json")

TAGGED_JSON = CallForm("tagged JSON", "<tool_call>", "</tool_call>", JSON)
BARE_JSON = CallForm("bare JSON", "", "", JsonCalls(bare=True), leading=True)

# Of those with one opening tag, the first is assumed for a model that has the tag and does not show its form.
CALL_FORMS = [
    CallForm("Python", "<|tool_call_start|>", "<|tool_call_end|>", PythonCalls()),
    CallForm("Gemma's notation", "<|tool_call>", "<tool_call|>", GemmaCall(GEMMA_QUOTES[0])),
    CallForm("Gemma's notation", "<start_function_call>", "<end_function_call>", GemmaCall(GEMMA_QUOTES[1])),
    CallForm("Mistral's JSON", "[TOOL_CALLS]", "", JSON_LIST),
    CallForm("Mistral's name and JSON", "[TOOL_CALLS]", "", _MISTRAL),
    CallForm("tagged JSON", "<|tool_call|>", "<|/tool_call|>", JSON_LIST),
    TAGGED_JSON,
    CallForm("Qwen's XML", "<tool_call>", "</tool_call>", _QWEN),
    CallForm("GLM's XML", "<tool_call>", "", _GLM),
    CallForm("Llama's JSON", "<|python_tag|>", "", JSON),
    CallForm("tagged JSON", "<tool_calls>", "</tool_calls>", JSON_LIST),
    CallForm("tagged JSON", "<TOOLCALL>", "</TOOLCALL>", JSON_LIST),
    CallForm("Qwen's XML", "<seed:tool_call>", "</seed:tool_call>", _QWEN),
    CallForm("Llama's name and JSON", "<function=", "</function>", NamedJson("", ">")),
    CallForm("Qwen's XML", "<function=", "</tool_call>", _QWEN_UNWRAPPED),
    CallForm("MiniCPM's XML", '<function name="', "", _MINICPM),
    CallForm("DeepSeek's", _DEEPSEEK_CALL, "<｜tool▁call▁end｜>", NamedJson("", _DEEPSEEK_SEPARATOR)),
    CallForm("DeepSeek's", _DEEPSEEK_CALL, "```<｜tool▁call▁end｜>", _DEEPSEEK_R1),
    CallForm("tagged JSON", "functools", "", JSON_LIST),
    CallForm("fenced Python", "```tool_code", "```", PythonCalls()),
    CallForm("fenced JSON", "```tool_call", "```", JSON),
    CallForm("fenced JSON", "```json", "```", JsonCalls(bare=True), leading=True),
    BARE_JSON,
    CallForm("bare JSON", "", "", JsonCalls(bare=True, name_last=True), leading=True),
    CallForm("bare Python", "", "", PythonCalls(bare=True), leading=True),
]

WRAPPERS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")  # around a row of calls, each of which has its own tags

# Special tokens are left out of a reply's text. Those that occur in here are kept for its parser.
MARKUP = " ".join(
    [
        *(tag for form in THOUGHT_FORMS for tag in form),
        *(tag for form in CALL_FORMS for tag in (form.open, form.close)),
        *(str(part) for form in CALL_FORMS for part in vars(form.notation).values()),
        *WRAPPERS,
        "[CALL_ID]",
    ]
)
