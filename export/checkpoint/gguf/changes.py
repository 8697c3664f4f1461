"""Undoes what llama.cpp's converter does to tensors. Each function also works on one that has only a shape."""

from collections.abc import Callable

import torch
from torch import Tensor

from foretree.export.checkpoint.gguf.configs import Config

Undo = Callable[[Tensor, Config], Tensor]


def transposed(tensor: Tensor, _: Config) -> Tensor:
    return tensor.t()


def shifted(tensor: Tensor, _: Config) -> Tensor:
    """A norm whose gain is 1 + weight is stored as its gain."""
    return tensor.float() - 1


def flat(tensor: Tensor, _: Config) -> Tensor:
    return tensor.flatten()


def depthwise(tensor: Tensor, _: Config) -> Tensor:
    return tensor.unsqueeze(1) if tensor.ndim == 2 else tensor  # a bias stays


def log_rates(tensor: Tensor, _: Config) -> Tensor:
    """A_log is stored as -exp(A_log)."""
    return tensor.float().flatten().neg().log()


def interleaved(heads: str) -> Undo:
    """The two halves of each head are stored in turns, so that RoPE turns neighbours. `heads` names their count."""
    return lambda tensor, config: tensor.unflatten(0, (config[heads], -1, 2)).transpose(1, 2).flatten(0, 2)


def tiled(axis: int = 0, after_keys: bool = False, first: Undo | None = None) -> Undo:
    """DeltaNet's value heads are stored as the first of every key head, then the second of each, and so on."""

    def grouped(tensor: Tensor, config: Config) -> Tensor:
        keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
        start = 2 * keys * config["linear_key_head_dim"] if after_keys else 0
        kept, moved = (first(tensor, config) if first else tensor).tensor_split([start], axis)
        moved = moved.unflatten(axis, (values // keys, keys, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)
        return torch.cat([kept, moved], axis)

    return grouped
