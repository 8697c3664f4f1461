"""Gives a GGUF file the config, tensor names and small files of a Hugging Face checkpoint."""

import functools
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from foretree.export.checkpoint.gguf.families import FAMILIES
from foretree.export.checkpoint.gguf.file import GgufFile
from foretree.export.checkpoint.gguf.settings import Settings
from foretree.export.checkpoint.gguf.tensors import Tensors
from foretree.export.checkpoint.gguf.vocabulary import Vocabulary
from foretree.export.checkpoint.readers import FLOATS, SmallFiles

# Settings that change no result for text.
HARMLESS = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.dimension_sections")
TEMPLATE = "tokenizer.chat_template"
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class Gguf(SmallFiles):
    def __init__(self, path: Path, source: str) -> None:
        self.source = source
        self._file = file = GgufFile(path, source)
        if (kind := file.get("general.type", str, "model")) != "model":
            raise file.error(f"is a GGUF file of type {kind!r}, not a model")
        if (architecture := file.get("general.architecture", str)) not in FAMILIES:
            raise file.error(
                f"has architecture {architecture!r}, which is not supported in GGUF ({', '.join(FAMILIES)} are)"
            )
        self.config = _read_config(Settings(file, architecture))
        self._tensors = Tensors(file, FAMILIES[architecture], self.config)
        self.entries = self._tensors.entries
        sizes: Counter[str] = Counter()
        for _, dtype, shape in file.entries.values():
            sizes[dtype] += math.prod(shape)
        self.quantization = next((dtype for dtype, _ in sizes.most_common() if dtype not in FLOATS), None)

    def tensor(self, name: str) -> Tensor:
        return self._tensors.tensor(name)

    def read_text(self, name: str) -> str | None:
        if name == "tokenizer.json":
            return self._vocabulary.tokenizer().to_str()
        if name == "tokenizer_config.json":
            return json.dumps(self._vocabulary.named_tokens() | {"chat_template": self._templates()})
        if name == "generation_config.json":
            return json.dumps(self._sampling() | {"eos_token_id": self._vocabulary.ends})
        return json.dumps(self.config) if name == "config.json" else None

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._file)

    def _templates(self) -> dict[str, str]:
        keys = [key for key in self._file.metadata if f"{key}.".startswith(f"{TEMPLATE}.")]
        return {key[len(TEMPLATE) + 1 :] or "default": self._file.get(key, str) for key in keys}

    def _sampling(self) -> dict[str, Any]:
        """The file has no do_sample. llama.cpp samples with whatever settings it holds."""
        stated = {ours: self._file.metadata.get(f"general.sampling.{key}") for key, ours in SAMPLING.items()}
        penalty = self._file.metadata.get("general.sampling.penalty_repeat")
        return stated | {"do_sample": any(own is not None for own in stated.values()), "repetition_penalty": penalty}


def _read_config(settings: Settings) -> dict[str, Any]:
    file, family = settings.file, FAMILIES[settings.architecture]
    config = {"model_type": family.model_type, "vocab_size": settings.vocabulary()} | family.config(settings)
    for key, value in file.not_asked_for().items():
        if key.startswith(f"{settings.architecture}.") and value and not key.endswith(HARMLESS):
            raise file.error(f"has {key} = {value!r:.60}, which is not supported")
    return config | {"tie_word_embeddings": "output.weight" not in file.entries}
