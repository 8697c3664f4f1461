"""Architectures as plain torch modules, one file for each family. docs/models.md shows how to add one."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

from foretree.models.causal import CausalModel
from foretree.models.config import Config, UnsupportedModelError

# By model_type: the module with the family's `build`.
FAMILIES = {
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt2": "gpt2",
    "granite": "granite",
    "granitemoe": "granite",
    "granitemoehybrid": "granite",
    "granitemoeshared": "granite",
    "idefics3": "smolvlm",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2",
    "lfm3": "lfm3",
    "llama": "llama",
    "ministral": "mistral",
    "ministral3": "ministral3",
    "mistral": "mistral",
    "olmoe": "olmoe",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "smollm3": "smollm3",
    "smolvlm": "smolvlm",
    "t5": "t5",
    "whisper": "whisper",
}
ENCODER_FAMILIES = ("idefics3", "smolvlm", "t5", "whisper")
# Multimodal models, of which the text part runs. That is of this type, unless it names another.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
}

# What a family's name or settings give away, and why that cannot be run.
OBSTACLES = {
    r"mamba|rwkv|recurrent|linear_attention|state_size|conv_kernel|conv_L_cache": "recurrent layers of another kind",
    r"moe|mixtral|experts": "a mixture of experts of another kind",
}
LANGUAGE_MODEL = re.compile(r"CausalLM|LMHeadModel|ForConditionalGeneration")


def text_config(document: Mapping[str, Any]) -> Config:
    """The language model's part of a config.json."""
    outer, family = Config(document), document.get("model_type")
    if not isinstance(family, str) or family not in MULTIMODAL:
        return outer
    if not outer.has("text_config"):
        return outer.with_values(model_type=MULTIMODAL[family])
    inner = Config(outer.get("text_config", dict)).with_defaults(model_type=MULTIMODAL[family])
    # Either may say that it is tied. If it is not after all, the stored tensors will show.
    return inner.with_values(tie_word_embeddings=True) if outer.get("tie_word_embeddings", bool, True) else inner


def build_model(document: Mapping[str, Any], context: int | None = None) -> CausalModel:
    """The model that a config.json describes, with placeholders for weights."""
    config = text_config(document)
    family = config.values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        words = f"{family} {list(document)} {document.get('layer_types')}"
        found = " and ".join(obstacle for pattern, obstacle in OBSTACLES.items() if re.search(pattern, words))
        reason = f": it has {found}" if found else ""
        raise UnsupportedModelError(
            f"architecture {family!r} is not supported{reason} (supported: {', '.join(FAMILIES)})"
        )
    if document.get("quantization_config"):
        raise UnsupportedModelError("quantization_config is not supported: export the unquantized checkpoint")
    if (classes := Config(document).get("architectures", list, [])) and not LANGUAGE_MODEL.search(str(classes)):
        raise UnsupportedModelError(f"architecture {classes[0]!r} is not supported: it is no causal language model")
    model: CausalModel = importlib.import_module(f"foretree.models.{FAMILIES[family]}").build(config, context)
    return model.eval().requires_grad_(False)
