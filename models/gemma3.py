"""Gemma 3, text only: as Gemma 2, with norms of queries and keys, and a rotation of its own for the windows."""

import dataclasses

from foretree.models.config import Config
from foretree.models.gemma2 import DEFAULTS, gemma_traits
from foretree.models.rope import rope_config
from foretree.models.transformer import Transformer


def _rope(config: Config, layer_type: str, theta: float, scaling: object) -> Config:
    stated = Config(config.get("rope_parameters", dict, {})).get(layer_type, dict, {})
    return rope_config(Config({"rope_theta": theta, "rope_parameters": stated, "rope_scaling": scaling}))


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(**DEFAULTS | {"max_position_embeddings": 131072, "vocab_size": 262208})
    traits = dataclasses.replace(
        gemma_traits(config, config.size("sliding_window_pattern", 6)),
        head_norms=True,
        score_cap=0.0,  # transformers reads the setting, and never applies it
        rope=_rope(config, "full_attention", config.positive("rope_theta", 1e6), config.values.get("rope_scaling")),
        sliding_rope=_rope(config, "sliding_attention", config.positive("rope_local_base_freq", 1e4), None),
    )
    return Transformer(config, context, traits)
