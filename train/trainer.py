"""A training, step by step."""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from foretree.export.checkpoint.drafts import FINGERPRINT
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.source import SourceModel
from foretree.export.checkpoint.text import read_text_settings
from foretree.export.destination import staged
from foretree.export.options import ExportOptions
from foretree.runtime.checks import choice, list_of, path_of, real_number, whole_number
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import MAX_THREADS
from foretree.runtime.text.tokenizer import Tokenizer
from foretree.train.acceptance import measure
from foretree.train.conversations import Prompt, split_prompts
from foretree.train.corpus import export_tapped, read_corpus, write_corpus
from foretree.train.fitting import CHECKPOINT, Fitting
from foretree.train.students import STUDENTS
from foretree.train.students.base import Student
from foretree.train.workspace import open_workspace

CONTEXT = 2048  # of a prompt and its answer; a longer prompt loses its start
WRITING_SHARE = 0.5  # of the time
LAST_SHARE = 0.01  # of the time, left for measuring and saving
REPORT = "training.json"


@dataclass(frozen=True)
class Training:
    """What `train` did. The figures are on held-out prompts, for a chain of three greedy guesses."""

    head: Path
    tokens_per_round: float
    acceptance: list[float]  # of each guess, if those before it were right
    tokens: int  # of text that it learned from
    minutes: float


def train(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    kind: str = "eagle3",
    minutes: float = 60,
    prompts: Iterable[Prompt] | None = None,
    quant: str = "int4",
    backend: str = "cpu",
    device: str = "auto",
    threads: int | None = None,
    keep: bool = False,
    progress: bool = True,
) -> Training:
    """Train a head for a checkpoint (a hub name or a folder), and write it to the folder `output`.

    `kind` is "eagle3", "dspark", "medusa" or "mlp". `minutes` is the whole budget, in which the model first answers
    `prompts` (texts or chats; by default, ones that it makes up) at `quant` on `backend`. The head learns on `device`.
    The same call resumes an interrupted training, from the folder `output`.training; `keep` leaves that in place.
    """
    student_class = STUDENTS[choice("kind", kind, STUDENTS)]
    seconds = 60 * real_number("minutes", minutes, 0, 1e6, open_below=True)
    options, device = ExportOptions.parse(quant, [backend], None), _device(device)
    threads = None if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
    listed: list[Any] | None = None if prompts is None else list_of("prompts", prompts, "texts or chats")
    try:
        destination = path_of("output", output).resolve()
        _require_replaceable(destination)
        path_of("a model", model)
        target = SourceModel(Checkpoint(model, progress), CONTEXT)
        if target.is_encoder_decoder:
            raise ForetreeError(
                f"{model} reads {target.reads} with an encoder, so it takes a smaller model and no head"
            )
        text = read_text_settings(target.checkpoint, target.tokenizer)
        tokenizer = Tokenizer(target.tokenizer.to_str(), text, target.sizes.vocabulary)
        split = None if listed is None else split_prompts(listed, tokenizer)
        digest = hashlib.sha256(ascii(listed).encode()).hexdigest()
        purpose = {"model": target.fingerprint, "kind": kind, "quant": quant, "list of prompts": digest}
        folder = destination.with_name(destination.name + ".training")
        with open_workspace(folder, purpose) as work, _torch_settings(threads):
            if not (folder / CHECKPOINT).exists():
                if not (bundle := folder / f"bundle-{backend}").exists():
                    export_tapped(bundle, target, student_class.taps(target.sizes), options, progress)
                    work.note_time()
                write_corpus(work, bundle, split, WRITING_SHARE * seconds, threads, progress)
            corpus, parts = read_corpus(work), target.model.parts
            read = target.parameters.value_of
            matrices = read(parts.embedding.weight), read(parts.output.weight) * parts.output.scale
            fitting = Fitting(student_class(target.sizes, *matrices), corpus, work, parts.logit_cap, device)
            fitting.run((1 - LAST_SHARE) * seconds, progress)
            found = measure(fitting.student, corpus.held_out)
            tokens = sum(len(document.tokens) for document in corpus.training)
            result = Training(destination, found.tokens_per_round, found.by_depth, tokens, work.seconds / 60)
            report = dataclasses.asdict(result) | {"head": kind, "quant": quant, "steps": fitting.steps}
            report["held_out"] = [
                {"prompt": ids[:start].tolist(), "answer": ids[start:].tolist()} for ids, _, start in corpus.held_out
            ]
            _write_head(destination, fitting.student, target, report)
            if not keep:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ForetreeError(f"cannot train into {output}: {error}") from error
    except torch.OutOfMemoryError as error:
        raise ForetreeError(f"the device {device} has too little memory to train this head") from error
    return result


def _device(name: str) -> str:
    if choice("device", name, ["auto", "cpu", "cuda"]) == "cuda" and not torch.cuda.is_available():
        raise ForetreeError("device is cuda, but torch finds no GPU")
    return "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"


@contextmanager
def _torch_settings(threads: int | None) -> Iterator[None]:
    """The caller's threads and random state come back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(before)


def _require_replaceable(destination: Path) -> None:
    """Only an empty folder, or a head of ours with nothing else in it, may be replaced."""
    if destination.exists():
        names = {path.name for path in destination.iterdir()} if destination.is_dir() else {""}
        ours = {"config.json", REPORT, *(student.file for student in STUDENTS.values())}
        if names and not (REPORT in names and names <= ours):
            raise ForetreeError(f"{destination} exists and is not just a trained head: choose another destination")


def _write_head(destination: Path, student: Student, target: SourceModel, report: dict[str, Any]) -> None:
    with torch.no_grad():
        config, tensors = student.published()
    tensors = {
        name: (tensor.bfloat16() if tensor.is_floating_point() else tensor).detach().cpu().contiguous()
        for name, tensor in tensors.items()
    }
    config |= {
        "torch_dtype": "bfloat16",
        "base_model_name_or_path": target.checkpoint.name,
        FINGERPRINT: target.fingerprint,
    }
    with staged(destination, _require_replaceable) as folder:
        path = folder / student.file
        (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
        path.chmod(0o644)
        (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
        (folder / REPORT).write_text(json.dumps(report), "utf-8")
