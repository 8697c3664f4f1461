"""Gemma 3, text only: as Gemma 2, with norms of queries and keys, and a rotation of its own for the windows."""

import dataclasses

from foretree.models.config import Config
from foretree.models.gemma2 import DEFAULTS, gemma_traits
from foretree.models.rope import rope_config
from foretree.models.transformer import Transformer


class Gemma3(Transformer):
    harmless = Transformer.harmless + r"|(^|\.)(vision_tower|multi_modal_projector)\."

    def stored_names(self, parameter: str) -> list[str]:
        """A checkpoint with a vision tower nests the text model, in one of two ways."""
        return [parameter, f"language_model.{parameter}", parameter.replace("model.", "model.language_model.", 1)]


def _rope(config: Config, layer_type: str, theta: float, scaling: object) -> Config:
    stated = Config(config.get("rope_parameters", dict, {})).get(layer_type, dict, {})
    return rope_config(Config({"rope_theta": theta, "rope_parameters": stated, "rope_scaling": scaling}))


def build(config: Config, context: int | None) -> Transformer:
    config = Config(config.get("text_config", dict, {}) or config.values)
    config = config.with_defaults(**DEFAULTS | {"max_position_embeddings": 131072, "vocab_size": 262208})
    traits = dataclasses.replace(
        gemma_traits(config, config.size("sliding_window_pattern", 6)),
        head_norms=True,
        score_cap=0.0,  # transformers reads the setting, and never applies it
        rope=_rope(config, "full_attention", config.positive("rope_theta", 1e6), config.values.get("rope_scaling")),
        sliding_rope=_rope(config, "sliding_attention", config.positive("rope_local_base_freq", 1e4), None),
    )
    return Gemma3(config, context, traits)
