"""Random block drafters in each published layout, and what they should draft. The reference keeps no cache."""

import json
import math

import safetensors.torch
import torch
from torch.nn import functional

from support import CONTEXT, VOCABULARY

HIDDEN, INNER, HEAD, RANK, REDUCED, MASK, WINDOW = 64, 72, 32, 24, 90, 2, 6
LAYER = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
NESTED = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 5]}
DEEPSPEC = LAYER | NESTED | {"architectures": ["Qwen3DSparkModel"], "block_size": 5, "num_anchors": 512}
SPECULATORS = {"block_size": 6, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [1, 4, 6]}
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": WINDOW, "use_sliding_window": True}
BIASED = LAYER | SLIDING | {"attention_bias": True}
CONFIGS = {
    "dflash": LAYER | {"architectures": ["DFlashDraftModel"], "block_size": 6, "dflash_config": NESTED},
    "dflash-windows": LAYER
    | SLIDING
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "dflash_config": NESTED | {"block_size": 6, "input_embedding_scale": 3, "final_logit_softcapping": 2.0},
    },
    "dflash-deepspec": DEEPSPEC | {"markov_rank": 0},
    "dflash-speculators": SPECULATORS | {"speculators_model_type": "dflash", "transformer_layer_config": LAYER},
    "dspark": DEEPSPEC | {"markov_rank": RANK, "markov_head_type": "vanilla", "num_target_layers": 8},
    "dspark-liquid": LAYER
    | {
        "architectures": ["Lfm2DSparkDraftModel"],
        "block_size": 5,
        "dflash_config": NESTED | {"num_target_layers": 8},
        "markov_rank": RANK,
        "rope_is_neox_style": False,
    },
    "dspark-speculators": SPECULATORS
    | {
        "speculators_model_type": "dspark",
        "transformer_layer_config": BIASED,
        "sample_from_anchor": False,
        "markov_rank": RANK,
    },
}
# What each means, stated apart from its config: its rows, the first that predicts, and which layers have a window.
MEANINGS = {
    "dflash": (6, 1, []),
    "dflash-windows": (6, 1, [0]),
    "dflash-deepspec": (5, 0, []),
    "dflash-speculators": (6, 1, []),
    "dspark": (5, 0, []),
    "dspark-liquid": (5, 0, []),
    "dspark-speculators": (6, 1, [0, 1]),
}
EXPORTED = ["dflash-windows", "dspark-liquid", "dspark-speculators"]  # between them, all that the runtime tells apart
TAPS = 1, 4, 6  # among transformers' hidden states


def _shapes(kind):
    scored = REDUCED if kind.endswith("speculators") else VOCABULARY
    shapes = {"fc": (HIDDEN, len(TAPS) * HIDDEN), "hidden_norm": (HIDDEN,), "norm": (HIDDEN,)}
    if kind.endswith(("speculators", "deepspec", "dspark")):
        shapes |= {"embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (scored, HIDDEN)}
    if kind.startswith("dspark"):
        shapes |= {"markov_head.markov_w1": (VOCABULARY, RANK), "markov_head.markov_w2": (scored, RANK)}
        shapes["confidence_head.proj"] = 1, HIDDEN + RANK
    layer = {"self_attn.q_proj": (4 * HEAD, HIDDEN), "self_attn.o_proj": (HIDDEN, 4 * HEAD)}
    layer |= {f"self_attn.{name}_proj": (2 * HEAD, HIDDEN) for name in "kv"}
    layer |= {f"self_attn.{name}_norm": (HEAD,) for name in "qk"}
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"layers.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
    biased = [name for name in shapes if "attn" in name and "proj" in name and kind == "dspark-speculators"]
    return {f"{name}.weight": own for name, own in shapes.items()} | {f"{n}.bias": shapes[n][:1] for n in biased}


def random_tensors(kind):
    generator, tensors = torch.Generator().manual_seed(6), {}
    for name, shape in _shapes(kind).items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = 1.5 * noise / math.sqrt(shape[1]) if len(shape) == 2 else 0.3 * noise + ("norm" in name)
    if kind.endswith("speculators"):
        kept = torch.randperm(VOCABULARY, generator=generator)[:REDUCED].sort().values
        tensors |= {"d2t": kept - torch.arange(REDUCED), "t2d": torch.isin(torch.arange(VOCABULARY), kept)}
    return tensors


def save_head(kind, folder, tensors=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    safetensors.torch.save_file(tensors or random_tensors(kind), folder / "model.safetensors")
    return folder


def _rotated(heads, interleaved):
    """[heads, positions, values], as complex numbers."""
    pairs = heads.unflatten(2, (-1, 2)).unbind(3) if interleaved else heads.chunk(2, dim=2)
    angles = torch.arange(heads.shape[1])[:, None] * 500.0 ** -(torch.arange(0, HEAD, 2) / HEAD)
    return torch.view_as_real(torch.complex(*pairs) * torch.polar(torch.ones_like(angles), angles)).flatten(2)


def reference_for(kind, target, rows=None):
    """A function from the committed tokens and a guessed path to the logits after it. `rows` shortens the block."""
    tensors, (block, first, windowed) = random_tensors(kind), MEANINGS[kind]
    table = tensors.get("embed_tokens.weight", target.get_input_embeddings().weight)
    output = tensors.get("lm_head.weight", target.get_output_embeddings().weight)

    def times(x, name):
        return functional.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def normed(x, name):
        return functional.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], 1e-5)

    def attended(context, x, at):
        name, both = f"layers.{at}.self_attn", torch.cat([context, normed(x, f"layers.{at}.input_layernorm")])
        q, k, v = (times(both, f"{name}.{part}_proj").unflatten(1, (-1, HEAD)).transpose(0, 1) for part in "qkv")
        q, k = (_rotated(normed(y, f"{name}.{part}_norm"), "liquid" in kind) for y, part in [(q, "q"), (k, "k")])
        back = torch.arange(len(context), len(both))[:, None] - torch.arange(len(both))
        mask = (back >= 0) & (back < WINDOW) if at in windowed else None
        y = functional.scaled_dot_product_attention(q[None, :, len(context) :], k[None], v[None], mask, enable_gqa=True)
        return times(y[0].transpose(0, 1).flatten(1), f"{name}.o_proj")

    def logits(tokens, path):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        context = normed(times(torch.cat([states[tap][0] for tap in TAPS], 1), "fc"), "hidden_norm")
        x = table[tokens[-1:] + [MASK] * ((rows or block) - 1)] * (3 if kind == "dflash-windows" else 1)
        for at in range(2):
            x = x + attended(context, x, at)
            y, mlp = normed(x, f"layers.{at}.post_attention_layernorm"), f"layers.{at}.mlp"
            x = x + times(
                functional.silu(times(y, f"{mlp}.gate_proj")) * times(y, f"{mlp}.up_proj"), f"{mlp}.down_proj"
            )
        found = output @ normed(x[first + len(path)], "norm")
        if kind == "dflash-windows":
            found = 2 * torch.tanh(found / 2)
        if kind.startswith("dspark"):
            found += times(tensors["markov_head.markov_w1.weight"][(tokens + path)[-1]], "markov_head.markov_w2")
        if "t2d" in tensors:
            found = torch.full([VOCABULARY], -torch.inf).masked_scatter(tensors["t2d"], found)
        return found

    return logits
