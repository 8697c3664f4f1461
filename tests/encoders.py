"""Tiny random checkpoints of models with an encoder."""

import torch
import transformers

from support import VOCABULARY, save, tiny_tokenizer

FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def tiny_t5(seed=0, **changes):
    """Its heads do not span the hidden size, and its distances are short, so that texts pass the last bucket."""
    settings = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 24, "d_ff": 72, "num_heads": 3, "num_layers": 1}
    settings |= {"num_decoder_layers": 2, "relative_attention_num_buckets": 12, "relative_attention_max_distance": 25}
    settings |= {"eos_token_id": 0, "pad_token_id": 2, "decoder_start_token_id": 2}
    torch.manual_seed(seed)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**settings | changes))
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "relative_attention_bias" in name:
            parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 1.5))
        elif name.endswith((".o.weight", ".wo.weight")):  # or a tied model only repeats its last token
            parameter.mul_(4)
    if not changes.get("tie_word_embeddings", True):
        model.lm_head.weight = torch.nn.Parameter(0.4 * torch.randn_like(model.lm_head.weight), requires_grad=False)
    return model


def save_t5(model, folder):
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def blurred_t5(model, **changes):
    """A draft that is often, but not always, right about `model`."""
    draft = tiny_t5(1, **changes)
    for ours, theirs in zip(draft.parameters(), model.parameters(), strict=True):
        ours.mul_(0.05).add_(theirs)
    return draft


def save_sensing(family, folder):
    """Each needs an extra that a machine for the GPU's tests may lack."""
    if family == "whisper":
        import whispers

        return whispers.save_whisper(whispers.tiny_whisper(), folder)
    import vlms

    return save(vlms.tiny_models()[0], folder, vlms.processor())
