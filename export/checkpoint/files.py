"""A checkpoint in a folder, in a GGUF file or on the hub, with any adapter merged into it."""

import functools
import glob
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foretree.export.checkpoint import hub
from foretree.export.checkpoint.folder import MODEL_FILES, TEMPLATES, Folder
from foretree.export.checkpoint.gguf.file import parts_of
from foretree.export.checkpoint.gguf.reader import Gguf
from foretree.export.checkpoint.lora.adapter import ADAPTER, Adapter
from foretree.export.checkpoint.lora.merge import MergedWeights
from foretree.export.checkpoint.packed import SETTINGS_FILES, open_weights
from foretree.export.checkpoint.readers import Entry, SmallFiles, Weights
from foretree.runtime.checks import HUB_NAME, path_of
from foretree.runtime.errors import ForetreeError

TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", *TOKENIZER_SETTINGS]
SMALL_FILES += ["chat_template.*", f"{TEMPLATES}/*.jinja", ADAPTER, *SETTINGS_FILES]
SMALL_FILES += ["preprocessor_config.json", "processor_config.json"]

logger = logging.getLogger("foretree")


class _Place(NamedTuple):
    folder: Folder
    file: Path | None = None  # if it is a GGUF file

    @property
    def name(self) -> str:
        return self.file.name if self.file and not self.folder.fetch else self.folder.name

    @property
    def is_adapter(self) -> bool:
        return not self.file and self.folder.has(ADAPTER)


class Checkpoint(SmallFiles):
    """Its `config`, tensors and small files are those that transformers would have saved, however it is stored.

    Opening a hub name fetches only the small files, so that an unsupported model is refused before its weights arrive.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        progress: bool = False,
        *,
        revision: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> None:
        self.source, self._progress = os.fspath(source), progress
        place = self._find(source, revision)
        self.name, self.revision = place.name, place.folder.revision
        self.other_revisions: dict[str, str | None] = {}  # of the "lora" or the "base" that it is made with
        adapter = None
        if lora is not None:
            adapter = self._adapter_for(place, lora)
            self.name += f"+{adapter.folder.name}"
            self.other_revisions["lora"] = adapter.folder.revision
        elif place.is_adapter:
            adapter = Adapter(place.folder)
        if adapter and lora is None and not _has_weights(place.folder):
            place, files, weights = self._base_of(adapter)
            self.other_revisions["base"] = place.folder.revision
        else:
            files, weights = _open(place)
        self.folder = place.folder.path
        self.on_hub = bool(place.folder.fetch and not place.file and not adapter)  # so `name` is a hub model's
        self.text_sources = [adapter.folder, files] if adapter else [files]  # the first has the last word
        self._weights = MergedWeights(weights, adapter) if adapter else weights
        self.config: dict[str, Any] = self._weights.config
        self.quantization = self._weights.quantization

    def read_text(self, name: str) -> str | None:
        """An adapter's files come before its base's. A tokenizer's settings are never mixed from the two."""
        *upper, base = self.text_sources
        deciding = TOKENIZER_SETTINGS[0] if name in TOKENIZER_SETTINGS else name
        for files in upper if name != "config.json" else []:
            if (text := files.read_text(name)) is not None or files.read_text(deciding) is not None:
                return text
        return base.read_text(name)

    @property
    def entries(self) -> dict[str, Entry]:
        """Every tensor, by name. This fetches the weights."""
        return self._weights.entries

    def first_of(self, names: list[str]) -> str | None:
        """The first of these tensors that is stored."""
        return next((name for name in names if name in self.entries), None)

    def holds_equal(self, one: str, other: str) -> bool:
        first = self.tensor(one)
        return first.equal(self.tensor(other).to(first.dtype))

    def tensor(self, name: str) -> torch.Tensor:
        """In the type that its entry states."""
        tensor = self._weights.tensor(name)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise ForetreeError(f"{name} of {self.source} holds NaN or infinity")
        return tensor

    def _find(self, source: str | os.PathLike[str], revision: str | None, what: str = "checkpoint") -> _Place:
        text, path = os.fspath(source), path_of(f"a {what}", source)
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            if revision is not None:
                raise ForetreeError(f"revision goes with a hub name, and {text} is on this machine")
            return _Place(Folder(text, path)) if path.is_dir() else _Place(Folder(text, path.parent), path)
        name, file = text, None
        if text.lower().endswith(".gguf"):
            *repository, file = text.split("/", 2)
            name = "/".join(repository) if len(repository) == 2 else ""
        if not isinstance(source, str) or not HUB_NAME.fullmatch(name):
            raise ForetreeError(f"there is no {what} at {text}")
        patterns = [glob.escape(part) for part in parts_of(file)] if file else SMALL_FILES
        snapshot = self._download(name, patterns, revision, bool(file))
        if file and not (snapshot / file).is_file():
            raise ForetreeError(f"{name} has no file {file}")
        fetch = functools.partial(self._fetch_weights, name, snapshot.name)
        return _Place(Folder(text, snapshot, fetch), snapshot / file if file else None)

    def _fetch_weights(self, name: str, commit: str, patterns: list[str]) -> None:
        self._download(name, patterns, commit, True)

    def _download(self, name: str, patterns: list[str], revision: str | None, large: bool) -> Path:
        return hub.download(name, patterns, revision, self._progress and large)

    def _adapter_for(self, model: _Place, lora: str | os.PathLike[str]) -> Adapter:
        if model.is_adapter:
            raise ForetreeError(f"{self.source} holds an adapter itself: give it alone, or its base with lora")
        place = self._find(lora, None, "LoRA adapter")
        if not place.is_adapter:
            raise ForetreeError(f"{place.folder.source} is not a PEFT adapter: a folder with {ADAPTER}")
        adapter = Adapter(place.folder)
        named = HUB_NAME.fullmatch(adapter.settings.base_model_name_or_path)
        given = self.source.rpartition("/")[2].lower() if model.folder.fetch and not model.file else None
        if named and named["owner"] and given not in (None, named["model"].lower()):
            logger.warning("%s was trained on %s, not on %s", adapter.source, named[0], self.source)
        return adapter

    def _base_of(self, adapter: Adapter) -> tuple[_Place, SmallFiles, Weights]:
        name, revision = adapter.settings.base_model_name_or_path, adapter.settings.revision
        try:
            if not name:
                raise ForetreeError(f"{ADAPTER} names none")
            place = self._find(name, None if os.path.exists(name) else revision)  # noqa: PTH110
            if place.is_adapter:
                raise ForetreeError(f"{name} holds an adapter too")
            return place, *_open(place)
        except ForetreeError as error:
            raise ForetreeError(
                f"cannot open the base model of {adapter.source} ({error}): "
                f"export the base model with --lora {adapter.source}"
            ) from error


def _has_weights(folder: Folder) -> bool:
    """Some trainers put the base model's config.json beside an adapter, without the weights."""
    return folder.has("config.json") and bool(folder.weight_files(MODEL_FILES))


def _open(place: _Place) -> tuple[SmallFiles, Weights]:
    folder, file = place
    if file:
        gguf = Gguf(file, folder.source)
        return gguf, gguf
    if not folder.has("config.json"):
        found = "FILE.gguf" if folder.fetch else next((path.name for path in sorted(folder.path.glob("*.gguf"))), None)
        advice = f"; name a GGUF file in it as {folder.source.rstrip('/')}/{found}" if found else ""
        raise ForetreeError(f"{folder.source} is not a checkpoint folder: it has no config.json{advice}")
    return folder, open_weights(folder)
