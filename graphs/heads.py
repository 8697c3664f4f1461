"""The graphs of a head. They hold the target, which holds the head, since a head may use the target's weights."""

import torch
from torch import Tensor

from foretree.graphs.choosing import RANKS, choice_ports, rank
from foretree.graphs.decoding import GUESSES, ROW_PORTS, cache_ports, commit_graph, rows_of
from foretree.graphs.signature import Port, Signature, integers
from foretree.models.causal import CausalModel
from foretree.models.heads.base import Head, LayerHead, StagedHead
from foretree.runtime.bundle.constants import UPDATED


def head_graphs(target: CausalModel, head: Head) -> dict[str, Signature]:
    if isinstance(head, LayerHead):
        return {"draft": _layer_graph(target, head), "draft_commit": commit_graph(head.dimensions)}
    if isinstance(head, StagedHead):
        return {f"stage_{index}": _stage_graph(target, head, index) for index in range(head.stages)}
    return {}


def _layer_graph(target: CausalModel, head: LayerHead) -> Signature:
    caches = cache_ports(head.dimensions)

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        logits, updated, states = head(target, rows_of(inputs), inputs["states"], [inputs[name] for name in caches])
        return [*rank(logits, inputs, RANKS), logits, *states, *updated]

    inputs = ROW_PORTS | caches | choice_ports(head.dimensions.vocabulary)
    inputs["states"] = Port(torch.float32, ("rows", head.state_size))
    return Signature(inputs, [*GUESSES, "next_states", *(name + UPDATED for name in caches)], compute, target)


def _stage_graph(target: CausalModel, head: StagedHead, index: int) -> Signature:
    passes_on = head.recurrent and index + 1 < head.stages

    def compute(inputs: dict[str, Tensor]) -> list[Tensor]:
        logits, state = head.stage(target, index, inputs["tokens"], inputs["states"], inputs["live_picks"])
        return [*rank(logits, inputs, RANKS), logits, *([state] if passes_on else [])]

    inputs = {"tokens": integers("picked"), "states": Port(torch.float32, ("picked", head.stage_input(index)))}
    outputs = [*GUESSES, *(["next_states"] if passes_on else [])]
    return Signature(inputs | choice_ports(head.dimensions.vocabulary), outputs, compute, target)
