"""Writes a transformers model as llama.cpp's converter does, with the tensor names of the package gguf."""

import json
import math
import re

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType
# The others are named as in transformers.
ARCHITECTURES = {"gemma3_text": "gemma3", "gemma4_text": "gemma4", "mistral": "llama", "ministral3": "mistral3"}
ARCHITECTURES |= {"granitemoehybrid": "granitehybrid", "granitemoeshared": "granitemoe", "lfm2_moe": "lfm2moe"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_moe": "qwen3moe"}
INTERLEAVED = ("llama", "smollm3", "mistral3", "granite", "granitemoe", "granitehybrid")
# Each key, from the first of these settings that a config has.
KEYS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "mamba_d_state linear_key_head_dim",
    "ssm.group_count": "mamba_n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_n_heads linear_num_value_heads",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
YARN_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# The converter names these itself, with no help from the package's table.
OWN_NAMES = {
    r".*experts\.(gate|up|down)_proj$": r"ffn_\1_exps.weight",
    r".*shared_mlp\.(gate|up|down)_proj\.weight": r"ffn_\1_shexp.weight",
    r".*router\.weight": "ffn_gate_inp.weight",
    r".*dt_bias": "ssm_dt.bias",
    r".*expert_bias": "exp_probs_b.bias",
    r".*layer_scalar": "layer_output_scale.weight",
}


def byte_level(tokenizer, size, pre="gpt-2"):
    """The metadata for a transformers tokenizer."""
    document, added = json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.added_tokens_decoder
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [1 if at not in added else 3 if added[at].special else 4 for at in range(len(tokens))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{at}]" for at in range(len(tokens), size)],
        "tokenizer.ggml.token_type": types + [5] * (size - len(tokens)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in document["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def settings_and_factors(config):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        inner, epsilon = 4 * config.hidden_size, config.layer_norm_epsilon
        return settings | {"feed_forward_length": inner, "attention.layer_norm_epsilon": epsilon}, {}
    rope, factors = config.rope_parameters.get("full_attention", config.rope_parameters), {}
    stated = config.to_dict()
    head_dim = stated.get("head_dim") or config.hidden_size // config.num_attention_heads
    settings |= {key: stated[name] for key, names in KEYS.items() for name in names.split() if name in stated}
    settings |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": stated["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if config.model_type.startswith(("gemma", "phi3")):
        settings["attention.sliding_window"] = config.sliding_window
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings |= {key: rope.get(name) for key, name in YARN_KEYS.items()}
    elif rope["rope_type"] == "proportional":
        pairs = config.per_layer_config[-1].head_dim // 2
        turning = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
        factors = {"rope_freqs.weight": np.float32(np.where(turning, 1, 1e30))}
    elif rope["rope_type"] == "longrope":
        original = config.original_max_position_embeddings
        amplitude = math.sqrt(1 + math.log(config.max_position_embeddings / original) / math.log(original))
        settings |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": amplitude}
        factors = {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    return settings, factors


def settings_by_layer(model):
    config, layers = model.config, getattr(model.base_model, "layers", [])
    family, attends = config.model_type, [hasattr(layer, "self_attn") and bool(layer.self_attn) for layer in layers]
    if family == "qwen3_5_text":
        return {
            "attention.recurrent_layers": [not own for own in attends],
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "rope.dimension_sections": [11, 11, 10, 0],
        }
    if family == "gemma4_text":
        own = [config.per_layer_config[at] for at in range(len(layers))]
        keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return {key + end: own[at].head_dim for key in keys for end, at in (("", -1), ("_swa", 0))} | {
            "attention.head_count_kv": [layer.num_key_value_heads for layer in own],
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        }
    if all(attends):
        return {}
    settings = {"attention.head_count_kv": [config.num_key_value_heads * own for own in attends]}
    if family == "granitemoehybrid":
        return settings | {"ssm.inner_size": config.mamba_expand * config.hidden_size, "rope.scaling.finetuned": False}
    gating = 2 if family == "lfm2_moe" else None
    return settings | {"feed_forward_length": layers[0].feed_forward.w1.out_features, "expert_gating_func": gating}


def tiled(name, tensor, config):
    """DeltaNet's value heads."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    axis, start = int("out_proj" in name), 2 * keys * config.linear_key_head_dim * ("qkv" in name or "conv" in name)
    order = torch.arange(start, tensor.shape[axis]).view(keys, values // keys, -1).transpose(0, 1).flatten()
    return tensor.index_select(axis, torch.cat([torch.arange(start), order]))


def changed(name, tensor, config, architecture):
    """The tensors that stand for one."""
    if architecture in INTERLEAVED and (".q_proj" in name or ".k_proj" in name):
        heads = config.num_attention_heads if ".q_proj" in name else config.num_key_value_heads
        tensor = tensor.reshape(heads, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
    elif "linear_attn." in name:
        tensor = tensor if ".norm." in name else tiled(name, tensor, config)
    elif architecture in ("gemma2", "gemma3", "qwen35") and name.endswith("norm.weight"):
        tensor = tensor + 1
    elif ".c_" in name and tensor.ndim == 2:
        tensor = tensor.T
    elif re.search(r"mamba\.(A_log|D|norm)", name):
        tensor = tensor.view(config.mamba_n_groups if "norm" in name else len(tensor), -1)
    elif fused := re.search(r"(?<=experts\.)gate_up_proj|input_linear", name):
        halves = zip(["gate_proj", "up_proj"], tensor.chunk(2, -2), strict=True)
        return {name.replace(fused[0], half): own for half, own in halves}
    tensor = (
        -tensor.exp()
        if name.endswith("A_log")
        else tensor.squeeze(1)
        if "conv" in name and tensor.ndim == 3
        else tensor
    )
    return {name.replace("output_linear", "down_proj"): tensor}


def stored_name(name, names):
    for pattern, own in OWN_NAMES.items():
        if re.fullmatch(pattern, name):
            return f"blk.{name.split('.')[2]}.{re.sub(pattern, own, name)}"
    return names.get_name(name, (".weight", ".bias"))


def convert(model, vocabulary):
    """The architecture, the metadata and the tensors, in fp32."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    settings, tensors = settings_and_factors(config)
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    stored = dict(model.named_parameters())
    stored |= {name: own for name, own in model.named_buffers() if name.endswith(("expert_bias", "layer_scalar"))}
    for whole, tensor in stored.items():
        for name, part in changed(whole, tensor.detach().float(), config, architecture).items():
            tensors[stored_name(name, names)] = part.contiguous().numpy()
    if not settings.get("expert_count"):
        tensors = {name.replace("_shexp", ""): tensor for name, tensor in tensors.items()}
    settings |= settings_by_layer(model)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return architecture, metadata | vocabulary, tensors


def write(path, architecture, metadata, tensors, kind=Type.F32, **options):
    """Matrices are stored as `kind` where their rows allow it."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
