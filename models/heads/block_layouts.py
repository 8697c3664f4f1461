"""Reads a block drafter's config, in the layouts of z-lab, Liquid, DeepSpec and the library "speculators"."""

from typing import NamedTuple

from foretree.models.base import Dimensions
from foretree.models.config import Config, UnsupportedModelError
from foretree.models.heads.base import Shapes
from foretree.runtime.bundle.constants import MAX_ROWS

AUX_TAPS = "aux_hidden_state_layer_ids"
MARKOV = "markov_head.markov_w1.weight"
# What tells each variant that cannot run: a part of a tensor's name or of the architecture's.
VARIANTS = {
    "DFlash2": ("DFlash2", "_conv.", "candidate_selector."),
    "DSpark with Gemma 4's layers": ("Gemma4DSpark",),
    "DSpark with a gated Markov head": ("markov_head.gate_proj.",),
    "DSpark with a recurrent (rnn) head": ("markov_head.joint_proj.",),
}


class BlockSettings(NamedTuple):
    taps: list[int]
    block: int  # rows: the anchor, then masks
    anchor_predicts: bool  # if so, a row scores the next position; if not, its own
    mask_token: int
    window: int
    causal: list[bool]  # by layer. Just these have the window
    interleaved: bool  # whether the rotary embedding pairs neighbouring values
    embedding_scale: float
    logit_cap: float


def flattened(config: Config) -> Config:
    nested = config.get("transformer_layer_config", dict, {}) | config.get("dflash_config", dict, {})
    return Config({**config.values, **nested})


def require_supported(config: Config, shapes: Shapes) -> None:
    names = [*map(str, config.get("architectures", list, [])), *shapes]
    for variant, marks in VARIANTS.items():
        if any(mark in name for mark in marks for name in names):
            raise UnsupportedModelError(f"{variant} is not supported")
    config.require("speculators_model_type", "dflash", "dspark")
    config.require("markov_head_type", "vanilla")
    for name in "output_multiplier", "attention_value_scale", "partial_rotary_factor":
        config.require(name, 1)
    config.require("use_swa", False)
    if config.get("markov_rank", int, 0) and MARKOV not in shapes:
        raise UnsupportedModelError(f"it lacks the matrix {MARKOV}")


def read_settings(config: Config, shapes: Shapes, target: Dimensions) -> BlockSettings:
    """`config` is flattened."""
    # "speculators" began with DFlash's layout for both kinds, and has stated it ever since there was a choice.
    like_deepspec = not config.has("speculators_model_type") and (MARKOV in shapes or config.has("num_anchors"))
    anchor_predicts = config.get("sample_from_anchor", bool, like_deepspec)
    if (block := config.size("block_size", 16, most=MAX_ROWS)) == 1 and not anchor_predicts:
        raise UnsupportedModelError("config.json: a block_size of 1 leaves nothing to guess")
    if not 0 <= (mask := config.get("mask_token_id", int)) < target.vocabulary:
        raise UnsupportedModelError(f"its mask_token_id, {mask}, is no token")
    window, causal = _attention(config, target.context)
    return BlockSettings(
        _taps(config, target.layers),
        block,
        anchor_predicts,
        mask,
        window,
        causal,
        interleaved=not config.get("rope_is_neox_style", bool, True),
        embedding_scale=config.positive("input_embedding_scale", 1.0),
        logit_cap=config.positive("final_logit_softcapping") if config.values.get("final_logit_softcapping") else 0.0,
    )


def _taps(config: Config, layers: int) -> list[int]:
    if config.has(AUX_TAPS):  # "speculators" counts a layer by its input; the others, by its output
        named, shift = config.get(AUX_TAPS, list), 0
    else:
        named, shift = config.get("target_layer_ids", list), 1
    if (made_for := config.size("num_target_layers", layers)) != layers:
        raise UnsupportedModelError(f"it was made for a target with {made_for} layers, but this one has {layers}")
    if not all(type(tap) is int and 0 <= tap + shift <= layers for tap in named):
        raise UnsupportedModelError(f"it reads the layers {named} of its target, but this one has {layers}")
    return [tap + shift for tap in named]


def _attention(config: Config, context: int) -> tuple[int, list[bool]]:
    """A layer sees either all the context and the whole block, or a window that ends at its own row."""
    causal = sliding = config.sliding_layers(lambda _: False)
    window = min(config.size("sliding_window"), context) if any(sliding) else context
    if stated := next(filter(config.has, ["is_causal", "causal"]), None):
        causal = [config.get(stated, bool)] * len(sliding)
    elif config.get("sliding_window_non_causal", bool, False):
        causal = [False] * len(sliding)
    if causal != sliding and window < context:
        what = "causal layers both with and without a window" if any(causal) else "a window that is not causal"
        raise UnsupportedModelError(f"it has {what}, which is supported only with a --context of up to {window}")
    return window if any(causal) else 0, causal
