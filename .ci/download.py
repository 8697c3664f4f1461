"""Fills the hub client's cache for the tests and the builds, which run side by side.

Export lists a commit's files first, and a mirror may be unable to list a new commit. transformers asks for files by
name, and export then finds them in the cache.
"""

import huggingface_hub
import transformers

NEEDED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [transformers.AutoTokenizer, transformers.AutoModelForCausalLM],
    "HuggingFaceTB/SmolLM3-3B": [transformers.AutoTokenizer, transformers.AutoConfig, transformers.GenerationConfig],
    "google-t5/t5-small": [transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM],
    "openai/whisper-tiny": [transformers.AutoProcessor, transformers.AutoModelForSpeechSeq2Seq],
}

for name, parts in NEEDED.items():
    commit = huggingface_hub.model_info(name, revision="main").sha
    for part in parts:
        part.from_pretrained(name, revision=commit)
