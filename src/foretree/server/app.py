"""The routes."""

import asyncio
import functools
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TypeVar

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from foretree.runtime.errors import brief
from foretree.runtime.model import Model, internals_of
from foretree.server.admission import Admission
from foretree.server.audio.request import parse_form, read_form
from foretree.server.audio.response import AudioService, TranscriptResponse
from foretree.server.bodies import Addressed, parse
from foretree.server.choices import chat_choices, completion_choices
from foretree.server.errors import ApiError, json_response, server_fault
from foretree.server.generation import GenerationResponse, Job
from foretree.server.log import RequestLog, note
from foretree.server.logprobs import LogprobWriter
from foretree.server.metrics import Metrics
from foretree.server.origins import refuse_pages, with_cors
from foretree.server.replies import ChatReply, CompletionReply
from foretree.server.requests import ChatRequest, CompletionRequest, Generation
from foretree.server.responses.reply import ResponseReply
from foretree.server.responses.request import ResponseRequest, response_choices
from foretree.server.tokens import DetokenizeRequest, TokenizeRequest, TokenService

SMALL_BODY = 1 << 16  # bytes that are checked in milliseconds; the largest body takes a second

T = TypeVar("T", bound=Addressed)


@dataclass(frozen=True)
class ServerOptions:
    name: str
    api_key: str | None
    capacity: int  # sequences, running and waiting
    max_body: int
    origins: list[str]  # whose pages may use it
    on_loopback: bool = True
    any_model: bool = False  # whatever name a request gives
    inline_reasoning: bool = False
    max_upload: int = 25 << 20  # bytes of a request with sound
    max_seconds: float = 4 * 3600  # of that sound


def create_app(model: Model, options: ServerOptions) -> ASGIApp:
    metrics, spell = Metrics(), functools.cache(internals_of(model).tokenizer.spelling)
    admission = Admission(options.capacity, metrics)
    tokens = TokenService(model, admission)
    audio = AudioService(model, admission, options.max_seconds, asyncio.Semaphore(model.info.max_sequences))
    card = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "foretree"}

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if not options.api_key:  # a page cannot know a key
            refuse_pages(request.headers, options.origins, options.on_loopback)
        elif not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), options.api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def require_model(name: str | None) -> None:
        if name not in (None, options.name, model.info.name) and not options.any_model:
            message = f"there is no model {brief(name)}; this server has {options.name!r}: see --any-model"
            raise ApiError(404, message, "model", "model_not_found")

    async def read(kind: type[T], request: Request) -> T:
        try:
            data = b"".join([part async for part in _limited_body(request, options.max_body)])
            body = parse(kind, data) if len(data) <= SMALL_BODY else await asyncio.to_thread(parse, kind, data)
            require_model(body.model)
        except ApiError as error:
            if issubclass(kind, Generation):
                metrics.requests.labels(error.status).inc()
            raise
        return body

    async def listen(request: Request, task: str) -> Response:
        async with AsyncExitStack() as on_failure:
            try:
                form = await read_form(request.headers, _limited_body(request, options.max_upload))
                on_failure.push_async_callback(form.close)
                require_model((body := parse_form(form)).model)
            except ApiError as error:
                metrics.requests.labels(error.status).inc()
                raise
            on_failure.pop_all()
        return TranscriptResponse(audio, body, task)

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorise)])

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(ChatRequest, request)
        start = functools.partial(chat_choices, model, body, options.inline_reasoning)
        reply = ChatReply(options.name, body, LogprobWriter(spell, body.top_logprobs or 0))
        return GenerationResponse(Job(start, reply, body.stream, body.n), admission, model.context)

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read(CompletionRequest, request)
        start = functools.partial(completion_choices, model, body)
        reply = CompletionReply(options.name, body, LogprobWriter(spell, body.logprobs or 0))
        return GenerationResponse(Job(start, reply, body.stream, body.n, len(body.prompts())), admission, model.context)

    @guarded.post("/v1/responses")
    async def respond(request: Request) -> Response:
        body = await read(ResponseRequest, request)
        start = functools.partial(response_choices, model, body)
        reply = ResponseReply(options.name, body, LogprobWriter(spell, body.top_logprobs))
        return GenerationResponse(Job(start, reply, body.stream), admission, model.context)

    @guarded.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored() -> Response:
        raise ApiError(404, "this server stores no responses, and has nothing under /v1/responses/")

    @guarded.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await listen(request, "transcribe")

    @guarded.post("/v1/audio/translations")
    async def translate(request: Request) -> Response:
        return await listen(request, "translate")

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await tokens.tokenize(await read(TokenizeRequest, request))

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await tokens.detokenize(await read(DetokenizeRequest, request))

    @guarded.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        require_model(name)
        return json_response(card)

    @guarded.get("/metrics")
    async def report() -> Response:
        return Response(
            prometheus_client.generate_latest(metrics.registry), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    app.include_router(guarded)
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _error_response)
    return RequestLog(with_cors(app, options.origins))


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {brief(request.url.path)}")
    refusal = error if isinstance(error, ApiError) else server_fault()
    note(request.scope, code=refusal.code)
    return refusal.response()


async def _limited_body(request: Request, most: int) -> AsyncGenerator[bytes, None]:
    size = 0
    try:
        async for part in request.stream():
            if (size := size + len(part)) > most:
                raise ApiError(413, f"the body is larger than the limit of {most} bytes")
            yield part
    except ClientDisconnect as error:
        raise ApiError(499, "the client left") from error
