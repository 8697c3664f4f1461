"""Writes the text tables into a bundle: a new one, or one from before they existed."""

import functools
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from foretree.export.text_tables.chat import describe_chat
from foretree.export.text_tables.steps import Unsupported
from foretree.export.text_tables.tokenizer import Json, Tables, describe_tokenizer
from foretree.runtime.bundle.archives import write_archive
from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.bundle.files import replacing
from foretree.runtime.bundle.manifest import (
    CHECKSUM,
    MANIFEST,
    TEXT_TABLES,
    TOKENIZER,
    File,
    Text,
    checksum_of,
    read_document,
)
from foretree.runtime.chat.template import ChatTemplates
from foretree.runtime.errors import ForetreeError


def write_text_tables(folder: Path, tokenizer_json: str, settings: Text) -> None:
    """What the native runtime lacks is named in them, and does not fail the export."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    description: Json = {"chat_template": settings.chat_template, "special_tokens": settings.special_tokens}
    tables: Tables = {}
    try:
        description["tokenizer"], tables = describe_tokenizer(tokenizer)
    except Unsupported as lack:
        description["tokenizer_lacks"] = str(lack)
    else:
        try:
            description["chat"] = _chat(tokenizer, description["tokenizer"], settings)
        except Unsupported as lack:
            description["chat_lacks"] = str(lack)
    tables = {"description": np.frombuffer(json.dumps(description, ensure_ascii=False).encode(), np.uint8), **tables}
    owner = hashlib.sha256(tokenizer_json.encode()).hexdigest()
    (folder / TEXT_TABLES).unlink(missing_ok=True)
    write_archive(folder / TEXT_TABLES, "text tables", owner, tables.items())
    (folder / TEXT_TABLES).chmod(folder.stat().st_mode & 0o666)  # an archive starts out as its owner's alone


def add_text_tables(folder: Path) -> None:
    """To a finished bundle, which is whole after each step."""
    manifest, document = Bundle(folder).manifest, read_document(folder)
    if manifest.target.encoder or "cpu" not in manifest.lowerings:
        lack = "has an encoder" if manifest.target.encoder else "was not exported for cpu"
        raise ForetreeError(f"the native runtime cannot run {folder}, which {lack}")
    is_unedited = document.get(CHECKSUM) == checksum_of(document)  # an edit must not come to look like an export

    def list_files(files: dict[str, Any]) -> None:
        changed = document | {"files": files}
        with replacing(folder / MANIFEST) as partial:
            partial.write_text(json.dumps(changed | ({CHECKSUM: checksum_of(changed)} if is_unedited else {})), "utf-8")
            shutil.copymode(folder / MANIFEST, partial)

    list_files(others := {name: file for name, file in document["files"].items() if name != TEXT_TABLES})
    write_text_tables(folder, (folder / TOKENIZER).read_bytes().decode(), manifest.text)
    list_files(others | {TEXT_TABLES: File.of(folder / TEXT_TABLES).model_dump()})


def _chat(tokenizer: Tokenizer, described: Json, settings: Text) -> Json | None:
    if not settings.chat_template:
        return None
    added = tokenizer.get_added_tokens_decoder().values()
    changes_tags = any(step.action != "NFC" for step in described["normalizer"])
    if changes_tags and any(token.special and token.normalized for token in added):
        raise Unsupported("special tokens that are looked for after the text is normalized")
    special, texts = tuple(token.content for token in added if token.special), tuple(own.content for own in added)
    return _chat_of(settings.model_dump_json(), special, texts)


@functools.lru_cache(maxsize=2)
def _chat_of(settings_json: str, special: tuple[str, ...], added: tuple[str, ...]) -> Json:
    settings = Text.model_validate_json(settings_json)
    assert settings.chat_template
    return describe_chat(ChatTemplates(settings, added).choose(None, False), settings.chat_template, special)
