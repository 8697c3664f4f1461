"""The drafters that ship with a model, tiny and random: Qwen3.5's MTP layer and Gemma 4's assistant.

Their references are transformers' own modules, run with no cache.
"""

import functools

import safetensors.torch
import torch
import transformers
from transformers.modeling_layers import MtpModel

from support import FAMILIES, VOCABULARY, save, tiny_model

CLUSTERS, SCORED = 12, 3  # of 25 tokens, so that they straddle panels
MTP_NAMES = {
    "layers.0.eh_proj.": "fc.",
    "layers.0.enorm.": "pre_fc_norm_embedding.",
    "layers.0.hnorm.": "pre_fc_norm_hidden.",
    "layers.0.post_norm.": "norm.",
    ".mtp_block.": ".",
}


def _randomised(module):
    generator = torch.Generator().manual_seed(4)
    for own in module.state_dict().values():
        if own.is_floating_point():
            noise = torch.randn(own.shape, generator=generator)
            own.copy_(noise / own.shape[1] ** 0.5 if own.ndim == 2 else 0.6 + 0.2 * noise)
    return module.eval().requires_grad_(False)


@functools.cache
def target_of(kind):
    family = "qwen3_5_text" if kind == "mtp" else "gemma4_text"
    return tiny_model(family=family, **FAMILIES[family])


@functools.cache
def mtp_model():
    target = target_of("mtp")
    target.config.num_mtp_layers, target.config.mtp_layer_types = 1, ["full_attention"]
    module = MtpModel(target, 1).eval()
    del target.config.num_mtp_layers, target.config.mtp_layer_types
    # It takes the class of the last layer's first norm, which here is the recurrent layer's gated one.
    for name in "enorm", "hnorm", "post_norm":
        setattr(module.layers[0], name, type(target.model.norm)(target.config.hidden_size, target.config.rms_norm_eps))
    _randomised(module.layers)
    return module


def mtp_tensors():
    def renamed(name):
        return functools.reduce(lambda name, pair: name.replace(*pair), MTP_NAMES.items(), name)

    return {f"mtp.{renamed(name)}": own for name, own in mtp_model().layers.state_dict(prefix="layers.").items()}


@functools.cache
def assistant_model(kind):
    own = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
    own |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "use_double_wide_mlp": False}
    own |= {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0}
    own |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Gemma4AssistantConfig(
        text_config=FAMILIES["gemma4_text"] | own,
        backbone_hidden_size=FAMILIES["gemma4_text"]["hidden_size"],
        use_ordered_embeddings=kind == "assistant",
        num_centroids=CLUSTERS,
        centroid_intermediate_top_k=SCORED,
    )
    model = _randomised(transformers.Gemma4AssistantForCausalLM(config))
    if model.masked_embedding:
        model.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY, generator=torch.manual_seed(1)))
    return model


def change_tensors(folder, changes):
    """None takes one out."""
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors") | changes
    safetensors.torch.save_file({name: own.clone() for name, own in tensors.items() if own is not None}, path)


def save_both(kind, folder):
    """The target's checkpoint, and what to export it with as `draft`."""
    target = save(target_of(kind), folder / "target")
    if kind == "mtp":
        change_tensors(target, mtp_tensors())
        return target, None
    assistant_model(kind).save_pretrained(folder / "assistant")
    return target, folder / "assistant"


def _mtp_logits(tokens, path):
    target, module = target_of("mtp"), mtp_model()
    states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
    for depth in range(len(path) + 1):
        ids = torch.tensor([tokens[1:] + path[:depth]])
        last = module.forward_layer(0, states, 1 + torch.arange(ids.shape[1]).expand(1, 1, -1), None, ids)[:, -1:]
        states = torch.cat([states, last], dim=1)
    return target.lm_head(last[0, 0])


def _assistant_logits(kind, tokens, path):
    target, model = target_of(kind), assistant_model(kind)
    read = target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
    state, position = read.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
    for token in tokens[-1:] + path:
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], dim=2)
        step = model(inputs_embeds=inputs, position_ids=position, shared_kv_states=read.shared_kv_states)
        state, logits = step.last_hidden_state, step.logits[0, 0]
    # It gives the tokens that it does not score one less than the lowest.
    return logits.masked_fill(logits == logits.min(), -torch.inf) if model.masked_embedding else logits


def reference_for(kind):
    """A function from the committed tokens and a guessed path to the draft's logits after it."""
    return _mtp_logits if kind == "mtp" else functools.partial(_assistant_logits, kind)
