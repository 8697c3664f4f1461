"""What every form of checkpoint is read through. Each presents itself as transformers would have saved it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ValidationError
from torch import Tensor

from foretree.runtime.errors import ForetreeError

FLOATS = ("F32", "F16", "BF16")

Settings = TypeVar("Settings", bound=BaseModel)


class Entry(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


class Weights(Protocol):
    source: str
    config: dict[str, Any]
    quantization: str | None  # how the weights were rounded, if they were

    @property
    def entries(self) -> dict[str, Entry]: ...

    def tensor(self, name: str) -> Tensor: ...


class SmallFiles(ABC):
    """The tokenizer's files, the chat templates and the like."""

    source: str

    @abstractmethod
    def read_text(self, name: str) -> str | None: ...

    def template_files(self) -> dict[str, str]:
        """By the template's name."""
        return {}

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        try:
            document = {} if (text := self.read_text(name)) is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ForetreeError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(document, dict):
            raise ForetreeError(f"{name} of {self.source} must hold a JSON object")
        return document


def parse_settings(kind: type[Settings], stated: Mapping[str, Any], where: str) -> Settings:
    """A setting that is null counts as left out."""
    try:
        return kind.model_validate({name: value for name, value in stated.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise ForetreeError(f"{where} has no {name}") from error
        raise ForetreeError(f"{where}: {name} = {first['input']!r:.80} is not supported ({first['msg']})") from error


def is_stored_transposed(config: Mapping[str, Any], name: str) -> bool:
    """GPT-2's Conv1D keeps its matrix as [inputs, outputs]."""
    return config.get("model_type") == "gpt2" and bool(re.search(r"\.c_(attn|proj|fc)\.weight$", name))
