"""Turns the arguments of `generate` into a request. This runs on the caller's thread, so that it holds nobody up."""

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from foretree.runtime.bundle.manifest import Text
from foretree.runtime.drafters.base import Drafter
from foretree.runtime.drafters.registry import DrafterRegistry
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.request.options import Options
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.scheduler import Request
from foretree.runtime.text.tokenizer import Prompt, Tokenizer

if TYPE_CHECKING:  # llguidance is loaded on first use
    from foretree.runtime.sampling.grammar_compiler import GrammarCompiler


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `astream`. None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    seed: int | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    tools: Iterable[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cancel: threading.Event | None
    drafter: str | Drafter | Iterable[str | Drafter]
    tree: Iterable[int] | None
    verify: str | None


class RequestBuilder:
    def __init__(
        self, tokenizer: Tokenizer, text: Text, registry: DrafterRegistry, vocabulary: int, context: int
    ) -> None:
        self._tokenizer, self._text, self._registry = tokenizer, text, registry
        self._vocabulary, self._context = vocabulary, context
        self._grammars: GrammarCompiler | None = None

    def build(self, prompt: Prompt, arguments: Mapping[str, Any]) -> Request:
        given, text = dict(arguments), self._text
        drafter, cancel = given.pop("drafter", "auto"), given.pop("cancel", None)
        tools, template_arguments = given.pop("tools", None), given.pop("chat_template_kwargs", None)
        if not isinstance(cancel, threading.Event | None):
            raise ForetreeError(f"cancel must be a threading.Event, not {brief(cancel)}")
        stated = {name: value for name, value in given.items() if value is not None or name not in text.defaults}
        options = Options.parse(text.defaults | stated, self._vocabulary)
        ids, chat = self._tokenizer.encode(prompt, tools, template_arguments, self._context)
        drafters = self._registry.choose(drafter, options)
        grammar = self._compiler().grammar_for(options, cancel) if options.constrained else None
        open_text = functools.partial(self._tokenizer.stream, [] if chat else ids, options.stop)
        sequence = Sequence(ids, options, open_text, text.end_tokens, self._context, grammar, cancel)
        if options.constrained and grammar is None:  # cancelled while it compiled, even if the event is cleared again
            sequence.abandoned = True
        return Request(sequence, drafters, self._registry.standby(drafter))

    def _compiler(self) -> "GrammarCompiler":
        if self._grammars is None:
            from foretree.runtime.sampling.grammar_compiler import GrammarCompiler

            self._grammars = GrammarCompiler(*self._tokenizer.document(), self._text.end_tokens)
        return self._grammars
