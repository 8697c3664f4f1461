"""Rotary position tables. They are exported, so that no device computes its own sines."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foretree.models.config import Config, UnsupportedModelError


def rope_config(config: Config) -> Config:
    # transformers 5 writes rope_parameters; earlier versions wrote rope_scaling beside rope_theta.
    stated = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    return Config({**config.values, **stated, "rope_type": stated.get("rope_type") or stated.get("type")})


def rope_of_layer_type(config: Config, layer_type: str, defaults: Mapping[str, Any]) -> Config:
    stated = Config(config.get("rope_parameters", dict, dict(defaults))).get(layer_type, dict, defaults[layer_type])
    shared = {name: config.values.get(name) for name in ("rope_theta", "max_position_embeddings")}
    return rope_config(Config({**shared, "rope_parameters": stated}))


def rope_table(rope: Config, head_dim: int, context: int) -> Tensor:
    """Cosines and sines, [context, 2, pairs], computed in fp32 as transformers does."""
    rope.require("rope_interleaved", False)
    kind, amplitude = rope.get("rope_type", str, "default"), 1.0
    share = rope.positive("partial_rotary_factor", 1.0)
    turning = head_dim if kind == "proportional" else int(head_dim * share)
    if turning % 2 or not 0 < turning <= head_dim:
        raise UnsupportedModelError(f"rotating {turning} of a head's {head_dim} dimensions is not supported")
    frequencies = 1.0 / rope.positive("rope_theta", 10000.0) ** (torch.arange(0, turning, 2).float() / turning)
    if kind == "proportional":  # the slow pairs of the whole head stand still
        frequencies[int(share * head_dim // 2) :] = 0
        frequencies /= rope.positive("factor", 1.0)
    elif kind == "yarn":
        frequencies, amplitude = _yarn(frequencies, rope)
    elif kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":
        frequencies = _stretch_low_frequencies(frequencies, rope)
    elif kind == "longrope" and context <= rope.size("original_max_position_embeddings"):
        frequencies, amplitude = _short_longrope(frequencies, rope)
    elif kind != "default":
        supported = "linear, llama3, proportional, yarn"
        raise UnsupportedModelError(f"RoPE scaling {kind!r} is not supported (supported: {supported})")
    angles = torch.arange(context).float()[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * amplitude


def _short_longrope(frequencies: Tensor, rope: Config) -> tuple[Tensor, float]:
    factors, original = rope.get("short_factor", list), rope.size("original_max_position_embeddings")
    if len(factors) != len(frequencies) or not all(type(factor) in (int, float) and factor > 0 for factor in factors):
        raise UnsupportedModelError(f"config.json: short_factor must be {len(frequencies)} positive numbers")
    stretch = max(1.0, rope.positive("factor", rope.size("max_position_embeddings") / original))
    amplitude = rope.positive("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(2, original))))
    return frequencies / torch.tensor(factors), amplitude


def _yarn(frequencies: Tensor, rope: Config) -> tuple[Tensor, float]:
    """Pairs that turn often within the original context keep their speed, and those that hardly do are slowed."""
    declared, pairs = rope.size("max_position_embeddings", 2048, most=1 << 40), len(frequencies)
    original, theta = rope.size("original_max_position_embeddings", declared), rope.positive("rope_theta", 10000.0)
    factor = rope.positive("factor", declared / original)
    if theta == 1:
        raise UnsupportedModelError("YaRN with a rope_theta of 1 is not supported")
    first, last = (
        pairs * math.log(original / (2 * math.pi * rope.positive(name, turns))) / math.log(theta)
        for name, turns in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    growth = 0.1 * math.log(max(1.0, factor))
    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    amplitude = (1 + above * growth) / (1 + below * growth) if above > 0 and below > 0 else 1 + growth
    return frequencies * (1 - slowed + slowed / factor), rope.positive("attention_factor", amplitude)


def _stretch_low_frequencies(frequencies: Tensor, rope: Config) -> Tensor:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return (1 - kept) * frequencies / rope.positive("factor") + kept * frequencies
