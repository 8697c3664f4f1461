"""Granite 3 and 4: Llama with four multipliers; and, by model_type, experts, an MLP beside them, and Mamba2 layers."""

import dataclasses

from foretree.models.config import Config
from foretree.models.experts import Routing
from foretree.models.mamba2 import Mamba2
from foretree.models.transformer import Traits, Transformer

MIXTURE_NAMES = (
    (".moe.gate.", ".block_sparse_moe.router.layer.", ".block_sparse_moe.router."),
    (".moe.", ".block_sparse_moe."),
    (".experts.gate_up_proj", ".input_linear.weight", ".experts.gate_up_proj"),
    (".experts.down_proj", ".output_linear.weight", ".experts.down_proj"),
    (".mlp.gate_up_proj.", ".shared_mlp.input_linear."),
    (".mlp.down_proj.", ".shared_mlp.output_linear."),
    (".mixer.", ".mamba."),
)
IS_MAMBA = {"attention": False, "full_attention": False, "mamba": True, "linear_attention": True}


def build(config: Config, context: int | None) -> Transformer:
    bias, family = config.get("attention_bias", bool, False), config.values.get("model_type")
    traits = Traits(
        qkv_bias=bias,
        output_bias=bias,
        embedding_scale=config.positive("embedding_multiplier", 1.0),
        score_scale=config.positive("attention_multiplier", 1.0),
        residual_scale=config.positive("residual_multiplier", 1.0),
        logit_scale=1 / config.positive("logits_scaling", 1.0),
    )
    if family == "granite":
        return Transformer(config, context, dataclasses.replace(traits, mlp_bias=config.get("mlp_bias", bool, False)))
    hybrid, layers = family == "granitemoehybrid", config.size("num_hidden_layers", most=1024)
    shared = config.get("shared_intermediate_size", int, 1024 * hybrid) if family != "granitemoe" else 0
    traits = dataclasses.replace(traits, fused_mlp=True, stored_as=MIXTURE_NAMES)
    if config.get("num_local_experts", int, 8):
        routing = Routing(*Routing.sizes(config, 8, 2, "intermediate_size"), renormalises=True, shared=shared > 0)
        traits = dataclasses.replace(traits, routing=routing, sparse=[True] * layers)
    if hybrid:
        recurrent = config.for_each_layer("layer_types", IS_MAMBA, lambda _: True)
        unrotated = [config.values.get("position_embedding_type") != "rope"] * layers
        traits = dataclasses.replace(traits, recurrent=recurrent, mixer=Mamba2, unrotated=unrotated)
    return Transformer(config.with_values(intermediate_size=shared), context, traits)
