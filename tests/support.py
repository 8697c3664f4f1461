"""Tiny random checkpoints, and drafters whose behaviour is known."""

import functools
import itertools
import json
import random
import re
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import foretree
from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.engines.gpu.driver import load_driver
from foretree.runtime.engines.gpu.plans import load_tensorrt
from foretree.runtime.engines.ort import onnxruntime
from foretree.runtime.model import internals_of
from foretree.runtime.policy.latency import LatencyModel
from foretree.runtime.request.results import result_of
from foretree.runtime.sampling.gumbel import plain_noise

SPECIAL = ["<|end|>", "<|turn|>", "<|pad|>"]
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
VOCABULARY = 300
CONTEXT = 300
PROMPT = "the cat sat on the mat, and the cat sat on the hat"

# With stock operators, text may part only where two scores are this close. docs/gpu.md states the same.
MARGINS = {"fp32": 0.001, "fp16": 0.25, "bf16": 1.0}

MIXED = ["sliding_attention", "full_attention"]
MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.7, "logits_scaling": 2}
FAMILIES = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "ministral": {"sliding_window": 7, "head_dim": 16, "layer_types": MIXED},
    "gemma2": {
        "head_dim": 32,
        "sliding_window": 4,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 33,
        "query_pre_attn_scalar": 9,
        "layer_types": MIXED,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        },
    },
    "phi3": {
        "sliding_window": 64,
        "original_max_position_embeddings": 200,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
            "long_factor": [9.0] * 6,
        },
    },
    "smollm3": {"no_rope_layer_interval": 2, "tie_word_embeddings": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True},
    "ministral3": {
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 6.0,
            "original_max_position_embeddings": 50,
            "beta_fast": 4.0,
            "mscale": 1.3,
            "mscale_all_dim": 0.7,
            "llama_4_scaling_beta": 0.4,
        },
    },
    "gemma4_text": {
        "hidden_size": 72,
        "num_hidden_layers": 5,
        "layer_types": [*MIXED, "sliding_attention", *MIXED],
        "head_dim": 12,
        "global_head_dim": 40,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "sliding_window": 9,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 20,
        "final_logit_softcapping": 6.0,
        "tie_word_embeddings": True,
    },
    "qwen3_5_text": {
        "hidden_size": 72,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 24,
        "attention_bias": True,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 36,
        "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]},
    },
    "lfm3": {
        "hidden_size": 72,
        "num_hidden_layers": 4,
        "layer_types": ["conv", *MIXED, "conv"],
        "head_dim": 20,
        "sliding_window": 11,
        "attention_bias": True,
    },
    "lfm2": {"hidden_size": 72, "layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 20},
    "lfm2_moe": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "num_dense_layers": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 44,
        "routed_scaling_factor": 0.6,
    },
    "granitemoehybrid": MULTIPLIERS
    | {
        "hidden_size": 72,
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 6,
        "mamba_n_groups": 2,
        "mamba_d_state": 14,
        "mamba_proj_bias": True,
        "mamba_chunk_size": 32,
        "intermediate_size": 28,
        "num_local_experts": 3,
        "shared_intermediate_size": 52,
    },
    "granitemoe": MULTIPLIERS | {"num_local_experts": 7, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    "olmoe": {"hidden_size": 72, "num_experts": 19, "num_experts_per_tok": 4, "intermediate_size": 24},
}
RECURRENT = ["qwen3_5_text", "lfm2", "lfm3", "granitemoehybrid"]


def quick(values, *chosen):
    """Parameters of which plain `pytest` runs only those chosen."""
    return [value if value in chosen else pytest.param(value, marks=pytest.mark.slow) for value in values]


GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "tensorrt")]
on_every_backend = pytest.mark.parametrize("backend", [*quick(["cpu", "onnx"], "cpu"), *GPUS], indirect=True)
on_portable_backends = pytest.mark.parametrize("backend", ["onnx", *GPUS], indirect=True)


@functools.cache
def lack_of(backend):
    try:
        load_driver()
        if backend == "tensorrt":
            load_tensorrt()
    except foretree.ForetreeError as error:
        return str(error)
    if backend == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return "onnxruntime-gpu is not installed"


def tiny_tokenizer(corpus=PROMPT + " è così 日本語 user assistant system then there that those"):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 10, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([corpus], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=TEMPLATE
    )


def sentencepiece_like():
    pieces = ["<unk>", *SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "t", "▁a", "at", "▁at"]
    merges = [("▁", "a"), ("a", "t"), ("▁a", "t")]
    bpe = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(bpe), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(
        [tokenizers.AddedToken(text, rstrip=text == "<|end|>", normalized=False) for text in SPECIAL]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=TEMPLATE
    )


def tiny_model(seed=0, family="llama", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.07,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start out constant, which would hide mistakes
            parameter.add_(0.2 * torch.randn_like(parameter))
    for name, own in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("expert_bias", "layer_scalar")):
            own.add_(0.2 * torch.randn_like(own))
        elif name.endswith("A_log"):  # or a state would forget all but its last tokens
            own.sub_(4)
        elif re.search(r"conv(1d)?\.weight$", name):
            own.normal_(std=0.5)
        elif family == "gemma4_text" and name.endswith("q_norm.weight"):
            own.mul_(len(own) ** -0.5)  # its attention has no scale, and would blow up every rounding
    model.get_output_embeddings().weight.mul_(3)  # for distributions that are far from flat
    return model


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def blurred(model, **changes):
    """A draft that is often, but not always, right about `model`."""
    draft = tiny_model(1, **changes)
    for ours, theirs in zip(draft.parameters(), model.parameters(), strict=True):
        ours.mul_(0.08)
        ours[: len(theirs)] += theirs[: len(ours)]
    return draft


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY - 10, count).tolist()


def logits_of(model, tokens, chunk=32):
    """The logits after each token, from passes of `chunk` rows."""
    target, rows = internals_of(model).loop.target, []
    cache = target.kv_cache.acquire(CacheKey([]))
    for start in range(0, len(tokens), chunk):
        target.prefill(cache, some := tokens[start : start + chunk], picks=len(some))
        rows += [target.buffers["logits"].fetch(row).copy() for row in range(len(some))]
    return np.stack(rows)


def watch_passes(model, role="target", then=lambda rows: None):
    """From now on, the list holds the rows of each pass."""
    runner, passes = internals_of(model).runners[role], []
    runner.run = lambda rows, run=runner.run: (run(rows), passes.append(rows), then(rows))
    return passes


def prefilled(passes):
    return sum(not row.wants_logits for rows in passes for row in rows)


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


def together(model, *calls):
    """Requests that arrive in this order before any step runs. Returns each one's result or error."""
    internals, outcomes = internals_of(model), []
    requests = [internals.requests.build(prompt, options) for prompt, options in calls]
    for request in requests:
        internals.scheduler.submit(request)
    for request in requests:
        try:
            outcomes.append(result_of(internals.scheduler.run(request)))
        except (foretree.ForetreeError, RuntimeWarning) as error:
            outcomes.append(error)
    return outcomes


def interrupted_at(line, call):
    """Raises KeyboardInterrupt at the n-th line of Foretree's that runs. Returns whether it got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("foretree."):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def fix_latency(monkeypatch, seconds):
    """Every pass costs this function of its rows, and nothing else takes any time."""
    monkeypatch.setattr(LatencyModel, "curve", lambda self, lengths, most: [seconds(rows) for rows in range(most + 1)])
    monkeypatch.setattr(LatencyModel, "seconds", lambda self, rows, lengths: seconds(rows))
    monkeypatch.setattr("time.perf_counter", lambda: 0.0)


class Logprobs(list):
    tolerance = 0  # the fixture `backend` sets it

    def __eq__(self, other):
        return list(self) == [pytest.approx(entry, rel=0, abs=self.tolerance) for entry in other]


def outcome(result):
    return result.tokens, result.text, result.logprobs and Logprobs(result.logprobs), result.finish_reason


def assert_same_until_a_tie(model, prompt, margin, temperature=0.0, seed=0, **options):
    """Drafting may change a token only where plain decoding scored the two within the margin."""
    options |= {"temperature": temperature, "seed": seed, "ignore_eos": True}
    plain = model.generate(prompt, **options | {"drafter": "off", "tree": None}).tokens
    drafted = model.generate(prompt, **options).tokens
    for at, pair in enumerate(zip(plain, drafted, strict=True)):
        if pair[0] != pair[1]:
            logits = logits_of(model, prompt + plain[:at], chunk=1)[-1]
            scores = logits + temperature * plain_noise(len(logits), seed, len(prompt) + at)
            assert scores.max() - scores[list(pair)].min() <= margin
            return at
    return len(plain)


class Oracle(foretree.Drafter):
    """Knows the answer, except at one depth of each round's tree."""

    def __init__(self, answer, wrong_at=None):
        self.answer, self.wrong_at = answer, wrong_at

    def guess(self, nodes):
        return [self.after(node) for node in nodes]

    def after(self, node):
        index = node.position + 1 - node.sequence.prompt_length
        # Past the end it goes on guessing, so that an end falls in the middle of a run.
        token = self.answer[index] if index < len(self.answer) else 5
        return [((token + 1) % VOCABULARY if node.depth == self.wrong_at else token, 0.95)]


class RandomTrees(Oracle):
    """Hides the answer, most of the time, among wrong guesses."""

    def __init__(self, answer, seed=0):
        super().__init__(answer)
        self.random = random.Random(seed)

    def after(self, node):
        tokens = [self.random.randrange(VOCABULARY) for _ in range(self.random.randrange(4))]
        tokens += [token for token, _ in super().after(node) if self.random.random() < 0.8]
        return [(token, self.random.uniform(0.1, 0.5)) for token in tokens]
