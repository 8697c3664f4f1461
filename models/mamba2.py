"""Mamba2's mixer, as Granite 4 has it."""

import math

import torch
from torch import Tensor

from foretree.kernels.layout import MAX_HEAD_DIM
from foretree.models.base import Cut, Norm, Projection, Rows, placeholder
from foretree.models.caches import State
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.operators import gate, linear
from foretree.models.recurrence import Convolution, Mixer, convolve, recur


class Mamba2(Mixer):
    """In the recurrence's terms, its C, B and x are queries, keys and values."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require("time_step_limit", [0, math.inf], (0, math.inf), [0, {"__float__": "Infinity"}])
        self.hidden, self.heads = config.size("hidden_size"), config.size("mamba_n_heads", 128, most=1024)
        self.inner, self.groups = config.size("mamba_expand", 2) * self.hidden, config.size("mamba_n_groups", 1)
        if self.inner % self.heads or self.inner // self.heads > MAX_HEAD_DIM or self.heads % self.groups:
            raise UnsupportedModelError(
                f"mamba_n_heads ({self.heads}) must divide {self.inner} into at most {MAX_HEAD_DIM}, "
                f"and be a multiple of mamba_n_groups ({self.groups})"
            )
        key_size, bias = config.size("mamba_d_state", 256, MAX_HEAD_DIM), config.get("mamba_proj_bias", bool, False)
        self.channels = self.inner + 2 * self.groups * key_size
        self.qkv_proj, self.z_proj = (Projection(self.hidden, size, bias) for size in (self.channels, self.inner))
        self.dt_proj = Projection(self.hidden, self.heads, bias, exact=True)
        self.conv1d = Convolution(config, "mamba_d_conv", 4, self.channels, config.get("mamba_conv_bias", bool, True))
        self.A_log, self.dt_bias, self.D = (placeholder(self.heads) for _ in range(3))
        self.norm = Norm(self.inner, config.positive("rms_norm_eps", 1e-6))
        self.out_proj = Projection(self.inner, self.hidden, bias)
        self.caches = self.conv1d.tail, State(self.heads, key_size, self.inner // self.heads)

    def cuts(self) -> dict[str, Cut]:
        """A checkpoint has one matrix for z, x, B, C and dt, and the convolution's channels in that order."""
        inner, channels, total = self.inner, self.channels, self.inner + self.channels + self.heads

        def ordered(stored: Tensor) -> Tensor:
            return torch.cat(stored.tensor_split([inner, (inner + channels) // 2])[::-1])

        cuts = {
            "conv1d.weight": Cut(
                "conv1d.weight", (channels, 1, self.conv1d.tail.taps), lambda stored: ordered(stored)[:, 0].T
            ),
            "conv1d.bias": Cut("conv1d.bias", (channels,), ordered),
        }
        for kind, shape in ("weight", (total, self.hidden)), ("bias", (total,)):
            whole = f"in_proj.{kind}", shape
            cuts[f"z_proj.{kind}"] = Cut(*whole, lambda stored: stored[:inner])
            cuts[f"qkv_proj.{kind}"] = Cut(*whole, lambda stored: ordered(stored[inner : inner + channels]))
            cuts[f"dt_proj.{kind}"] = Cut(*whole, lambda stored: stored[inner + channels :])
        return cuts

    def forward(self, x: Tensor, norm: Norm, caches: list[Tensor], rows: Rows) -> tuple[Tensor, list[Tensor]]:
        projected = linear(x, self.qkv_proj, self.z_proj, live=rows.live, norm=norm)
        steps = linear(x, self.dt_proj, live=rows.live, norm=norm)
        qkv, tail = convolve(projected, self.conv1d, caches[0], rows, gated=False)
        mixed, state = recur(qkv, steps, caches[1], rows, self.A_log, self.dt_bias, self.D)
        settings = {"first": self.channels, "group": self.inner // self.groups}
        return gate(mixed, projected, rows.live, "silu", norm=self.norm, norms_first=False, **settings), [tail, state]
