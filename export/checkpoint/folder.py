"""A folder as transformers or PEFT saves it, read a tensor at a time."""

import functools
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from foretree.export.checkpoint.readers import Entry, SmallFiles
from foretree.runtime.errors import ForetreeError

TEMPLATES = "additional_chat_templates"
INDEX = ".index.json"  # after a file's name: the list of its shards
MODEL_FILES = ["medusa_lm_head.safetensors", "model.safetensors", "medusa_lm_head.pt", "pytorch_model.bin"]
TYPE_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}


@dataclass
class Folder(SmallFiles):
    source: str
    path: Path
    fetch: Callable[[list[str]], object] | None = None  # for a snapshot of the hub: adds the files that match

    @property
    def name(self) -> str:
        """For the manifest, which should not tell where the exporter keeps its files."""
        return self.source if self.fetch else self.path.resolve().name

    @property
    def revision(self) -> str | None:
        return self.path.name if self.fetch else None

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read_text(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise ForetreeError(f"cannot read {name} of {self.source}: {error}") from error

    def template_files(self) -> dict[str, str]:
        named = {path.stem: f"{TEMPLATES}/{path.name}" for path in sorted(self.path.glob(f"{TEMPLATES}/*.jinja"))}
        return {"default": "chat_template.jinja"} | named

    def weight_files(self, names: Sequence[str]) -> list[Path]:
        """The first of these that is there, or its shards. Pickles are fetched only if there are no safetensors."""
        for safe in True, False:
            wanted = [name for name in names if name.endswith(".safetensors") == safe]
            if self.fetch:
                shards = [name.replace(".", "-*.") for name in wanted]
                self.fetch([*wanted, *shards, *(name + INDEX for name in wanted)])
            for name in wanted:
                if (self.path / name).exists():
                    return [self.path / name]
                if isinstance(listed := self.read_json(name + INDEX).get("weight_map"), dict):
                    return [self.path / Path(shard).name for shard in sorted(set(map(str, listed.values())))]
        return []


class StoredWeights:
    """The tensors of safetensors files or pickles, as they are."""

    def __init__(self, folder: Folder, config: dict[str, Any], names: Sequence[str] = MODEL_FILES) -> None:
        self.source, self.config = folder.source, config
        self.quantization: str | None = None
        self._folder, self._names = folder, names
        self._pickles: dict[Path, dict[str, torch.Tensor]] = {}

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        if not (paths := self._folder.weight_files(self._names)):
            raise ForetreeError(f"the checkpoint {self.source} has no weights: none of {', '.join(self._names)}")
        found = {}
        for path in paths:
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

    def tensor(self, name: str) -> torch.Tensor:
        """A safetensors file is opened anew, so its pages leave memory with the tensor."""
        if (path := self.entries[name].file) in self._pickles:
            return self._pickles[path][name].detach().contiguous()
        with self._open(path) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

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
