"""A language model that is about to be exported: its checkpoint, architecture and tokenizer."""

import dataclasses
import functools
import hashlib
from typing import Any

import torch
from torch import nn

from foretree.export.checkpoint import Checkpoint
from foretree.export.parameters import Parameters
from foretree.export.text import read_tokenizer
from foretree.models import build_model
from foretree.models.base import Dimensions
from foretree.models.heads.base import Head
from foretree.models.settings import UnsupportedModelError
from foretree.runtime.errors import ForetreeError


class Source:
    def __init__(self, checkpoint: Checkpoint, context: int | None) -> None:
        self.checkpoint = checkpoint
        try:
            self.model = build_model(checkpoint.config, context)
        except UnsupportedModelError as error:
            raise ForetreeError(f"{checkpoint.source}: {error}") from error
        self.sizes = self.model.dimensions
        self.tokenizer = read_tokenizer(checkpoint)
        self.facts = facts_of(self.model, self.sizes, checkpoint.name, checkpoint.config["model_type"])
        self.head: Head | None = None

    @functools.cached_property
    def parameters(self) -> Parameters:
        """This fetches the weights."""
        parameters = Parameters()
        parameters.add(self.model, self.checkpoint)
        return parameters

    @property
    def fingerprint(self) -> str:
        """Tells a model from its fine-tunes, in whichever type it is stored."""
        parts, digest = self.model.parts, hashlib.sha256()
        for placeholder in [parts.norm.weight, *parts.blocks[-1].parameters()]:
            digest.update(self.parameters.value_of(placeholder).bfloat16().view(torch.int16).numpy().data)
        return digest.hexdigest()[:16]

    def attach(self, head: Head, checkpoint: Checkpoint) -> None:
        """The two become one module, so that a trace can hold weights of both."""
        self.parameters.add(head, checkpoint, prefix="draft.")
        self.model.add_module("draft", head)
        self.head = head


def facts_of(module: nn.Module, sizes: Dimensions, source: str, architecture: str) -> dict[str, Any]:
    """For the manifest."""
    count = sum(parameter.numel() for parameter in module.parameters())
    return dataclasses.asdict(sizes) | {"source": source, "architecture": architecture, "parameters": count}
