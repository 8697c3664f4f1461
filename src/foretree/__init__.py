"""Foretree: export a language model once, then decode faster with the same text."""

from foretree.runtime.drafters.base import Drafter
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import Model, load
from foretree.runtime.results import Chunk, Result, Stats
from foretree.runtime.tree import Node

__all__ = ["Chunk", "Drafter", "ForetreeError", "Model", "Node", "Result", "Stats", "load"]
