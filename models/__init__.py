"""Architectures as plain torch modules, one file for each family. docs/models.md shows how to add one."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

from foretree.models.causal import CausalModel
from foretree.models.config import Config, UnsupportedModelError

# By model_type: the module with the family's `build`.
FAMILIES = {
    name: name for name in ("gemma2", "gemma3", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
}
FAMILIES |= {"gemma3_text": "gemma3", "ministral": "mistral"}

# What a family's name or settings give away, and why that cannot be run.
OBSTACLES = {
    r"mamba|rwkv|recurrent|linear_attention|state_size|conv_kernel|conv_L_cache": "recurrent layers",
    r"moe|mixtral|experts": "a mixture of experts",
}
LANGUAGE_MODEL = re.compile(r"CausalLM|LMHeadModel|Gemma3ForConditionalGeneration")


def build_model(document: Mapping[str, Any], context: int | None = None) -> CausalModel:
    """The model that a config.json describes, with placeholders for weights."""
    family = document.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        words = f"{family} {list(document)} {document.get('layer_types')}"
        found = " and ".join(obstacle for pattern, obstacle in OBSTACLES.items() if re.search(pattern, words))
        reason = f": it has {found}" if found else ""
        raise UnsupportedModelError(
            f"architecture {family!r} is not supported{reason} (supported: {', '.join(FAMILIES)})"
        )
    if document.get("quantization_config"):
        raise UnsupportedModelError("quantization_config is not supported: export the unquantized checkpoint")
    config = Config(document)
    if (classes := config.get("architectures", list, [])) and not LANGUAGE_MODEL.search(str(classes)):
        raise UnsupportedModelError(f"architecture {classes[0]!r} is not supported: it is no causal language model")
    model: CausalModel = importlib.import_module(f"foretree.models.{FAMILIES[family]}").build(config, context)
    return model.eval().requires_grad_(False)
