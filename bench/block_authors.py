"""For authors.py: what each block drafter's own code drafts."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers

import blocks
import heads
from support import CONTEXT

Reference = Callable[[list[int], list[int]], torch.Tensor]

# In training, "speculators" measures a window from the anchor; its engines, and we, from each row.
CHANGES = {"dspark-speculators": {"transformer_layer_config": blocks.BIASED | {"sliding_window": CONTEXT}}}


def loaded(head: Any, tensors: dict[str, torch.Tensor]) -> Any:
    tensors = {name: own for name, own in tensors.items() if "confidence" not in name}
    missing, unexpected = head.load_state_dict(tensors, strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    return head.eval()


def _qwen3(kind: str, **more: Any) -> Any:
    return transformers.Qwen3Config(**blocks.CONFIGS[kind], attn_implementation="sdpa", **more)


def _inputs(head: Any, module: Any, target: Any, tokens: list[int]) -> tuple[torch.Tensor, ...]:
    """The positions of the context and the block, the block's tokens, and the target's states."""
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([tokens[-1:] + [head.mask_token_id] * (head.block_size - 1)])
    positions = torch.arange(len(tokens) - 1 + head.block_size)[None]
    return positions, block, module.extract_context_feature(states, head.target_layer_ids)


def z_lab(kind: str, target: Any) -> Reference:
    module = importlib.import_module("dflash.model")
    head = loaded(module.DFlashDraftModel(_qwen3(kind, num_target_layers=heads.LAYERS)), blocks.random_tensors(kind))

    def logits(tokens: list[int], path: list[int]) -> torch.Tensor:
        positions, block, states = _inputs(head, module, target, tokens)
        x = head(positions, None, target.get_input_embeddings()(block), states, is_causal=False)
        return target.lm_head(x[0, 1 + len(path)])

    return logits


def deepspec(kind: str, target: Any) -> Reference:
    module = importlib.import_module("deepspec.modeling.dspark")
    run_block = importlib.import_module("deepspec.eval.dspark.draft_ops").forward_dspark_draft_block
    head = loaded(module.Qwen3DSparkModel(_qwen3(kind, enable_confidence_head=False)), blocks.random_tensors(kind))

    def logits(tokens: list[int], path: list[int]) -> torch.Tensor:
        positions, block, states = _inputs(head, module, target, tokens)
        given = {"draft_input_ids": block, "position_ids": positions, "target_hidden_states": states}
        cache = transformers.DynamicCache()
        cache.crop = lambda _: None  # it is thrown away, and transformers no longer takes DeepSpec's argument
        given |= {"past_key_values_draft": cache, "start": len(tokens) - 1}
        base = head.compute_logits(run_block(head, **given, block_size=head.block_size))[:, len(path)]
        return head.sample_draft_token_step(base, prev_token_ids=torch.tensor((tokens + path)[-1:]))[1][0]

    return logits


def speculators(kind: str, target: Any) -> Reference:
    module = importlib.import_module(f"speculators.models.{kind[:6]}")
    build = module.DSparkDraftModel if kind.startswith("dspark") else module.DFlashDraftModel
    own = {"draft_vocab_size": blocks.REDUCED, "enable_confidence_head": False}
    config = build.config_class(**blocks.CONFIGS[kind] | CHANGES.get(kind, {}) | own)
    config.transformer_layer_config._attn_implementation = "eager"
    head = loaded(build(config), tensors := blocks.random_tensors(kind))
    losses, outputs = importlib.import_module("speculators.losses"), []
    eager = {"loss_config": losses.resolve_loss_config("kl_div", "eager")}  # the others need Triton
    eager |= {"tv_loss_fn": losses.eager.tv_loss} if kind.startswith("dspark") else {}
    head.lm_head.register_forward_hook(lambda _, __, output: outputs.append(output[0]))

    def logits(tokens: list[int], path: list[int]) -> torch.Tensor:
        """Its training pass, with the last token as the only anchor."""
        ids = torch.tensor([tokens + [0] * config.block_size])
        states = target(ids, output_hidden_states=True).hidden_states
        tapped = torch.cat([states[at] for at in head.target_layer_ids], 2)
        anchors = torch.arange(ids.shape[1])[None] == len(tokens) - 1
        head(tapped, ids, anchors, states[-1], 0 * ids, max_anchors=1, **eager)
        found = outputs[-1][1 + len(path)]
        if kind.startswith("dspark"):
            previous = torch.tensor((tokens + path)[-1])
            found = found + head.markov_head.block_bias(prev_token_ids=previous, hidden_states=None)
        return heads.widened(found, tensors)

    return logits


REFERENCES = {
    "dflash": z_lab,
    "dflash-deepspec": deepspec,
    "dspark": deepspec,
    "dflash-speculators": speculators,
    "dspark-speculators": speculators,
}
