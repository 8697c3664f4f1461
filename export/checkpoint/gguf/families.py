"""How llama.cpp's converter stores each family: a row for each of its architectures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from foretree.export.checkpoint.gguf.file import GgufFile

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # become settings


class Settings:
    """The metadata under the architecture's name."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."

    def stated(self, key: str) -> Any:
        return self.file.metadata.get(self._prefix + key)

    def count(self, key: str, default: int | None = None) -> int:
        return self.file.get(self._prefix + key, int, default)

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.count(key, default)) < 1 << 31:
            raise self.file.error(f"has {self._prefix}{key} = {value}, which is no size")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return self.file.get(self._prefix + key, float, default)

    def text(self, key: str, default: str) -> str:
        return self.file.get(self._prefix + key, str, default)

    def flags(self, key: str, length: int) -> list[bool]:
        return self.file.get_list(self._prefix + key, bool, length)

    def require(self, key: str, supported: int) -> None:
        if (value := self.file.get(self._prefix + key, type(supported), supported)) != supported:
            raise self.file.error(f"has {self._prefix}{key} = {value}, which is not supported")

    def layers(self) -> int:
        if (layers := self.size("block_count")) > len(self.file.entries):
            raise self.file.error(f"has too few tensors for its {layers} layers")
        return layers

    def factors(self, name: str) -> list[float]:
        factors: list[float] = self.file.tensor(name).flatten().tolist()
        return factors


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
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": settings.number("rope.freq_base", 10000.0),
        "attention_bias": "blk.0.attn_output.bias" in settings.file.entries,
        "mlp_bias": "blk.0.ffn_down.bias" in settings.file.entries,
    }
    if (turning := settings.size("rope.dimension_count", head_dim)) != head_dim:
        config["partial_rotary_factor"] = math.nextafter(turning / head_dim, math.inf)  # the product is rounded down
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


# Modules, without ".weight" or ".bias". "#" stands for a layer's number.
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


@dataclass(frozen=True)
class Family:
    model_type: str
    modules: Mapping[str, str]
    config: Callable[[Settings], Config] = decoder
    interleaved: bool = False  # the two halves of each head of queries and keys, so that RoPE turns neighbours
    norm_offset: float = 0.0  # that the converter added to each norm's weight


FAMILIES = {
    "gemma2": Family("gemma2", GEMMA, gemma2, norm_offset=1.0),
    "gemma3": Family("gemma3_text", GEMMA | HEAD_NORMS, gemma3, norm_offset=1.0),
    "gpt2": Family("gpt2", GPT2, gpt2),
    "llama": Family("llama", LLAMA, interleaved=True),  # Mistral too
    "phi3": Family("phi3", PHI3, phi3),
    "qwen2": Family("qwen2", LLAMA),
    "qwen3": Family("qwen3", LLAMA | HEAD_NORMS),
    "smollm3": Family("smollm3", LLAMA, interleaved=True),
}
