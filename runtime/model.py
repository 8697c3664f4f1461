"""A loaded bundle: the object that applications hold."""

import functools
import os
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from foretree.runtime.bundle import Bundle
from foretree.runtime.checks import choice, list_of, path_of, token_ids, whole_number
from foretree.runtime.drafters.base import Drafter
from foretree.runtime.drafters.corpus import CorpusDrafter
from foretree.runtime.drafters.roster import Roster
from foretree.runtime.engines.choice import ENGINES, candidates, open_engine
from foretree.runtime.engines.cores import default_threads
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.loop import Loop
from foretree.runtime.manifest import TOKENIZER
from foretree.runtime.options import Options
from foretree.runtime.prefixes import load_prefix, save_prefix
from foretree.runtime.results import Chunk, Result
from foretree.runtime.scheduler import Scheduler
from foretree.runtime.sequence import Sequence
from foretree.runtime.text.reading import read_text
from foretree.runtime.text.tokenizer import MAX_CHARACTERS, Prompt, Tokenizer

if TYPE_CHECKING:
    from foretree.runtime.grammar import GrammarCompiler

DrafterChoice = str | Drafter | Iterable[str | Drafter]
PathLike = str | os.PathLike[str]

MAX_SEQUENCES = 8
MAX_THREADS = 1024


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
    lanes = whole_number("max_sequences", max_sequences, 1, MAX_SEQUENCES)
    choice("backend", backend, ["auto", *ENGINES])
    opened = Bundle(path_of("bundle", bundle))
    most = opened.manifest.target.context
    context = most if context is None else whole_number("context (for this bundle)", context, 1, most)
    with ExitStack() as on_failure:
        model = on_failure.enter_context(_start(opened, backend, threads, context, lanes))
        model._teach_drafters(corpus, drafter_state)
        on_failure.pop_all()
    return model


def _start(bundle: Bundle, backend: str, threads: int, context: int, lanes: int) -> "Model":
    passed_over: dict[str, str] = {}
    for name in candidates(bundle.manifest) if backend == "auto" else [backend]:
        try:
            return Model(bundle, name, passed_over, threads, context, lanes)
        except ForetreeError as error:
            passed_over[name] = str(error)
        except MemoryError as error:
            passed_over[name] = f"not enough memory for {bundle.folder} with a context of {context}: {error}"
        except OSError as error:
            raise ForetreeError(f"cannot read the bundle {bundle.folder}: {error}") from error
        except (LookupError, OverflowError, ValueError) as error:
            raise bundle.damaged(f"its manifest does not match its graphs ({error!r})") from error
    raise ForetreeError("; ".join(f"cannot run on {name}: {reason}" for name, reason in passed_over.items()))


class Model:
    """Made by `load`. Any thread may call any method."""

    def __init__(
        self, bundle: Bundle, backend: str, passed_over: dict[str, str], threads: int, context: int, lanes: int
    ) -> None:
        self.context = context
        self.backend = backend
        self.passed_over = passed_over  # why "auto" took none of the better back ends
        self._bundle, self._manifest = bundle, bundle.manifest
        self._vocabulary = bundle.manifest.target.vocabulary
        self._engine = open_engine(backend, bundle, threads)
        with ExitStack() as on_failure:
            on_failure.callback(self._engine.close)
            document = (bundle.folder / TOKENIZER).read_text("utf-8")
            self._tokenizer = Tokenizer(document, bundle.manifest.text, self._vocabulary)
            loop = Loop(self._engine, context, lanes)
            on_failure.pop_all()
        self._roster: Roster | None = loop.roster
        self._scheduler = Scheduler(loop)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue text or token ids, or answer chat messages. docs/api.md lists the options."""
        chunks = list(self._scheduler.run(self._request(prompt, **options), may_pause=False))
        last = chunks[-1]
        assert last.finish_reason is not None
        return Result(
            text="".join(chunk.text for chunk in chunks),
            tokens=[token for chunk in chunks for token in chunk.tokens],
            logprobs=None if last.logprobs is None else [entry for chunk in chunks for entry in chunk.logprobs or []],
            finish_reason=last.finish_reason,
            stats=last.stats,
        )

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk, None, None]:
        """As `generate`, a round at a time. Bad arguments raise at once, and it is safe to stop reading."""
        return self._scheduler.run(self._request(prompt, **options), may_pause=True)

    def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for `async for`. Closing it, or cancelling its task, ends the request."""
        from foretree.runtime.asynchronous import relay  # asyncio is slow to import

        sequence = self._request(prompt, **options)
        return relay(self._scheduler.run(sequence, may_pause=False), lambda: setattr(sequence, "abandoned", True))

    def tokenize(
        self,
        prompt: Prompt,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that `generate` would feed."""
        return self._tokenizer.encode(prompt, tools, chat_template_kwargs)[0]

    def score(self, tokens: Iterable[int]) -> list[float]:
        """The log-probability of each token after the first."""
        ids = token_ids("the tokens to score", tokens, self._vocabulary)
        self._check_length(ids)
        with self._scheduler.exclusive() as loop:
            return loop.score(ids)

    def save_prefix(self, prompt: Prompt, path: PathLike) -> None:
        """Write a prompt's KV cache to a file. After `load_prefix`, prompts that start alike skip that part."""
        self._check_length(ids := self.tokenize(prompt))
        with self._scheduler.exclusive() as loop:
            texts = {"target": (loop.target, ids)}
            if loop.draft:
                texts["draft"] = loop.draft.decoder, loop.draft.bridge.to_draft(ids)
                loop.draft.forget_readers()
            save_prefix(path_of("path", path), self._cache_owner(), texts)

    def load_prefix(self, path: PathLike) -> None:
        with self._scheduler.exclusive() as loop:
            if loop.draft:
                loop.draft.forget_readers()
            load_prefix(path_of("path", path), self._cache_owner(), loop.decoders)

    def save_drafter_state(self, path: PathLike) -> None:
        """Write what the drafters have learned, which includes the text of earlier outputs, for `load`."""
        with self._scheduler.exclusive() as loop:
            loop.roster.save(path_of("path", path))

    def reset(self) -> None:
        """Forget all that earlier requests left behind: cached tokens, and what drafters have learned since `load`."""
        with self._scheduler.exclusive() as loop:
            loop.reset()

    def close(self) -> None:
        """Free the weights and the cache."""
        self._scheduler.close()
        self._roster = None
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _request(
        self,
        prompt: Prompt,
        /,
        drafter: DrafterChoice = "auto",
        tools: object = None,
        chat_template_kwargs: object = None,
        cancel: object = None,
        **given: Any,
    ) -> Sequence:
        if (roster := self._roster) is None:
            raise ForetreeError("the model is closed")
        if not isinstance(cancel, threading.Event | None):
            raise ForetreeError(f"cancel must be a threading.Event, not {brief(cancel)}")
        text = self._manifest.text
        stated = {name: value for name, value in given.items() if value is not None or name not in text.defaults}
        options = Options.parse(text.defaults | stated, self._vocabulary)
        ids, chat = self._tokenizer.encode(prompt, tools, chat_template_kwargs)
        self._check_length(ids)
        drafters, stream = roster.choose(drafter, options), self._tokenizer.stream([] if chat else ids, options.stop)
        grammar = self._grammars.grammar_for(options) if options.constrained else None
        return Sequence(ids, options, drafters, stream, text.end_tokens, self.context, grammar, cancel)

    @functools.cached_property
    def _grammars(self) -> "GrammarCompiler":
        from foretree.runtime.grammar import GrammarCompiler

        return GrammarCompiler(*self._tokenizer.document(), self._manifest.text.end_tokens)

    def _check_length(self, ids: list[int]) -> None:
        if not ids:
            raise ForetreeError("the prompt is empty")
        if len(ids) > self.context:
            raise ForetreeError(f"the prompt has {len(ids)} tokens, more than the context of {self.context}")

    def _cache_owner(self) -> str:
        graphs, files = self._engine.graphs.values(), self._manifest.files
        # The target's graph too, since it decides which states are kept.
        used = {graph.weights.file for graph in graphs if graph.weights} | {self._engine.graphs["target"].file}
        return " ".join(sorted(files[name].sha256 for name in used))

    def _teach_drafters(self, corpus: object, state: PathLike | None) -> None:
        assert self._roster
        if state is not None:
            self._roster.start_from(path_of("drafter_state", state))
        elif own := self._manifest.drafter_state:
            self._roster.start_from(self._bundle.folder / own)
        if corpus is not None:
            self._roster.drafters["corpus"] = CorpusDrafter(map(self.tokenize, _texts_of(corpus)))


def _texts_of(corpus: object) -> Iterator[str]:
    for item in [corpus] if isinstance(corpus, str | os.PathLike) else list_of("corpus", corpus, "texts or Paths"):
        if not isinstance(item, str | os.PathLike):
            raise ForetreeError(f"corpus must hold texts or Paths, not {brief(item)}")
        yield item if isinstance(item, str) else read_text(path_of("corpus", item), MAX_CHARACTERS)
