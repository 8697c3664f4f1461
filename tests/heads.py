"""Random heads in each published layout, what they should draft, and a way to watch what the runtime drafts.

The references are built from transformers' layers. bench/authors.py holds the runtime to the authors' own code.
"""

import json
import math

import numpy as np
import safetensors.torch
import torch
import transformers
from torch.nn import functional

import blocks
import foretree
from foretree.runtime.model import internals_of
from support import CONTEXT, VOCABULARY, RandomTrees, random_tokens, save, tiny_model

HIDDEN, LAYERS, REDUCED, MASK = 64, 8, 90, 2
LAYER = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
}
TAPS = "eagle_aux_hidden_state_layer_ids"
SPECULATORS = {"speculators_model_type": "eagle3", "draft_vocab_size": REDUCED}
MLP = {"model_type": "mlp_speculator", "vocab_size": VOCABULARY, "emb_dim": HIDDEN, "n_predict": 3}
CONFIGS = {
    "eagle3": LAYER | {"draft_vocab_size": REDUCED},
    "eagle3-speculators": SPECULATORS
    | {
        "transformer_layer_config": LAYER | {"head_dim": 16, "rope_theta": 300.0},
        "norm_before_residual": True,
        "norm_before_fc": True,
        TAPS: [1, 3, 7],
    },
    "eagle3-qwen": SPECULATORS
    | {
        "transformer_layer_config": LAYER | {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2},
        "draft_vocab_size": VOCABULARY,
        "fc_norm": True,
        "norm_output": True,
        TAPS: [0, 6],
    },
    "eagle": LAYER | {"rope_theta": 700.0},
    "medusa": {"medusa_num_heads": 2, "medusa_num_layers": 2},  # it has three, and published configs err alike
    "mlp": MLP | {"inner_dim": 80},
    "mlp-tied": MLP | {"inner_dim": 0, "tie_weights": True, "scale_input": True},
}
KINDS = [*CONFIGS, "pard", *blocks.EXPORTED]


def deep_model(**changes):
    return tiny_model(num_hidden_layers=LAYERS, **changes)


def _layer_shapes(config, prefix, inputs):
    size = config.get("head_dim", 16)
    shapes = {"self_attn.q_proj": (4 * size, inputs), "self_attn.o_proj": (HIDDEN, 4 * size)}
    shapes |= {f"self_attn.{name}_proj": (2 * size, inputs) for name in "kv"}
    shapes |= {"mlp.gate_proj": (72, HIDDEN), "mlp.up_proj": (72, HIDDEN), "mlp.down_proj": (HIDDEN, 72)}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"self_attn.{name}_norm": (size,) for name in "qk" if config["model_type"] == "qwen3"}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _shapes(kind, config):
    if kind == "medusa":
        shapes = {f"{head}.2.weight": (VOCABULARY, HIDDEN) for head in range(3)}
        for block in [f"{head}.{at}.linear" for head in range(3) for at in range(2)]:
            shapes |= {f"{block}.weight": (HIDDEN, HIDDEN), f"{block}.bias": (HIDDEN,)}
        return shapes
    if kind.startswith("mlp"):
        inner, shapes = config["inner_dim"] or HIDDEN, {}
        for at in range(1 if kind == "mlp-tied" else 3):
            shapes |= {f"emb.{at}.weight": (VOCABULARY, inner), f"head.{at}.weight": (VOCABULARY, inner)}
            shapes |= {f"ln.{at}.weight": (inner,), f"ln.{at}.bias": (inner,)}
        return shapes | {f"proj.{at}.weight": (inner, inner if at else HIDDEN) for at in range(2 + (kind == "mlp"))}
    if kind == "eagle":
        shapes = _layer_shapes(config, "layers.0", HIDDEN) | {"fc.weight": (HIDDEN, 2 * HIDDEN), "fc.bias": (HIDDEN,)}
        del shapes["layers.0.input_layernorm.weight"]
        return shapes
    layer, taps = config.get("transformer_layer_config", config), len(config.get(TAPS, "abc"))
    first = "midlayer" if kind == "eagle3" else "layers.0"
    shapes = _layer_shapes(layer, first, 2 * HIDDEN) | {f"{first}.hidden_norm.weight": (HIDDEN,)}
    shapes |= {"fc.weight": (HIDDEN, taps * HIDDEN), "norm.weight": (HIDDEN,)}
    shapes["lm_head.weight"] = config["draft_vocab_size"], HIDDEN
    if kind == "eagle3-speculators":
        shapes |= {"input_norm.weight": (taps * HIDDEN,), "embed_tokens.weight": (VOCABULARY, HIDDEN)}
    if kind == "eagle3-qwen":
        shapes |= _layer_shapes(layer, "layers.1", HIDDEN) | {f"fc_norm.{at}.weight": (HIDDEN,) for at in range(taps)}
    return shapes


def random_tensors(kind):
    generator = torch.Generator().manual_seed(5)

    def drawn(name, shape):
        noise = torch.randn(shape, generator=generator)
        return 1.5 * noise / math.sqrt(shape[1]) if len(shape) == 2 else 0.3 * noise + name.endswith("weight")

    tensors = {name: drawn(name, shape) for name, shape in _shapes(kind, CONFIGS[kind]).items()}
    if kind == "eagle":  # it has no norms to keep its stream in bounds
        tensors["fc.weight"] *= 0.3
        tensors["layers.0.mlp.down_proj.weight"] *= 0.3
    if CONFIGS[kind].get("draft_vocab_size") == REDUCED:
        kept = torch.randperm(VOCABULARY, generator=generator)[:REDUCED].sort().values
        tensors |= {"d2t": kept - torch.arange(REDUCED), "t2d": torch.isin(torch.arange(VOCABULARY), kept)}
    return tensors


def save_head(kind, folder, tensors=None, **changes):
    if kind in blocks.CONFIGS:
        return blocks.save_head(kind, folder, tensors, **changes)
    if kind == "pard":
        return save(tiny_model(3, pard_token=MASK, spd_type="pard", **changes), folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    tensors = tensors or random_tensors(kind)
    if pickle := {"eagle3": "pytorch_model.bin", "eagle": "pytorch_model.bin", "medusa": "medusa_lm_head.pt"}.get(kind):
        torch.save(tensors, folder / pickle, _use_new_zipfile_serialization=kind != "eagle")
    else:
        prefix = "speculator." * (kind == "mlp-tied")
        safetensors.torch.save_file({prefix + name: own for name, own in tensors.items()}, folder / "model.safetensors")
    return folder


def states_of(target, tokens):
    """What enters each layer, and then what leaves the final norm."""
    return [state[0] for state in target(torch.tensor([tokens]), output_hidden_states=True).hidden_states]


def widened(logits, tensors):
    if "d2t" not in tensors:
        return logits
    return torch.full([VOCABULARY], -torch.inf).index_copy(0, tensors["t2d"].nonzero()[:, 0], logits)


def _rms(x, weight=1.0, epsilon=1e-5):
    return functional.rms_norm(x, x.shape[-1:], eps=epsilon) * weight


def _layer(config, tensors, prefix):
    """transformers' decoder layer, given attention's input and the stream apart."""
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config), attn_implementation="sdpa")
    layer = model.layers[0]
    for name, parameter in layer.named_parameters():
        parameter.data = tensors.get(f"{prefix}.{name}", parameter.data)

    def run(inputs, x):
        angles = model.rotary_emb(x, torch.arange(len(x))[None])
        x = x + layer.self_attn(inputs[None], position_embeddings=angles, attention_mask=None)[0][0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    return run


def _eagle3(kind, target):
    config, tensors = CONFIGS[kind], random_tensors(kind)
    own, first = config.get("transformer_layer_config", config), "midlayer" if kind == "eagle3" else "layers.0"
    layers = [_layer(own, tensors, name) for name in [first, "layers.1"][: own["num_hidden_layers"]]]
    table = tensors.get("embed_tokens.weight", target.get_input_embeddings().weight)

    def logits(tokens, path):
        states = states_of(target, tokens[:-1])
        tapped = [states[at] for at in config.get(TAPS, [2, LAYERS // 2, LAYERS - 3])]
        if config.get("fc_norm"):
            tapped = [_rms(x, tensors[f"fc_norm.{at}.weight"]) for at, x in enumerate(tapped)]
        g = torch.cat(tapped, 1)
        g = (_rms(g, tensors["input_norm.weight"]) if config.get("norm_before_fc") else g) @ tensors["fc.weight"].T
        for step in range(len(path) + 1):
            normed = _rms(g, tensors[f"{first}.hidden_norm.weight"])
            embedded = _rms(table[tokens[1:] + path[:step]], tensors[f"{first}.input_layernorm.weight"])
            y = layers[0](torch.cat([embedded, normed], 1), normed if config.get("norm_before_residual") else g)
            for layer in layers[1:]:
                y = layer(_rms(y, tensors["layers.1.input_layernorm.weight"]), y)
            last = _rms(y[-1:], tensors["norm.weight"])
            g = torch.cat([g, last if config.get("norm_output") else y[-1:]])
        return widened(tensors["lm_head.weight"] @ last[0], tensors)

    return logits


def _eagle(kind, target):
    tensors = random_tensors(kind)
    layer = _layer(CONFIGS[kind], tensors, "layers.0")

    def logits(tokens, path):
        h = states_of(target, tokens[:-1])[-1]
        for step in range(len(path) + 1):
            embedded = target.get_input_embeddings().weight[tokens[1:] + path[:step]]
            x = functional.linear(torch.cat([embedded, h], 1), tensors["fc.weight"], tensors["fc.bias"])
            h = torch.cat([h, layer(x, x)[-1:]])
        return target.get_output_embeddings()(h[-1])

    return logits


def _medusa(kind, target):
    tensors = random_tensors(kind)

    def logits(tokens, path):
        h, head = states_of(target, tokens[:-1])[-1][-1], len(path)
        for block in f"{head}.0.linear", f"{head}.1.linear":
            h = h + functional.silu(tensors[f"{block}.weight"] @ h + tensors[f"{block}.bias"])
        return tensors[f"{head}.2.weight"] @ h

    return logits


def _mlp(kind, target):
    tensors, tied = random_tensors(kind), kind == "mlp-tied"
    state_weight = 0.5 ** (0.5 / 3)
    token_weight = math.sqrt((1 - state_weight**2) * len(tensors["ln.0.bias"]) / 2)

    def logits(tokens, path):
        state = states_of(target, tokens[:-1])[-1][-1]
        state = _rms(state, 0.5**0.5, 1e-6) if tied else state
        for step, token in enumerate([tokens[-1], *path]):
            at, projection = (0, min(step, 1)) if tied else (step, step)
            state = tensors[f"proj.{projection}.weight"] @ state
            state = state + token_weight / state_weight * tensors[f"emb.{at}.weight"][token]
            state = functional.gelu(_rms(state, tensors[f"ln.{at}.weight"], 1e-6) + tensors[f"ln.{at}.bias"])
        return tensors[f"head.{at}.weight"] @ state

    return logits


def _pard(kind, target):
    draft = tiny_model(3)
    return lambda tokens, path: draft(torch.tensor([tokens + [MASK] * len(path)])).logits[0, -1]


def reference_for(kind, target):
    """A function from the committed tokens and a guessed path to the draft's logits after it."""
    if kind in blocks.CONFIGS:
        return blocks.reference_for(kind, target)
    return {"eagle3": _eagle3, "eagle": _eagle, "medusa": _medusa, "mlp": _mlp, "pard": _pard}[kind.split("-")[0]](
        kind, target
    )


class Spy(RandomTrees):
    """Guesses by itself, so that paths are accepted and rejected, and notes the bundle's drafter's logits."""

    def __init__(self, model, answer):
        super().__init__(answer)
        self.watched, self.seen, self.lengths = internals_of(model).registry.neural, [], set()
        self.lag_seconds, self.catch_up = self.watched.lag_seconds, self.watched.catch_up

    def guess(self, nodes):
        for node, logits in zip(nodes, self.watched.logits(nodes), strict=True):
            if logits is not None:
                self.seen.append((list(node.sequence.tokens), node.path(), logits))
        return super().guess(nodes)

    def observe(self, root, emitted):
        self.lengths.add(len(emitted))
        self.watched.observe(root, emitted)


def watch(model, prompt, max_tokens=14):
    options = {"max_tokens": max_tokens, "ignore_eos": True}
    answer = model.generate(prompt, drafter="off", **options).tokens
    spy = Spy(model, answer)
    assert model.generate(prompt, drafter=spy, tree=(2, 2, 1), **options).tokens == answer
    return spy


@torch.no_grad()
def largest_error(seen, reference):
    errors = []
    for tokens, path, logits in seen:
        expected = reference(tokens, path).numpy()
        scored = np.isfinite(logits)
        assert (np.isfinite(expected) == scored).all()
        errors.append(np.abs(logits[scored] - expected[scored]).max())
    return float(np.max(errors))


def error_over_rounds(bundle, reference, backend="cpu"):
    """Over a prompt that the head reads in chunks, and then one that differs in its first token alone."""
    with foretree.load(bundle, backend=backend, threads=1) as model:
        prompt = random_tokens(140)
        spies = [watch(model, prompt), watch(model, [7, *prompt[1:9]])]
    seen = [entry for spy in spies for entry in spy.seen]
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    assert len(spies[0].lengths | spies[1].lengths) >= 3
    return largest_error(seen, reference)
