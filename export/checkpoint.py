"""A Hugging Face checkpoint, in a folder or on the hub, read a tensor at a time."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from safetensors import SafetensorError, safe_open

from foretree.models.base import CausalModel
from foretree.runtime.errors import ForetreeError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES = ("F32", "F16", "BF16")


class Checkpoint:
    """Opening fetches only the small files, so that an unsupported model is refused before its weights arrive."""

    def __init__(self, source: str | os.PathLike[str], progress: bool = False) -> None:
        self.source = os.fspath(source)
        self.folder = Path(self.source).expanduser()
        self._progress = progress
        self._on_hub = not self.folder.exists()
        self._places: dict[str, tuple[Path, str, bool]] = {}  # by parameter: its file, its name there, if transposed
        self.shapes: dict[str, tuple[int, ...]] = {}
        if self._on_hub:
            if not isinstance(source, str) or not HUB_NAME.fullmatch(source):
                raise ForetreeError(f"there is no checkpoint at {self.source}")
            self.folder = self._download(SMALL_FILES, None)
        if not (self.folder / "config.json").is_file():
            raise ForetreeError(f"{self.source} is not a checkpoint folder: it has no config.json")
        self.config = self.read_json("config.json")

    @property
    def name(self) -> str:
        """For the manifest, which should not tell where the exporter keeps its files."""
        return self.source if self._on_hub else self.folder.resolve().name

    def read_text(self, name: str) -> str | None:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise ForetreeError(f"cannot read {name} of {self.source}: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        try:
            document = {} if (text := self.read_text(name)) is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ForetreeError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(document, dict):
            raise ForetreeError(f"{name} of {self.source} must hold a JSON object")
        return document

    def open_weights(self, model: CausalModel) -> None:
        """Fetch the weights, and check that each of the model's tensors is there, whole and of its shape."""
        if self._on_hub:
            self._download([SINGLE, INDEX, "model-*.safetensors"], self.folder.name)
        found = {}
        for path in self._weight_files():
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    view = file.get_slice(name)
                    found[name] = path, view.get_dtype(), tuple(view.get_shape())
        self.shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
        for parameter, shape in self.shapes.items():
            names, transposed = model.stored_names(parameter), model.is_transposed(parameter)
            if (name := next((name for name in names if name in found), None)) is None:
                raise ForetreeError(f"the checkpoint {self.source} lacks the tensor {names[0]}")
            (path, dtype, found_shape), shape = found[name], shape[::-1] if transposed else shape
            self._places[parameter] = path, name, transposed
            if dtype not in FLOAT_TYPES:
                raise ForetreeError(f"{name} of {self.source} is {dtype}; only fp32, fp16 and bf16 are supported")
            if found_shape != shape:
                raise ForetreeError(f"{name} of {self.source} has shape {found_shape}, but config.json implies {shape}")

    def tensor(self, parameter: str) -> torch.Tensor:
        """In its stored type. The file is opened anew, so its pages leave memory with the tensor."""
        path, name, transposed = self._places[parameter]
        with self._open(path) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise ForetreeError(f"{name} of {self.source} holds NaN or infinity")
        return tensor.T.contiguous() if transposed else tensor

    def _weight_files(self) -> list[Path]:
        if (self.folder / SINGLE).exists():
            return [self.folder / SINGLE]
        shards = self.read_json(INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise ForetreeError(f"the checkpoint {self.source} has no {SINGLE} or {INDEX}; only safetensors is read")
        return [self.folder / Path(name).name for name in sorted(set(map(str, shards.values())))]

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except FileNotFoundError as error:
            raise ForetreeError(f"the checkpoint {self.source} lacks the file {path.name}") from error
        except (SafetensorError, OSError) as error:
            raise ForetreeError(f"{path.name} of {self.source} is cut short or damaged: {error}") from error

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        hide = not (self._progress and revision) and not are_progress_bars_disabled()
        if hide:
            disable_progress_bars()
        try:
            return Path(huggingface_hub.snapshot_download(self.source, revision=revision, allow_patterns=patterns))
        except hub_errors.GatedRepoError as error:
            raise ForetreeError(f"{self.source} is gated: accept its terms on huggingface.co, and log in") from error
        except Exception as error:  # the hub client passes on whatever its HTTP library raises
            cause = str(error).strip().partition("\n")[0]
            raise ForetreeError(f"{self.source} is no folder, and fetching it from the hub failed: {cause}") from error
        finally:
            if hide:
                enable_progress_bars()
