"""Heads on the target's hidden states, one file for each kind. docs/heads.md lists their layouts."""

from collections.abc import Callable, Mapping
from typing import Any

from foretree.models.base import Dimensions
from foretree.models.config import Config
from foretree.models.heads import block, eagle, eagle3, medusa, mlp
from foretree.models.heads.base import Head, Shapes

# Configs do not tell the kinds apart, or even from a language model; the tensors' names do.
KINDS: dict[Callable[[Shapes], bool], Callable[[Config, Shapes, Dimensions], Head]] = {
    block.recognises: block.BlockHead,
    eagle3.recognises: eagle3.Eagle3,
    eagle.recognises: eagle.Eagle,
    medusa.recognises: medusa.Medusa,
    mlp.recognises: mlp.MlpSpeculator,
}


def is_head(shapes: Shapes) -> bool:
    return any(recognises(shapes) for recognises in KINDS)


def build_head(document: Mapping[str, Any], shapes: Shapes, target: Dimensions) -> Head:
    """With placeholders for weights."""
    config = Config(document)
    if not block.recognises(shapes):
        config.require("speculators_model_type", "eagle3", "eagle", "mlp_speculator")
    build = next(build for recognises, build in KINDS.items() if recognises(shapes))
    return build(config, shapes, target).eval().requires_grad_(False)
