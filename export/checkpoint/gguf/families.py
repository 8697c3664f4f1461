"""How llama.cpp's converter stores each family: a row for each of its architectures."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from foretree.export.checkpoint.gguf import changes, configs
from foretree.export.checkpoint.gguf.settings import Settings

# By module, or by a tensor's whole name. "#" stands for a layer's number, and "*" for that of each part of a tensor.
# Tensors that are given one name are joined, in this order.
LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.attn_q": "model.layers.#.self_attn.q_proj",
    "blk.#.attn_k": "model.layers.#.self_attn.k_proj",
    "blk.#.attn_v": "model.layers.#.self_attn.v_proj",
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_gate": "model.layers.#.mlp.gate_proj",
    "blk.#.ffn_up": "model.layers.#.mlp.up_proj",
    "blk.#.ffn_down": "model.layers.#.mlp.down_proj",
}
HEAD_NORMS = {
    "blk.#.attn_q_norm": "model.layers.#.self_attn.q_norm",
    "blk.#.attn_k_norm": "model.layers.#.self_attn.k_norm",
}
GEMMA = LLAMA | {
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_norm": "model.layers.#.pre_feedforward_layernorm",
    "blk.#.post_ffw_norm": "model.layers.#.post_feedforward_layernorm",
}
PHI3 = LLAMA | {
    "blk.#.attn_qkv": "model.layers.#.self_attn.qkv_proj",
    "blk.#.ffn_up": "model.layers.#.mlp.gate_up_proj",
}
GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.#.attn_norm": "transformer.h.#.ln_1",
    "blk.#.attn_qkv": "transformer.h.#.attn.c_attn",
    "blk.#.attn_output": "transformer.h.#.attn.c_proj",
    "blk.#.ffn_norm": "transformer.h.#.ln_2",
    "blk.#.ffn_up": "transformer.h.#.mlp.c_fc",
    "blk.#.ffn_down": "transformer.h.#.mlp.c_proj",
}
GEMMA4 = {
    "per_layer_token_embd": "model.layers.*.embed_tokens",  # as one tensor of floats, it can take 10 GB
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.#.inp_gate": "model.layers.#.per_layer_input_gate",
    "blk.#.proj": "model.layers.#.per_layer_projection",
    "blk.#.post_norm": "model.layers.#.post_per_layer_input_norm",
    "blk.#.layer_output_scale.weight": "model.layers.#.layer_scalar",
}
EXPERTS = {
    "blk.#.ffn_gate_inp": "model.layers.#.mlp.gate",
    "blk.#.ffn_gate_exps": "model.layers.#.mlp.experts.*.gate_proj",
    "blk.#.ffn_up_exps": "model.layers.#.mlp.experts.*.up_proj",
    "blk.#.ffn_down_exps": "model.layers.#.mlp.experts.*.down_proj",
}
GRANITE_MOE = LLAMA | {
    **{stored: ours.replace(".mlp.", ".block_sparse_moe.") for stored, ours in EXPERTS.items()},
    "blk.#.ffn_gate_inp": "model.layers.#.block_sparse_moe.router.layer",
    "blk.#.ffn_gate": "model.layers.#.shared_mlp.input_linear",
    "blk.#.ffn_up": "model.layers.#.shared_mlp.input_linear",
    "blk.#.ffn_down": "model.layers.#.shared_mlp.output_linear",
    "blk.#.ffn_gate_shexp": "model.layers.#.shared_mlp.input_linear",
    "blk.#.ffn_up_shexp": "model.layers.#.shared_mlp.input_linear",
    "blk.#.ffn_down_shexp": "model.layers.#.shared_mlp.output_linear",
}
MAMBA2 = {
    "blk.#.ssm_in": "model.layers.#.mamba.in_proj",
    "blk.#.ssm_conv1d": "model.layers.#.mamba.conv1d",
    "blk.#.ssm_dt.bias": "model.layers.#.mamba.dt_bias",
    "blk.#.ssm_a": "model.layers.#.mamba.A_log",
    "blk.#.ssm_d": "model.layers.#.mamba.D",
    "blk.#.ssm_norm": "model.layers.#.mamba.norm",
    "blk.#.ssm_out": "model.layers.#.mamba.out_proj",
}
LFM2 = LLAMA | {
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "blk.#.attn_norm": "model.layers.#.operator_norm",
    "blk.#.attn_output": "model.layers.#.self_attn.out_proj",
    "blk.#.attn_q_norm": "model.layers.#.self_attn.q_layernorm",
    "blk.#.attn_k_norm": "model.layers.#.self_attn.k_layernorm",
    "blk.#.shortconv.in_proj": "model.layers.#.conv.in_proj",
    "blk.#.shortconv.conv": "model.layers.#.conv.conv",
    "blk.#.shortconv.out_proj": "model.layers.#.conv.out_proj",
    "blk.#.ffn_norm": "model.layers.#.ffn_norm",
    "blk.#.ffn_gate": "model.layers.#.feed_forward.w1",
    "blk.#.ffn_up": "model.layers.#.feed_forward.w3",
    "blk.#.ffn_down": "model.layers.#.feed_forward.w2",
    "blk.#.ffn_gate_inp": "model.layers.#.feed_forward.gate",
    "blk.#.exp_probs_b.bias": "model.layers.#.feed_forward.expert_bias",
    "blk.#.ffn_gate_exps": "model.layers.#.feed_forward.experts.*.w1",
    "blk.#.ffn_up_exps": "model.layers.#.feed_forward.experts.*.w3",
    "blk.#.ffn_down_exps": "model.layers.#.feed_forward.experts.*.w2",
}
QWEN3 = LLAMA | HEAD_NORMS
QWEN3_5 = QWEN3 | {
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.attn_qkv": "model.layers.#.linear_attn.in_proj_qkv",
    "blk.#.attn_gate": "model.layers.#.linear_attn.in_proj_z",
    "blk.#.ssm_alpha": "model.layers.#.linear_attn.in_proj_a",
    "blk.#.ssm_beta": "model.layers.#.linear_attn.in_proj_b",
    "blk.#.ssm_conv1d": "model.layers.#.linear_attn.conv1d",
    "blk.#.ssm_dt.bias": "model.layers.#.linear_attn.dt_bias",
    "blk.#.ssm_a": "model.layers.#.linear_attn.A_log",
    "blk.#.ssm_norm": "model.layers.#.linear_attn.norm",
    "blk.#.ssm_out": "model.layers.#.linear_attn.out_proj",
    "blk.#.nextn.eh_proj": "mtp.fc",
    "blk.#.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.#.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.#.nextn.shared_head_norm": "mtp.norm",
}


def _shifted_norms(names: Mapping[str, str]) -> dict[str, changes.Undo]:
    return {stored: changes.shifted for stored in names if stored.endswith("norm") and stored != "blk.#.ssm_norm"}


# By the same keys.
INTERLEAVED = {
    "blk.#.attn_q": changes.interleaved("num_attention_heads"),
    "blk.#.attn_k": changes.interleaved("num_key_value_heads"),
}
GPT2_CHANGES = {stored: changes.transposed for stored, ours in GPT2.items() if ".c_" in ours}
LFM2_CHANGES = {"blk.#.shortconv.conv": changes.depthwise}
MAMBA2_CHANGES = {
    "blk.#.ssm_conv1d": changes.depthwise,
    "blk.#.ssm_a": changes.log_rates,
    "blk.#.ssm_d": changes.flat,
    "blk.#.ssm_norm": changes.flat,
}
QWEN3_5_CHANGES = _shifted_norms(QWEN3_5) | {
    "blk.#.attn_qkv": changes.tiled(after_keys=True),
    "blk.#.attn_gate": changes.tiled(),
    "blk.#.ssm_alpha": changes.tiled(),
    "blk.#.ssm_beta": changes.tiled(),
    "blk.#.ssm_conv1d": changes.tiled(after_keys=True, first=changes.depthwise),
    "blk.#.ssm_dt.bias": changes.tiled(),
    "blk.#.ssm_a": changes.tiled(first=changes.log_rates),
    "blk.#.ssm_out": changes.tiled(axis=1),
}


class Family(NamedTuple):
    model_type: str  # unless its config names another
    names: Mapping[str, str]
    config: Callable[[Settings], configs.Config] = configs.decoder
    undoing: Mapping[str, changes.Undo] = {}


FAMILIES = {
    "gemma2": Family("gemma2", GEMMA, configs.gemma2, _shifted_norms(GEMMA)),
    "gemma3": Family("gemma3_text", GEMMA | HEAD_NORMS, configs.gemma3, _shifted_norms(GEMMA | HEAD_NORMS)),
    "gemma4": Family("gemma4_text", GEMMA | HEAD_NORMS | GEMMA4, configs.gemma4),
    "gpt2": Family("gpt2", GPT2, configs.gpt2, GPT2_CHANGES),
    "granite": Family("granite", LLAMA, configs.granite, INTERLEAVED),
    "granitehybrid": Family("granitemoehybrid", GRANITE_MOE | MAMBA2, configs.granite, INTERLEAVED | MAMBA2_CHANGES),
    "granitemoe": Family("granitemoe", GRANITE_MOE, configs.granite, INTERLEAVED),
    "lfm2": Family("lfm2", LFM2, configs.lfm2, LFM2_CHANGES),
    "lfm2moe": Family("lfm2_moe", LFM2, configs.lfm2_moe, LFM2_CHANGES),
    "llama": Family("llama", LLAMA, undoing=INTERLEAVED),  # Mistral too
    "mistral3": Family("ministral3", LLAMA, configs.mistral3, INTERLEAVED),
    "olmoe": Family("olmoe", QWEN3 | EXPERTS, configs.olmoe),
    "phi3": Family("phi3", PHI3, configs.phi3),
    "qwen2": Family("qwen2", LLAMA),
    "qwen3": Family("qwen3", QWEN3),
    "qwen35": Family("qwen3_5_text", QWEN3_5, configs.qwen3_5, QWEN3_5_CHANGES),
    "qwen3moe": Family("qwen3_moe", QWEN3 | EXPERTS, configs.qwen3_moe),
    "smollm3": Family("smollm3", LLAMA, undoing=INTERLEAVED),
}
