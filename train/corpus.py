"""The first part of a training: exports the target with taps, and lets it write."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from foretree.export.checkpoint.source import SourceModel
from foretree.export.destination import staged
from foretree.export.options import ExportOptions
from foretree.export.progress import bar
from foretree.export.writer import write_bundle
from foretree.models.heads.base import Head, without_layers
from foretree.runtime.model import MAX_SEQUENCES, load
from foretree.train.conversations import Conversations, Prompts
from foretree.train.recording import Document, read_shard, record, write_shard
from foretree.train.workspace import Workspace

SHARD_TOKENS = 16384
SPARE_BYTES = 4 << 30  # of the disk, that the text leaves free
HELD_OUT = "held-out.safetensors"


class Corpus(NamedTuple):
    training: list[Document]
    held_out: list[Document]


def export_tapped(
    bundle: Path, target: SourceModel, taps: Sequence[int], options: ExportOptions, progress: bool
) -> None:
    target.attach(Head(taps, len(taps) * target.sizes.hidden, without_layers(target.sizes)), target.checkpoint)
    with staged(bundle) as folder:
        write_bundle(folder, target, None, options, progress)


def write_corpus(
    work: Workspace, bundle: Path, prompts: Prompts | None, until: float, threads: int | None, progress: bool
) -> None:
    """Until the workspace's clock reads `until`, or the disk is nearly full; but at least one shard."""
    if _shards(work) and work.seconds >= until:
        return
    with (
        load(bundle, threads=threads, max_sequences=MAX_SEQUENCES) as model,
        bar("writing text", until, progress) as shown,
    ):
        conversations = Conversations(model, prompts)
        if not (work.folder / HELD_OUT).exists():
            write_shard(work.folder / HELD_OUT, list(record(model, conversations.held_out())))
        earlier = [len(document.tokens) for path in _shards(work) for document in read_shard(path)]
        first, written, waiting = len(earlier) + MAX_SEQUENCES * len(_shards(work)), sum(earlier), list[Document]()
        with closing(record(model, conversations.for_training(first), first_seed=4 * first)) as documents:
            for document in documents:
                waiting.append(document)
                written += len(document.tokens)
                shown.set_postfix_str(f"{written:,} tokens", refresh=False)
                shown.update(min(work.seconds, until) - shown.n)
                done = work.seconds >= until or shutil.disk_usage(work.folder).free < SPARE_BYTES
                if done or sum(len(each.tokens) for each in waiting) >= SHARD_TOKENS:
                    write_shard(work.folder / f"text-{len(_shards(work)):06}.safetensors", waiting)
                    work.note_time()
                    waiting = []
                if done:
                    return


def read_corpus(work: Workspace) -> Corpus:
    """A model that plays the user may repeat a held-out prompt. Such text is left out."""
    held_out = read_shard(work.folder / HELD_OUT)
    prompts = [document.tokens[: document.start] for document in held_out]
    written = [document for path in _shards(work) for document in read_shard(path)]
    unseen = [each for each in written if not any(each.tokens[: len(prompt)].equal(prompt) for prompt in prompts)]
    return Corpus(unseen or written, held_out)


def _shards(work: Workspace) -> list[Path]:
    return sorted(work.folder.glob("text-*.safetensors"))
