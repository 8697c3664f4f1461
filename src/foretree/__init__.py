"""Foretree: export a language model once, then decode faster with the same text."""

from foretree.runtime.drafters.base import Drafter
from foretree.runtime.errors import ContextLengthError, EngineError, ForetreeError, GrammarError
from foretree.runtime.model import Model, ModelInfo, load
from foretree.runtime.request.builder import GenerateOptions
from foretree.runtime.request.results import Chunk, Result, Stats
from foretree.runtime.tree import Node
from foretree.version import __version__

__all__ = [
    "Chunk",
    "ContextLengthError",
    "Drafter",
    "EngineError",
    "ForetreeError",
    "GenerateOptions",
    "GrammarError",
    "Model",
    "ModelInfo",
    "Node",
    "Result",
    "Stats",
    "__version__",
    "load",
]
