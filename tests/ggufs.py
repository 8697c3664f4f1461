"""Writes a transformers model as llama.cpp's converter does, with the tensor names of the package gguf."""

import json
import math

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"gemma3_text": "gemma3", "mistral": "llama"}  # the others are named as in transformers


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
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    if config.model_type.startswith(("gemma", "phi3")):
        settings["attention.sliding_window"] = config.sliding_window
    if rope["rope_type"] == "linear":
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    elif rope["rope_type"] == "longrope":
        original = config.original_max_position_embeddings
        amplitude = math.sqrt(1 + math.log(config.max_position_embeddings / original) / math.log(original))
        settings |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": amplitude}
        factors = {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    return settings, factors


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
    for name, tensor in model.named_parameters():
        tensor = tensor.detach().float()
        if architecture in ("llama", "smollm3") and (".q_proj" in name or ".k_proj" in name):
            heads = config.num_attention_heads if ".q_proj" in name else config.num_key_value_heads
            tensor = tensor.reshape(heads, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        elif ".c_" in name and tensor.ndim == 2:
            tensor = tensor.T
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor.contiguous().numpy()
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return architecture, metadata | vocabulary, tensors


def write(path, architecture, metadata, tensors, kind=Type.F32, **options):
    """Matrices are stored as `kind` where their rows allow it."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
