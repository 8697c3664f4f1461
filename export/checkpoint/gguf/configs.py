"""A config.json from a GGUF file's metadata. What the file has no key for is as llama.cpp takes it to be."""

import math
from typing import Any

from gguf import ExpertGatingFuncType

from foretree.export.checkpoint.gguf.settings import Settings

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # become settings
KV_HEADS = "attention.head_count_kv"
STILL = 1e30  # the divisor of a frequency that does not turn

Config = dict[str, Any]


def _rope(settings: Settings, config: Config) -> Config | None:
    """rope_scaling."""
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0.0)) or 1.0
    kind, context = settings.text("rope.scaling.type", "linear"), config["max_position_embeddings"]
    original = settings.count("rope.scaling.original_context_length", 0) or context
    short, long = ROPE_TENSORS[1:] if ROPE_TENSORS[1] in settings.file.entries else ROPE_TENSORS[:1] * 2
    if short in settings.file.entries:
        # A divisor for each frequency, which is how Llama 3's scaling is stored, is LongRoPE with one set of factors.
        if factor != 1 or long not in settings.file.entries:
            raise settings.file.error(f"has {short} with a RoPE scaling factor or with no {long}: it is not supported")
        return {
            "rope_type": "longrope",
            "short_factor": settings.factors(short),
            "long_factor": settings.factors(long),
            "original_max_position_embeddings": context if short == long else original,
            "attention_factor": settings.number("rope.scaling.attn_factor", 1.0),
        }
    if kind == "none" or (kind == "linear" and factor == 1):
        return None
    scaling: Config = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = original
        for ours, key in ("attention_factor", "attn_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"):
            if value := settings.number(f"rope.scaling.yarn_{key}", 0.0):
                scaling[ours] = value
    return scaling


def _share(part: int, whole: int) -> float:
    return math.nextafter(part / whole, math.inf)  # its product with the whole is rounded down


def decoder(settings: Settings) -> Config:
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // heads)
    settings.require("attention.value_length", head_dim)
    settings.require("attention.causal", True)
    config: Config = {
        "hidden_size": hidden,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.layers(),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.shared(KV_HEADS, heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": settings.number("rope.freq_base", 10000.0),
        "attention_bias": settings.holds(".attn_output.bias"),
        "mlp_bias": settings.holds(".ffn_down.bias"),
    }
    if (turning := settings.size("rope.dimension_count", head_dim)) != head_dim:
        config["partial_rotary_factor"] = _share(turning, head_dim)
    return config | {"rope_scaling": _rope(settings, config)}


def _gemma(settings: Settings, period: int, window: int, layers_of_27b: int) -> Config:
    config = decoder(settings)
    layers, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    window = settings.count("attention.sliding_window", window)
    if isinstance(settings.stated(key), list):
        sliding = settings.flags(key, layers)
    else:
        period = settings.size(key, period)
        sliding = [(layer + 1) % period != 0 for layer in range(layers)]
    # The file leaves out the scale of the scores. Like llama.cpp, tell the one size that differs by its depth.
    wide = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": wide if layers == layers_of_27b else config["head_dim"],
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in sliding],
    }


def gemma2(settings: Settings) -> Config:
    return _gemma(settings, period=2, window=4096, layers_of_27b=46) | {
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0) or None,
    }


def gemma3(settings: Settings) -> Config:
    return _gemma(settings, period=6, window=0, layers_of_27b=62) | {
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0.0) or None,
    }


def phi3(settings: Settings) -> Config:
    config = decoder(settings)
    original = settings.count("rope.scaling.original_context_length", 0) or config["max_position_embeddings"]
    window = settings.count("attention.sliding_window", 0)
    return config | {"original_max_position_embeddings": original, "sliding_window": window or None}


def gpt2(settings: Settings) -> Config:
    return {
        "n_embd": settings.size("embedding_length"),
        "n_inner": settings.size("feed_forward_length"),
        "n_layer": settings.layers(),
        "n_head": settings.size("attention.head_count"),
        "n_positions": settings.size("context_length"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


def _experts(settings: Settings) -> Config:
    return {"num_experts": settings.size("expert_count"), "num_experts_per_tok": settings.size("expert_used_count")}


def _layer_types(settings: Settings, recurrent: str) -> list[str]:
    """A recurrent layer has no KV heads."""
    return ["full_attention" if heads else recurrent for heads in settings.by_layer(KV_HEADS, 1)]


def gemma4(settings: Settings) -> Config:
    layers, heads = settings.layers(), settings.size("attention.head_count")
    sliding, kv_heads = settings.flags("attention.sliding_window_pattern", layers), settings.by_layer(KV_HEADS, heads)
    wide, narrow = settings.size("attention.key_length"), settings.size("attention.key_length_swa")
    for key in "attention.value_length", "rope.dimension_count":
        settings.require(key, wide)
        settings.require(f"{key}_swa", narrow)
    factors = settings.factors(ROPE_TENSORS[0]) if settings.holds(ROPE_TENSORS[0]) else [1.0] * (wide // 2)
    if not (turning := factors.count(1)) or len(factors) != wide // 2 or min(factors[turning:], default=STILL) < STILL:
        raise settings.file.error(f"has a {ROPE_TENSORS[0]} that is not supported for Gemma 4")
    inner, shared = settings.by_layer("feed_forward_length"), settings.count("attention.shared_kv_layers", 0)
    full = [layer for layer in range(layers) if not sliding[layer]]
    return {
        "hidden_size": settings.size("embedding_length"),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads[sliding.index(any(sliding))],
        "head_dim": narrow,
        "per_layer_config": {str(at): {"head_dim": wide, "num_key_value_heads": kv_heads[at]} for at in full},
        "attention_k_eq_v": bool(full) and not settings.holds(f"blk.{full[0]}.attn_v.weight"),
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": settings.count("embedding_length_per_layer_input", 0),
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0.0) or None,
        "sliding_window": settings.size("attention.sliding_window"),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "vocab_size_per_layer_input": settings.vocabulary(),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": settings.number("rope.freq_base"),
                "partial_rotary_factor": _share(turning, len(factors)),
            },
        },
    }


def granite(settings: Settings) -> Config:
    """A hybrid with no Mamba2 layer is written as a plain Granite, but keeps the hybrid's keys."""
    config, shared = decoder(settings), settings.count("expert_shared_feed_forward_length", 0)
    hybrid = settings.architecture == "granitehybrid"
    if not hybrid:
        settings.require("rope.scaling.finetuned", True)
    config |= {
        "attention_multiplier": settings.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": settings.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": settings.number("logit_scale", 0.0) or 1.0,
    }
    mamba = {
        "mamba_d_conv": settings.count("ssm.conv_kernel", 0),
        "mamba_d_state": settings.count("ssm.state_size", 0),
        "mamba_n_groups": settings.count("ssm.group_count", 0),
        "mamba_n_heads": settings.count("ssm.time_step_rank", 0),
        "mamba_expand": settings.count("ssm.inner_size", 0) // config["hidden_size"],
        "mamba_conv_bias": settings.holds(".ssm_conv1d.bias"),
        "mamba_proj_bias": settings.holds(".ssm_in.bias"),
    }
    if settings.architecture == "granite":
        return config | {"intermediate_size": shared or config["intermediate_size"]}
    config |= {
        "num_local_experts": settings.count("expert_count", 0),
        "num_experts_per_tok": settings.count("expert_used_count", 0),
        "shared_intermediate_size": shared,
    }
    if not hybrid:
        return config | {"model_type": "granitemoeshared" if shared else "granitemoe"}
    rotates = settings.stated("rope.scaling.finetuned") is not False  # llama.cpp's switch for RoPE
    config["position_embedding_type"] = "rope" if rotates else "nope"
    return config | mamba | {"layer_types": _layer_types(settings, "linear_attention")}


def lfm2(settings: Settings) -> Config:
    config = decoder(settings)
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "layer_types": _layer_types(settings, "conv"),
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "conv_bias": settings.holds(".shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(settings: Settings) -> Config:
    settings.require("expert_gating_func", int(ExpertGatingFuncType.SIGMOID))
    config = lfm2(settings) | _experts(settings)
    return config | {
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "num_dense_layers": settings.count("leading_dense_block_count", 0),
        "use_expert_bias": settings.holds(".exp_probs_b.bias"),
        "routed_scaling_factor": settings.number("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": True,
    }


def mistral3(settings: Settings) -> Config:
    """Mistral Small 3 is written so too, and is a plain Llama."""
    config = decoder(settings)
    if (rope := config["rope_scaling"] or {}).get("rope_type") != "yarn":
        return config | {"model_type": "llama"}
    rope |= {"mscale": 1.0, "mscale_all_dim": settings.number("rope.scaling.yarn_log_multiplier", 0.0)}
    rope["llama_4_scaling_beta"] = settings.number("attention.temperature_scale", 0.0)
    return config


def olmoe(settings: Settings) -> Config:
    return decoder(settings) | _experts(settings) | {"norm_topk_prob": False}


def qwen3_moe(settings: Settings) -> Config:
    inner = settings.size("expert_feed_forward_length")
    return decoder(settings) | _experts(settings) | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def qwen3_5(settings: Settings) -> Config:
    """The file counts its MTP layers among its blocks."""
    config, drafting = {"partial_rotary_factor": 1.0} | decoder(settings), settings.count("nextn_predict_layers", 0)
    if drafting >= (blocks := settings.layers()):
        raise settings.file.error(f"has {drafting} MTP layers among its {blocks}")
    interval, key = settings.size("full_attention_interval", 4), "attention.recurrent_layers"
    recurrent = settings.flags(key, blocks) if settings.stated(key) else [(at + 1) % interval for at in range(blocks)]
    layers, heads = blocks - drafting, settings.size("ssm.time_step_rank")
    return config | {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": drafting,
        "layer_types": ["linear_attention" if own else "full_attention" for own in recurrent[:layers]],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // heads,
    }
