"""A checkpoint's chat templates, end tokens and generation defaults."""

from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import Unigram

from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.readers import SmallFiles
from foretree.export.checkpoint.tokenizer import special_tokens, tokenizer_config
from foretree.runtime.bundle.manifest import Text
from foretree.runtime.errors import ForetreeError
from foretree.runtime.request.options import Options


def read_text_settings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Text:
    generation = checkpoint.read_json("generation_config.json")
    special = special_tokens(config := tokenizer_config(checkpoint))
    templates = next(filter(None, map(_chat_templates, checkpoint.text_sources)), {})
    ends = _end_tokens(checkpoint, generation)
    # A base model that was tuned for chat often names the end of a turn in its tokenizer alone. vLLM stops there too.
    if (named := tokenizer.token_to_id(special.get("eos_token", ""))) is not None and named not in ends:
        ends.append(named)
    return Text(
        chat_template=templates.pop("default", None),
        named_templates=templates,
        special_tokens=special,
        end_tokens=ends,
        defaults=_defaults(checkpoint, generation),
        # Other tokenizers keep every space of the text that the model learned from.
        tidies_spaces=isinstance(tokenizer.model, Unigram) and config.get("clean_up_tokenization_spaces") is True,
    )


def _end_tokens(checkpoint: Checkpoint, generation: dict[str, Any]) -> list[int]:
    sources = generation, checkpoint.config, checkpoint.config.get("text_config")
    stated = (source.get("eos_token_id") for source in sources if isinstance(source, dict))
    found: Any = next((value for value in stated if value is not None), [])
    ends = list(found) if isinstance(found, list) else [found]
    if not all(type(token) is int and token >= 0 for token in ends):
        raise ForetreeError(f"eos_token_id of {checkpoint.source} must be token ids, not {ends}")
    return ends


def _chat_templates(files: SmallFiles) -> dict[str, str]:
    """By name. Files of their own come before those inside JSON."""
    stated: Any = {name: text for name, file in files.template_files().items() if (text := files.read_text(file))}
    for file in "tokenizer_config.json", "chat_template.json":
        stated = stated or files.read_json(file).get("chat_template") or {}
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    templates = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(template, str) for template in templates.values()):
        raise ForetreeError(f"the chat template of {files.source} must be text")
    return templates


def _defaults(checkpoint: Checkpoint, generation: dict[str, Any]) -> dict[str, int | float]:
    """Only what the checkpoint states, and greedy unless it asks to sample."""
    names, defaults = ["repetition_penalty"], {}
    if generation.get("do_sample"):
        names, defaults = [*names, "temperature", "top_k", "top_p", "min_p"], {"temperature": 1.0}
    defaults |= {name: generation[name] for name in names if generation.get(name) is not None}
    try:
        Options.parse(defaults, vocabulary=1)
    except ForetreeError as error:
        raise ForetreeError(f"generation_config.json of {checkpoint.source}: {error}") from error
    return dict(defaults)
