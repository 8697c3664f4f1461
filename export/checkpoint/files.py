"""A Hugging Face checkpoint, in a folder or on the hub, read a tensor at a time."""

import functools
import json
import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from safetensors import SafetensorError, safe_open

from foretree.runtime.checks import HUB_NAME
from foretree.runtime.errors import ForetreeError

ADAPTER = "adapter_config.json"
TEMPLATES = "additional_chat_templates"
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json"]
SMALL_FILES += ["added_tokens.json", "chat_template.*", f"{TEMPLATES}/*.jinja", ADAPTER]
INDEX = ".index.json"  # after a file's name: the list of its shards
SAFE_FILES = ["medusa_lm_head.safetensors", "model.safetensors"]
PICKLES = ["medusa_lm_head.pt", "pytorch_model.bin"]
TYPE_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}


class Entry(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Opening fetches only the small files, so that an unsupported model is refused before its weights arrive."""

    def __init__(self, source: str | os.PathLike[str], progress: bool = False) -> None:
        self.source = os.fspath(source)
        self.folder = Path(self.source).expanduser()
        self._progress = progress
        self.on_hub = not self.folder.exists()
        self._pickles: dict[Path, dict[str, torch.Tensor]] = {}
        if self.on_hub:
            if not isinstance(source, str) or not HUB_NAME.fullmatch(source):
                raise ForetreeError(f"there is no checkpoint at {self.source}")
            self.folder = self._download(SMALL_FILES, None)
        if (self.folder / ADAPTER).exists():
            raise ForetreeError(
                f"{self.source} holds an adapter ({ADAPTER}), which export cannot apply: merge it into the weights "
                "with PEFT's merge_and_unload, or move it away to export the base model"
            )
        if not (self.folder / "config.json").is_file():
            raise ForetreeError(f"{self.source} is not a checkpoint folder: it has no config.json")
        self.config = self.read_json("config.json")

    @property
    def name(self) -> str:
        """For the manifest, which should not tell where the exporter keeps its files."""
        return self.source if self.on_hub else self.folder.resolve().name

    @property
    def revision(self) -> str | None:
        """The hub keeps a snapshot in a folder that is named for its commit."""
        return self.folder.name if self.on_hub else None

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

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        """Every tensor, by name. This fetches the weights."""
        found = {}
        for path in self._weight_files():
            if path.suffix != ".safetensors":
                self._pickles[path] = self._unpickle(path)
                for name, tensor in self._pickles[path].items():
                    found[name] = Entry(path, TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
                continue
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    view = file.get_slice(name)
                    found[name] = Entry(path, view.get_dtype(), tuple(view.get_shape()))
        return found

    def first_of(self, names: list[str]) -> str | None:
        """The first of these tensors that is stored."""
        return next((name for name in names if name in self.entries), None)

    def holds_equal(self, one: str, other: str) -> bool:
        first = self.tensor(one)
        return first.equal(self.tensor(other).to(first.dtype))

    def tensor(self, name: str) -> torch.Tensor:
        """In its stored type. A safetensors file is opened anew, so its pages leave memory with the tensor."""
        if (path := self.entries[name].file) in self._pickles:
            tensor = self._pickles[path][name].detach().contiguous()
        else:
            with self._open(path) as file:
                tensor = file.get_tensor(name)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise ForetreeError(f"{name} of {self.source} holds NaN or infinity")
        return tensor

    def _weight_files(self) -> list[Path]:
        for names in SAFE_FILES, PICKLES:
            if self.on_hub:
                shards = [name.replace(".", "-*.") for name in names]
                self._download([*names, *shards, *(name + INDEX for name in names)], self.folder.name)
            for name in names:
                if (self.folder / name).exists():
                    return [self.folder / name]
                if isinstance(listed := self.read_json(name + INDEX).get("weight_map"), dict):
                    return [self.folder / Path(shard).name for shard in sorted(set(map(str, listed.values())))]
        raise ForetreeError(f"the checkpoint {self.source} has no weights: none of {', '.join(SAFE_FILES + PICKLES)}")

    def _unpickle(self, path: Path) -> dict[str, torch.Tensor]:
        try:
            with warnings.catch_warnings(action="ignore"):
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except FileNotFoundError as error:
            raise ForetreeError(f"the checkpoint {self.source} lacks the file {path.name}") from error
        except Exception as error:  # torch raises many kinds, and its messages advise running the file's code
            raise ForetreeError(f"{path.name} of {self.source} is damaged, or holds more than tensors") from error
        if not isinstance(tensors, dict):
            raise ForetreeError(f"{path.name} of {self.source} must hold tensors by name")
        return {str(name): tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}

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
            if _is_refusal(error):
                raise ForetreeError(
                    f"there is no folder {self.source}, and huggingface.co has no such model for you: "
                    "check the spelling, or log in if it is private"
                ) from error
            cause = str(error).strip().partition("\n")[0]
            raise ForetreeError(f"{self.source} is no folder, and fetching it from the hub failed: {cause}") from error
        finally:
            if hide:
                enable_progress_bars()


def _is_refusal(error: BaseException | None) -> bool:
    """The hub answers 401 for a name that does not exist, and the client may wrap that in advice on connections."""
    if error is None:
        return False
    return getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404) or _is_refusal(
        error.__cause__
    )
