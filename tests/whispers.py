"""Tiny random Whisper checkpoints, sounds to give them, and what transformers makes of those."""

import io

import av
import numpy as np
import tokenizers
import torch
import transformers

from support import tiny_tokenizer

RATE, BINS, CONTEXT = 16000, 80, 64
WINDOW_SECONDS = 2
FRAMES = 100 * WINDOW_SECONDS
LANGUAGES = ["en", "de", "fr"]
STEERING = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech"]
STEERING += ["notimestamps"]
END = tiny_tokenizer().backend_tokenizer.get_vocab_size()
IDS = {name: END + at for at, name in enumerate(STEERING)}
FIRST_TIMESTAMP = IDS["notimestamps"] + 1
VOCABULARY = FIRST_TIMESTAMP + FRAMES // 2 + 1
EXTRACTOR = transformers.WhisperFeatureExtractor(BINS, chunk_length=WINDOW_SECONDS)


def whisper_tokenizer():
    core = tiny_tokenizer().backend_tokenizer
    core.add_special_tokens([f"<|{name}|>" for name in STEERING])
    core.add_tokens([tokenizers.AddedToken(f"<|{step / 50:.2f}|>") for step in range(VOCABULARY - FIRST_TIMESTAMP)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def tiny_whisper(seed=0, multilingual=True, **changes):
    tokens = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    tokens["decoder_start_token_id"] = IDS["startoftranscript"]
    settings = {"vocab_size": VOCABULARY, "num_mel_bins": BINS, "d_model": 64, "init_std": 0.2}
    settings |= {"max_source_positions": FRAMES // 2, "max_target_positions": CONTEXT}
    for side in "encoder", "decoder":
        settings |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}
    torch.manual_seed(seed)
    config = transformers.WhisperConfig(**settings | tokens | changes, tie_word_embeddings=False)
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start out constant, which would hide mistakes
            parameter.add_(0.2 * torch.randn_like(parameter))
    # So that a window holds a few segments of a few words, and ends in every way that it can.
    model.proj_out.weight.mul_(3)
    model.proj_out.weight[FIRST_TIMESTAMP:].mul_(1.05)
    model.proj_out.weight[END].mul_(2)
    multilingual_only = {
        "lang_to_id": {f"<|{code}|>": IDS[code] for code in LANGUAGES},
        "task_to_id": {task: IDS[task] for task in ("transcribe", "translate")},
    }
    model.generation_config = transformers.GenerationConfig(
        **tokens | (multilingual_only if multilingual else {}),
        is_multilingual=multilingual,
        max_length=CONTEXT,
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        max_initial_timestamp_index=10,
        suppress_tokens=[*range(0, 40), *range(END + 1, IDS["notimestamps"])],
        begin_suppress_tokens=[END, 220],
    )
    return model


def blurred_whisper(model):
    """A draft that is often, but not always, right about `model`."""
    draft = tiny_whisper(1)
    for ours, theirs in zip(draft.parameters(), model.parameters(), strict=True):
        ours.mul_(0.03).add_(theirs)
    return draft


def save_whisper(model, folder):
    for part in model, whisper_tokenizer(), EXTRACTOR:
        part.save_pretrained(folder)
    return folder


def babble(seconds, seed=0, rate=RATE):
    """Tones that change ten times a second. A seed gives the same sound at any rate."""
    random, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitches, levels = (random.uniform(*bounds, (3, int(seconds * 10) + 1)) for bounds in [(100, 3000), (0, 0.25)])
    step = (times * 10).astype(int)
    tones = (levels[:, step] * np.sin(2 * np.pi * pitches[:, step] * times)).sum(0)
    return (tones * np.sin(np.pi * 10 * times) ** 2).astype(np.float32)


def features_of(samples, extractor=EXTRACTOR):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    return extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def sound_file(samples, kind="wav", codec="pcm_s16le", rate=RATE, layout="mono", film=0, delay=0, **options):
    """`samples` are [time] or [time, channels], or None. `film` is seconds of video, `delay` those before the sound."""
    with av.open(file := io.BytesIO(), "w", kind, options=options) as container:
        sound = None if samples is None else container.add_stream(codec, rate, layout=layout)
        if film:
            video = container.add_stream("mpeg4", 5, width=16, height=16)
            for _ in range(5 * film):
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")))
            container.mux(video.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.float32(samples).reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, delay * rate
            container.mux(sound.encode(frame) + sound.encode())
    return file.getvalue()
