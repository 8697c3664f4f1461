"""Ministral 3: Mistral with YaRN, and with queries that grow past the original context."""

import torch
from torch import nn

from foretree.models.config import Config
from foretree.models.rope import rope_config
from foretree.models.transformer import Traits, Transformer

DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}


def build(config: Config, context: int | None) -> Transformer:
    config = config.with_defaults(**DEFAULTS)
    sliding = [config.has("sliding_window")] * config.size("num_hidden_layers", most=1024)
    model, rope = Transformer(config, context, Traits(sliding=sliding)), rope_config(config)
    laps = torch.arange(model.dimensions.context) // rope.size("original_max_position_embeddings")
    if laps.any():
        model.query_scales = nn.Buffer(1 + rope.get("llama_4_scaling_beta", float) * laps.log1p())
    return model
