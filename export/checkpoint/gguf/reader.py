"""Gives a GGUF file the config, tensor names and small files of a Hugging Face checkpoint."""

import functools
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from foretree.export.checkpoint.gguf.families import EMBEDDING, FAMILIES, OUTPUT, ROPE_TENSORS, Settings
from foretree.export.checkpoint.gguf.file import GgufFile
from foretree.export.checkpoint.gguf.vocabulary import Vocabulary
from foretree.export.checkpoint.readers import FLOATS, Entry, SmallFiles, is_stored_transposed

TENSOR = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<parameter>weight|bias)")
HARMLESS = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned")  # settings that change no result
HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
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
        if len(file.entries[EMBEDDING].shape if EMBEDDING in file.entries else ()) != 2:
            raise file.error(f"lacks the matrix {EMBEDDING}")
        self._family = FAMILIES[architecture]
        self.config = self._read_config(architecture)
        self._stored = {self._name_of(name): name for name in file.entries if name not in ROPE_TENSORS}
        self.entries = {name: self._entry(name, file.entries[stored]) for name, stored in self._stored.items()}
        sizes: Counter[str] = Counter()
        for _, dtype, shape in file.entries.values():
            sizes[dtype] += math.prod(shape)
        self.quantization = next((dtype for dtype, _ in sizes.most_common() if dtype not in FLOATS), None)

    def tensor(self, name: str) -> Tensor:
        tensor = self._file.tensor(self._stored[name])
        if heads := self._interleaved_heads(name):
            return tensor.view(heads, -1, 2, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)
        if self._is_shifted(name):
            return tensor.float() - self._family.norm_offset
        return tensor.T.contiguous() if is_stored_transposed(self.config, name) else tensor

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

    def _read_config(self, architecture: str) -> dict[str, Any]:
        file = self._file
        config = self._family.config(Settings(file, architecture))
        for key, value in file.not_asked_for().items():
            if key.startswith(f"{architecture}.") and value and not key.endswith(HARMLESS):
                raise file.error(f"has {key} = {value!r:.60}, which is not supported")
        return config | {
            "model_type": self._family.model_type,
            "vocab_size": file.entries[EMBEDDING].shape[0],
            "tie_word_embeddings": OUTPUT not in file.entries,
        }

    def _name_of(self, stored: str) -> str:
        if parsed := TENSOR.fullmatch(stored):
            layer, module, parameter = parsed.groups()
            if ours := self._family.modules.get(f"blk.#.{module}" if layer else module):
                return f"{ours.replace('#', layer or '')}.{parameter}"
        raise self._file.error(f"holds the tensor {stored!r}, which is not supported for {self._family.model_type}")

    def _entry(self, name: str, stored: Entry) -> Entry:
        file, dtype, shape = stored
        if (heads := self._interleaved_heads(name)) and (not shape or shape[0] % (2 * heads)):
            raise self._file.error(f"holds {self._stored[name]} in shape {shape}, which does not fit {heads} heads")
        dtype = dtype if dtype in FLOATS and not self._is_shifted(name) else "F32"
        return Entry(file, dtype, shape[::-1] if is_stored_transposed(self.config, name) else shape)

    def _interleaved_heads(self, name: str) -> int:
        setting = HEADS.get(name.split(".")[-2])
        return int(self.config[setting]) if setting and self._family.interleaved else 0

    def _is_shifted(self, name: str) -> bool:
        return bool(self._family.norm_offset) and name.endswith("norm.weight")

    def _templates(self) -> dict[str, str]:
        keys = [key for key in self._file.metadata if f"{key}.".startswith(f"{TEMPLATE}.")]
        return {key[len(TEMPLATE) + 1 :] or "default": self._file.get(key, str) for key in keys}

    def _sampling(self) -> dict[str, Any]:
        """The file has no do_sample. llama.cpp samples with whatever settings it holds."""
        stated = {ours: self._file.metadata.get(f"general.sampling.{key}") for key, ours in SAMPLING.items()}
        penalty = self._file.metadata.get("general.sampling.penalty_repeat")
        return stated | {"do_sample": any(own is not None for own in stated.values()), "repetition_penalty": penalty}
