"""A mixture of experts: a router, and SwiGLU MLPs of which each row takes a few."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretree.kernels.layout import MAX_EXPERTS
from foretree.models.base import Cut, Norm, Projection, placeholder
from foretree.models.config import Config
from foretree.models.operators import linear, node, normalise, project

LEAST_ROWS = 32  # that calibration shows to each expert, whether the router chose it or not


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    inner: int
    renormalises: bool  # so that the weights of the chosen add up to 1
    sigmoid: bool = False  # of each logit, or else their softmax
    biased: bool = False  # whether a bias takes part in the choice
    scale: float = 1.0
    shared: bool = False  # whether the layer also has its usual MLP

    @classmethod
    def sizes(cls, config: Config, experts: int, chosen: int, inner: str) -> tuple[int, int, int]:
        """From a family's defaults, and its name for an expert's width."""
        name = "num_local_experts" if config.has("num_local_experts") else "num_experts"
        experts = config.size(name, experts, most=MAX_EXPERTS)
        return experts, config.size("num_experts_per_tok", chosen, most=experts), config.size(inner)


class Expert(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Projection(hidden, inner), Projection(hidden, inner)
        self.down_proj = Projection(inner, hidden)


class Mixture(nn.Module):
    def __init__(self, hidden: int, routing: Routing, scale: float) -> None:
        super().__init__()
        self.hidden, self.routing, self.scale = hidden, routing, scale * routing.scale
        self.gate = Projection(hidden, routing.experts, exact=True)  # a rounding error could change the choice
        self.experts = nn.ModuleList(Expert(hidden, routing.inner) for _ in range(routing.experts))
        self.expert_bias = placeholder(routing.experts) if routing.biased else None

    def cuts(self) -> dict[str, Cut]:
        """For checkpoints that stack the experts."""
        count, inner, hidden = self.routing.experts, self.routing.inner, self.hidden
        places = {
            "gate_proj": ("experts.gate_up_proj", (count, 2 * inner, hidden), slice(inner)),
            "up_proj": ("experts.gate_up_proj", (count, 2 * inner, hidden), slice(inner, None)),
            "down_proj": ("experts.down_proj", (count, hidden, inner), slice(None)),
        }
        return {
            f"experts.{expert}.{part}.weight": Cut(name, shape, functools.partial(_rows_of, expert, rows))
            for expert in range(count)
            for part, (name, shape, rows) in places.items()
        }

    def forward(self, x: Tensor, norm: Norm, residual: Tensor, live: Tensor) -> Tensor:
        """residual + the weighted outputs of the chosen experts for norm(x)."""
        logits, routing = linear(x, self.gate, live=live, norm=norm), self.routing
        if torch.onnx.is_in_onnx_export():
            # The first expert stands for all: see `of_expert`.
            inputs = [x, residual, logits, live, norm.weight, self.expert_bias, *self.experts[0].parameters()]
            settings = {"count": routing.experts, "chosen": routing.chosen, "inner": routing.inner}
            settings |= {"sigmoid": int(routing.sigmoid), "renormalises": int(routing.renormalises)}
            numbers = {"epsilon": norm.epsilon, "offset": norm.offset, "scale": self.scale}
            return node("Experts", inputs, [(torch.float32, x.shape)], **settings, **numbers)[0]
        chances = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        merits = chances if self.expert_bias is None else chances + self.expert_bias
        chosen = torch.zeros_like(chances, dtype=torch.bool).scatter_(1, merits.topk(routing.chosen).indices, True)
        weights, x = chances * chosen, normalise(x, norm, live)
        if routing.renormalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-6 * routing.sigmoid)
        for index, expert in enumerate(cast(list[Expert], self.experts)):
            count = min(len(x), max(LEAST_ROWS, int(chosen[:, index].sum())))
            own = (chances[:, index] + 2 * chosen[:, index]).topk(count).indices
            gate, up = project(x[own], [expert.gate_proj, expert.up_proj], None).chunk(2, dim=1)
            output = project(functional.silu(gate) * up, [expert.down_proj], None)
            residual = residual.index_add(0, own, output * weights[own, index, None], alpha=self.scale)
        return residual


@contextmanager
def only_first_experts(model: nn.Module) -> Iterator[None]:
    """For the tracer, which would spend minutes on thousands of parameters that no node names."""
    whole = {own: own.experts for own in model.modules() if isinstance(own, Mixture)}
    try:
        for mixture, experts in whole.items():
            mixture.experts = experts[:1]
        yield
    finally:
        for mixture, experts in whole.items():
            mixture.experts = experts


def of_expert(parameter: str, expert: int) -> str:
    """From the name of the first expert's parameter."""
    return parameter.replace(".experts.0.", f".experts.{expert}.")


def _rows_of(expert: int, rows: slice, stored: Tensor) -> Tensor:
    return stored[expert, rows]
