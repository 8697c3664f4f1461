"""/tokenize and /detokenize, in the shapes of vLLM and of llama.cpp.

vLLM's /tokenizer_info is left out: lm-eval would then pass over the tokenizer it was given, and fail on chat templates.
"""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import Response
from pydantic import AliasChoices, Field

from foretree.runtime.model import Model, internals_of
from foretree.server.admission import Admission, on_own_thread
from foretree.server.bodies import Addressed, Json
from foretree.server.errors import ApiError, json_response, refusal_of
from foretree.server.requests import ChatPrompt, Messages

MAX_AT_ONCE = 2  # tokenizing takes a hundred times a text's size in memory
MAX_IDS = 1 << 18  # that are spelled out, since decoding and writing JSON hold Python's lock throughout


class TokenizeRequest(Addressed, ChatPrompt):
    prompt: str | None = None
    content: str | None = None  # llama.cpp's name for it
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: Literal[True] = True
    return_token_strs: bool = False
    with_pieces: bool = False

    def ids(self, model: Model) -> list[int]:
        if sum(each is not None for each in (self.prompt, self.content, self.messages)) != 1:
            raise ApiError(400, "the request needs one of prompt, content and messages", "prompt")
        if self.messages:
            if self.add_special_tokens:
                raise ApiError(400, "add_special_tokens goes with text: a template adds its own", "add_special_tokens")
            return model.tokenize(self.messages, **self.prompt_options())
        if stray := sorted(self.model_fields_set & ChatPrompt.model_fields.keys()):
            raise ApiError(400, f"{stray[0]} goes with messages, not with text", stray[0])
        special = self.content is None if self.add_special_tokens is None else self.add_special_tokens
        return model.tokenize(self.prompt or self.content or "", add_special_tokens=special)


class DetokenizeRequest(Addressed):
    tokens: Annotated[list[int], Field(max_length=MAX_IDS, fail_fast=True)]


class TokenService:
    def __init__(self, model: Model, admission: Admission) -> None:
        self._model, self._admission, self._turns = model, admission, asyncio.Semaphore(MAX_AT_ONCE)

    async def tokenize(self, request: TokenizeRequest) -> Response:
        def work() -> Json:
            ids, spell = request.ids(self._model), internals_of(self._model).tokenizer.spelling
            answer: Json = {"tokens": ids, "count": len(ids), "max_model_len": self._model.context}
            if len(ids) > MAX_IDS and (request.return_token_strs or request.with_pieces):
                raise ApiError(400, f"the text has {len(ids)} tokens, and at most {MAX_IDS} can be spelled out")
            spellings = {token: spell(token) for token in set(ids)}
            if request.return_token_strs:
                answer["token_strs"] = [spellings[token].decode(errors="replace") for token in ids]
            if request.with_pieces:
                pieces = {token: {"id": token, "piece": _piece(spelling)} for token, spelling in spellings.items()}
                answer["tokens"] = [pieces[token] for token in ids]
            return answer

        return await self._run(work)

    async def detokenize(self, request: DetokenizeRequest) -> Response:
        return await self._run(lambda: dict.fromkeys(["prompt", "content"], self._model.detokenize(request.tokens)))

    async def _run(self, work: Callable[[], Json]) -> Response:
        self._admission.take(1)
        try:
            async with self._turns:
                outcome = await asyncio.shield(on_own_thread(lambda: json_response(work())))
        except asyncio.CancelledError as error:
            raise refusal_of(error, self._model.context) from error
        finally:
            self._admission.give_back(1)
        if isinstance(outcome, Exception):
            raise refusal_of(outcome, self._model.context) from outcome
        return outcome


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
