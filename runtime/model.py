"""`load` and `Model`: what applications hold."""

import logging
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.chat.framing import Framing
from foretree.runtime.chat.session import MAX_STEPS, Chat
from foretree.runtime.checks import choice, path_of, token_ids, whole_number
from foretree.runtime.drafters.lookup.corpus import CorpusDrafter, texts_of
from foretree.runtime.engines.choice import ENGINES
from foretree.runtime.engines.cores import default_threads
from foretree.runtime.errors import ForetreeError
from foretree.runtime.execution.prompts import score
from foretree.runtime.internals import Internals, start
from foretree.runtime.request.builder import GenerateOptions, PromptOptions
from foretree.runtime.request.results import Chunk, Result, result_of
from foretree.runtime.scheduler import CLOSED
from foretree.runtime.speech.options import TranscribeOptions
from foretree.runtime.speech.sound import Audio
from foretree.runtime.speech.transcript import Transcript
from foretree.runtime.speech.transcription import Transcription
from foretree.runtime.text.tokenizer import Prompt, require_fit

if TYPE_CHECKING:  # asyncio is slow to import
    from foretree.runtime.request.asynchronous import AsyncStreams

PathLike = str | os.PathLike[str]
T = TypeVar("T")

MAX_SEQUENCES = 8
MAX_THREADS = 1024

logger = logging.getLogger("foretree")


@dataclass(frozen=True)
class ModelInfo:
    name: str  # of the checkpoint
    revision: str | None  # its commit, if it came from the hub
    architecture: str
    parameters: int
    vocabulary: int
    context: int
    quant: str
    draft: str | None
    backend: str
    instruction_set: str | None  # on the back end "cpu"
    threads: int
    max_sequences: int


def load(
    bundle: PathLike,
    *,
    threads: int | None = None,
    backend: str = "auto",
    context: int | None = None,
    max_sequences: int = 1,
    corpus: PathLike | Iterable[PathLike] | None = None,
    drafter_state: PathLike | None = None,
) -> "Model":
    """Open a bundle. `context` may be less than it was exported with; `max_sequences` requests can share a pass.

    `corpus` is texts to draft from, as strings or as `Path`s of files. `drafter_state` is from `save_drafter_state`.
    """
    threads = default_threads() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
    sequences = whole_number("max_sequences", max_sequences, 1, MAX_SEQUENCES)
    choice("backend", backend, ["auto", *ENGINES])
    opened = Bundle(path_of("bundle", bundle))
    most = opened.manifest.target.context
    context = most if context is None else whole_number("context (for this bundle)", context, 1, most)
    internals, passed_over = start(opened, backend, threads, context, sequences)
    with ExitStack() as on_failure:
        model = on_failure.enter_context(Model(internals, passed_over, threads))
        if drafter_state is not None:
            internals.registry.start_from(path_of("drafter_state", drafter_state))
        elif own := opened.manifest.drafter_state:
            internals.registry.start_from(opened.folder / own)
        if corpus is not None:
            internals.registry.drafters["corpus"] = CorpusDrafter(map(model.tokenize, texts_of(corpus)))
        on_failure.pop_all()
    logger.info("loaded %s", model.info)
    return model


class Model:
    """Made by `load`. Any thread may call any method."""

    def __init__(self, internals: Internals, passed_over: dict[str, str], threads: int) -> None:
        engine, manifest, kv_cache = internals.engine, internals.manifest, internals.loop.kv_cache
        self.info = ModelInfo(
            name=manifest.target.source,
            revision=manifest.revisions.get("target"),
            architecture=manifest.target.architecture,
            parameters=manifest.target.parameters,
            vocabulary=manifest.target.vocabulary,
            context=kv_cache.context,
            quant=manifest.quant,
            draft=manifest.draft.source if manifest.draft else None,
            backend=engine.name,
            instruction_set=engine.instruction_set,
            threads=threads,
            max_sequences=len(kv_cache.sequences),
        )
        self.context, self.backend = self.info.context, self.info.backend
        self.passed_over = passed_over  # why "auto" took none of the better back ends
        self._internals: Internals | None = internals
        self._tokenizer, self._scheduler = internals.tokenizer, internals.scheduler  # these outlive `close`
        self._async: AsyncStreams | None = None

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Result:
        """Continue text or token ids, or answer chat messages. docs/api.md lists the options."""
        return result_of(self._scheduler.run(internals_of(self).requests.build(prompt, options)))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[Chunk, None, None]:
        """As `generate`, a round at a time. Bad arguments raise at once, and it is safe to stop reading."""
        return self._scheduler.stream(internals_of(self).requests.build(prompt, options))

    def astream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for `async for`. Closing it, or cancelling its task, ends the request."""
        from foretree.runtime.request.asynchronous import AsyncStreams

        self._async = self._async or AsyncStreams(self._scheduler)
        return self._async.stream(internals_of(self).requests.build(prompt, options))

    def chat(
        self, system: str | None = None, *, max_steps: int = MAX_STEPS, **options: Unpack[GenerateOptions]
    ) -> Chat:
        """A conversation with these options. A turn may run the Python functions among its tools `max_steps` times."""
        internals_of(self).requests.require_prompts()
        return Chat(self.stream, self._tokenizer, self.context, system, max_steps, options)

    def transcribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcript:
        """Write down the speech in a file, or in an array of samples at 16 kHz. docs/speech.md lists the options."""
        return Transcription(internals_of(self), options).run(audio)

    def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool = True, **options: Unpack[PromptOptions]
    ) -> list[int]:
        """The ids that `generate` would feed. Text can do without the tokens that the tokenizer puts around it."""
        return self._tokenizer.encode(prompt, _framing(options), None, bool(add_special_tokens)).ids

    def detokenize(self, tokens: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text that these ids spell."""
        ids = token_ids("the tokens to detokenize", tokens, self.info.vocabulary)
        return self._tokenizer.decode(ids, bool(skip_special_tokens))

    def score(self, tokens: Iterable[int]) -> list[float]:
        """The log-probability of each token after the first."""
        self._require_no_cross_attention("score")
        ids = token_ids("the tokens to score", tokens, self.info.vocabulary)
        require_fit(len(ids), self.context)
        return self._between_steps(lambda internals: score(internals.loop.target, ids))

    def pin_prefix(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> None:
        """Prefill a prompt, and keep it cached whatever else runs. Prompts that start alike skip that part."""
        ids = self._prefix("pin_prefix", prompt, options)
        self._between_steps(lambda internals: internals.prefixes.pin(ids))

    def unpin_prefix(self, prompt: Prompt | None = None, **options: Unpack[PromptOptions]) -> None:
        """Let that prefix be evicted again; or, with no prompt, every one."""
        ids = None if prompt is None else self.tokenize(prompt, **options)
        self._between_steps(lambda internals: internals.prefixes.unpin(ids))

    def save_prefix(self, prompt: Prompt, path: PathLike, **options: Unpack[PromptOptions]) -> None:
        """Write a prompt's KV cache to a file, for `load_prefix`."""
        ids = self._prefix("save_prefix", prompt, options)
        self._between_steps(lambda internals: internals.prefixes.save(ids, path_of("path", path)))

    def load_prefix(self, path: PathLike) -> None:
        """Put a saved prefix in the cache, and pin it."""
        self._between_steps(lambda internals: internals.prefixes.load(path_of("path", path)))

    def save_drafter_state(self, path: PathLike) -> None:
        """Write what the drafters have learned, which includes the text of earlier outputs, for `load`."""
        self._between_steps(lambda internals: internals.registry.save(path_of("path", path)))

    def reset(self) -> None:
        """Forget all that earlier requests left behind: cached tokens, pins, and what drafters learned since `load`."""
        self._between_steps(Internals.reset)

    def close(self) -> None:
        """Free the weights and the cache."""

        def release() -> None:
            if self._internals:
                self._internals.engine.close()
                self._internals.tokenizer.forget_pictures()
            self._internals = self._async = None

        self._scheduler.close(release)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _prefix(self, method: str, prompt: Prompt, options: PromptOptions) -> list[int]:
        self._require_no_cross_attention(method)
        encoded = self._tokenizer.encode(prompt, _framing(options), self.context)
        if encoded.source.placed:
            raise ForetreeError(f"{method} takes no pictures: give it the messages before the first one")
        return encoded.ids

    def _require_no_cross_attention(self, method: str) -> None:
        if internals_of(self).manifest.target.is_encoder_decoder:
            raise ForetreeError(f"{method} is for models that continue their prompt, and this one's goes to an encoder")

    def _between_steps(self, work: Callable[[Internals], T]) -> T:
        return self._scheduler.between_steps(lambda: work(internals_of(self)))


def _framing(options: PromptOptions) -> Framing:
    if unknown := options.keys() - PromptOptions.__annotations__:
        raise ForetreeError(
            f"{min(unknown)!r} is no option of a prompt: those are {list(PromptOptions.__annotations__)}"
        )
    return Framing.parse(options)


def internals_of(model: Model) -> Internals:
    """For the exporter, the trainer, the benchmarks and the server. It is no part of the public interface."""
    if model._internals is None:
        raise ForetreeError(CLOSED)
    return model._internals
