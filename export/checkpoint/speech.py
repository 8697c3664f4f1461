"""A Whisper checkpoint's front end and steering tokens."""

import re
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from foretree.export.checkpoint.files import Checkpoint
from foretree.runtime.bundle.speech import FFT_SIZE, FRAMES_PER_TIMESTAMP, HOP, SAMPLE_RATE, Speech
from foretree.runtime.errors import ForetreeError

FRONT_END = {"sampling_rate": SAMPLE_RATE, "n_fft": FFT_SIZE, "hop_length": HOP, "dither": 0, "padding_value": 0}
ENGLISH_ONLY_VOCABULARY = 51864
LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")


def read_speech_settings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Speech:
    """Older checkpoints state less, or state it in config.json. Their tokenizer has the rest."""
    config, generation = checkpoint.config, checkpoint.read_json("generation_config.json")
    stated, mel_bins = generation or config, config.get("num_mel_bins", 80)
    front_end = checkpoint.read_json("preprocessor_config.json")
    for name, expected in (FRONT_END | {"feature_size": mel_bins}).items():
        if front_end.get(name, expected) != expected:
            raise ForetreeError(
                f"preprocessor_config.json of {checkpoint.source} sets {name} to {front_end[name]}, "
                f"and only {expected} is supported for this model"
            )

    def token(text: str, key: str = "") -> Any:
        if (found := tokenizer.token_to_id(text) if stated.get(key) is None else stated[key]) is None:
            raise ForetreeError(f"the tokenizer of {checkpoint.source} has no token {text}")
        return found

    languages: dict[str, int] = {}
    tasks: dict[str, int] = {}
    if stated.get("is_multilingual", config.get("vocab_size") != ENGLISH_ONLY_VOCABULARY):
        added = {own.content: index for index, own in tokenizer.get_added_tokens_decoder().items()}
        listed = stated.get("lang_to_id") or added
        languages = {found[1]: index for text, index in listed.items() if (found := LANGUAGE_TOKEN.fullmatch(text))}
        tasks = stated.get("task_to_id") or {task: token(f"<|{task}|>") for task in ("transcribe", "translate")}
    no_timestamps = token("<|notimestamps|>", "no_timestamps_token_id")
    try:
        speech = Speech(
            mel_bins=mel_bins,
            frames=FRAMES_PER_TIMESTAMP * config.get("max_source_positions", 1500),
            start=token("<|startoftranscript|>", "decoder_start_token_id"),
            end=token("<|endoftext|>"),
            previous=token("<|startofprev|>", "prev_sot_token_id"),
            no_speech=no_timestamps - 1,  # its text differs between releases
            no_timestamps=no_timestamps,
            languages=dict(sorted(languages.items(), key=lambda item: item[1])),
            tasks=tasks,
            suppressed=stated.get("suppress_tokens") or [],
            suppressed_first=stated.get("begin_suppress_tokens") or [],
            max_first_timestamp=stated.get("max_initial_timestamp_index"),
        )
    except (TypeError, ValidationError) as error:
        raise ForetreeError(f"the generation settings of {checkpoint.source} are damaged: {error}") from error
    steering = [speech.start, speech.previous, speech.first_timestamp, *languages.values(), *tasks.values()]
    if (most := max(*steering, *speech.suppressed, *speech.suppressed_first)) >= config.get("vocab_size", most + 1):
        raise ForetreeError(f"{checkpoint.source} names the token {most}, which its vocabulary does not include")
    return speech
