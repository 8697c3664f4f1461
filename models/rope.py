"""Rotary position tables. They are exported, so that no device computes its own sines."""

import math

import torch
from torch import Tensor

from foretree.models.config import Config, UnsupportedModelError


def rope_config(config: Config) -> Config:
    # transformers 5 writes rope_parameters; earlier versions wrote rope_scaling beside rope_theta.
    stated = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    return Config({**config.values, **stated, "rope_type": stated.get("rope_type") or stated.get("type")})


def rope_table(rope: Config, head_dim: int, context: int) -> Tensor:
    """Cosines and sines, [context, 2, pairs], computed in fp32 as transformers does."""
    rope.require("rope_interleaved", False)
    turning = int(head_dim * rope.positive("partial_rotary_factor", 1.0))
    if turning % 2 or not 0 < turning <= head_dim:
        raise UnsupportedModelError(f"rotating {turning} of a head's {head_dim} dimensions is not supported")
    frequencies = 1.0 / rope.positive("rope_theta", 10000.0) ** (torch.arange(0, turning, 2).float() / turning)
    kind, amplitude = rope.get("rope_type", str, "default"), 1.0
    if kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":
        frequencies = _stretch_low_frequencies(frequencies, rope)
    elif kind == "longrope" and context <= rope.size("original_max_position_embeddings"):
        frequencies, amplitude = _short_longrope(frequencies, rope)
    elif kind != "default":
        raise UnsupportedModelError(f"RoPE scaling {kind!r} is not supported (supported: linear, llama3)")
    angles = torch.arange(context).float()[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * amplitude


def _short_longrope(frequencies: Tensor, rope: Config) -> tuple[Tensor, float]:
    factors, original = rope.get("short_factor", list), rope.size("original_max_position_embeddings")
    if len(factors) != len(frequencies) or not all(type(factor) in (int, float) and factor > 0 for factor in factors):
        raise UnsupportedModelError(f"config.json: short_factor must be {len(frequencies)} positive numbers")
    stretch = max(1.0, rope.positive("factor", rope.size("max_position_embeddings") / original))
    amplitude = rope.positive("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(2, original))))
    return frequencies / torch.tensor(factors), amplitude


def _stretch_low_frequencies(frequencies: Tensor, rope: Config) -> Tensor:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return (1 - kept) * frequencies / rope.positive("factor") + kept * frequencies
